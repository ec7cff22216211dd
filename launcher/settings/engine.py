"""The groups `sampling` and `engine`."""

from dataclasses import dataclass, field
from typing import Any

from pydantic import field_validator

from launcher.settings.keys import key
from models.errors import UserError


@dataclass(frozen=True)
class Sampling:
    max_tokens: int = key(1024, "the most new tokens", ge=1)
    temperature: float = key(0.0, "0 is greedy", ge=0, le=1000)
    top_k: int = key(0, "keep this many tokens; 0 keeps all", ge=0)
    top_p: float = key(1.0, "keep the likeliest tokens that add up to this", gt=0, le=1)
    min_p: float = key(0.0, "drop tokens less likely than this share of the best", ge=0, le=1)
    seed: int | None = key(None, "null takes a new one for each run")
    stop: list[str] = field(default_factory=list, metadata={"description": "texts that end a generation"})
    ignore_eos: bool = key(False, "carry on past an end token")

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_many(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    def __post_init__(self) -> None:
        if "" in self.stop:
            raise UserError("sampling.stop holds an empty text, which would end every generation at once. Remove it.")


@dataclass(frozen=True)
class Limits:
    max_batch_tokens: int = key(512, "tokens a step", ge=1)
    max_seqs: int = key(32, "sequences at once", ge=1, le=4096)
    context: int | None = key(None, "tokens a sequence; null is the model's, if the cache holds it", ge=2, le=1 << 30)
    cache_tokens: int | None = key(None, "size of the cache; null is max_seqs x context, if memory allows", ge=2)
