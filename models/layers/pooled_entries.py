"""A compressed KV cache: one entry for each block of tokens, pooled from them when a step completes the block."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from models.layers.base import AttentionLayer, Pass
from models.layers.norm import Norm
from models.layers.rope import RopeSettings
from models.ops.attention import store
from models.ops.sparse import Entries, entry_slots, pool_blocks
from models.state.entries import EntryShape
from models.state.groups import FULL, StateShape
from models.state.paged import Pages


class PooledEntries(AttentionLayer):
    """A subclass projects each token's values and pooling logits. `history` keeps those of the latest tokens."""

    state: EntryShape
    rope: RopeSettings
    norm: Norm

    def __init__(self, size: int, block: int, rope: RopeSettings, overlap: bool = False) -> None:
        """With `overlap`, an entry is also pooled from the block before its own."""
        super().__init__()
        blocks = 2 if overlap else 1
        self.rope = replace(rope, lag=block - 1)  # an entry stands at its block's first position
        self.state = EntryShape(size, every=block)
        self.history = EntryShape(2 * blocks * size, window=blocks * block, exact=True)

    @property
    def states(self) -> tuple[StateShape, ...]:
        return self.state, self.history

    def pool(self, values: Tensor, logits: Tensor, bias: Tensor, run: Pass, cache: Sequence[Pages]) -> Entries:
        """Caches the entries that this step completes, and gives all so far. `pool_blocks` describes the tensors."""
        kernels, shape, half = run.kernels, self.state, self.history.size // 2
        entries = Entries(cache[0], run.paged[FULL], shape.every)
        history = Entries(cache[1], run.paged[self.history.group], window=self.history.window)
        store(kernels, values[:, None], history.pages[..., :half], history.batch.slots)
        store(kernels, logits[:, None], history.pages[..., half:], history.batch.slots)
        pooled = self.norm(pool_blocks(kernels, history, bias, shape.size), kernels)
        slots = entry_slots(kernels, entries.batch.positions, entries.batch.slots, shape.every)
        store(kernels, pooled, entries.pages, slots, run.rotations[self.rope])
        return entries
