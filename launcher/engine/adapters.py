"""What the engine knows of an adapter. Its weights are on the ranks."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Adapter:
    index: int = 0  # for `Chunk.adapter`
    lead: tuple[int, ...] = ()  # the ids of a tuned prompt, past the vocabulary, which the model reads first


BASE = Adapter()
