"""The batch sizes at which a stage's work is recorded (CUDA graph capture sizes). A step is padded to the next."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from models.batch import Layout
from models.state.paged import PAGE

MOST_PROMPT_TOKENS = 2048  # a longer step keeps a GPU busy for as long as Python takes to launch it
_PROMPT_TOKENS = (16, 32, 64, 96, 128, 192, *range(256, MOST_PROMPT_TOKENS + 1, 128))
_SPARE_CHUNKS = 16  # for padding, and for prompts that are cut at a checkpoint


class Shape(NamedTuple):
    """The size of a recorded step."""

    tokens: int
    chunks: int

    def holds(self, layout: Layout) -> bool:
        """Whether the batch can be padded to it. The padding goes in the spare chunks, at most a page in each."""
        return 0 <= self.tokens - len(layout.tokens) <= PAGE * (self.chunks - len(layout.counts))

    def padding(self, layout: Layout) -> np.ndarray:
        """How many tokens of padding go in each spare chunk. Some may get none."""
        spare = self.chunks - len(layout.counts)
        return (self.tokens - len(layout.tokens) + np.arange(spare, dtype=np.int32)) // max(1, spare)


class Ladder(NamedTuple):
    """The recorded sizes, smallest first, for each kind of work."""

    decode: Sequence[int] = ()  # sequences
    prompt: Sequence[Shape] = ()
    head: Sequence[int] = ()  # rows of logits

    def shape_for(self, layout: Layout) -> Shape | None:
        if layout.is_plain_decode:
            return next((Shape(size, size) for size in self.decode if size >= len(layout.counts)), None)
        return next((shape for shape in self.prompt if shape.holds(layout)), None)


def covering(sizes: Sequence[int], most: int) -> list[int]:
    """The `sizes` up to the first that is at least `most`."""
    return [size for smaller, size in zip((0, *sizes), sizes, strict=False) if smaller < most]


def prompt_shapes(most_tokens: int, sequences: int) -> list[Shape]:
    """The recorded sizes of prefill steps. Each has more tokens than chunks, or kernels would take it for decode."""
    sizes = (min(size, most_tokens) for size in covering(_PROMPT_TOKENS, most_tokens))
    return [Shape(size, min(size // 2, sequences + _SPARE_CHUNKS)) for size in sizes if size > 1]


def doubling(most: int, limit: int) -> list[int]:
    """Powers of two that cover `most`, within `limit`. Each graph of the head keeps its logits, so they are few."""
    return covering([1 << power for power in range(limit.bit_length())], most)
