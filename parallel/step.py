"""What the scheduler asks of the pipeline, and what comes back. Plain data that travels as JSON."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from models.batch import Chunk


class Draw(NamedTuple):
    """How to choose a token. `key` fixes the noise; the sequence's seed and the position make it."""

    key: int = 0
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0


class Choice(NamedTuple):
    token: int
    logprob: float


@dataclass(frozen=True)
class Step:
    chunks: list[Chunk]
    rows: list[int]  # the tokens, counted through all chunks, that need logits
    wanted: list[int | Draw]  # for each of them: the next token if it is known and is to be scored, or how to draw it

    @property
    def n_tokens(self) -> int:
        return sum(len(chunk.tokens) for chunk in self.chunks)

    def to_json(self) -> Any:
        chunks = [(chunk.tokens, chunk.position, chunk.pages, chunk.adapter) for chunk in self.chunks]
        return [chunks, self.rows, self.wanted]

    @classmethod
    def from_json(cls, data: Any) -> Self:
        chunks, rows, wanted = data
        return cls([Chunk(*chunk) for chunk in chunks], rows, [w if isinstance(w, int) else Draw(*w) for w in wanted])
