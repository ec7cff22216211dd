"""The groups `sampling` and `engine`."""

import secrets
from dataclasses import dataclass
from typing import Any

from pydantic import field_validator

from launcher.settings.keys import Form, key, one_of
from models.errors import UserError


@dataclass(frozen=True)
class Sampling:
    max_tokens: int = key(1024, "the most new tokens", ge=1)
    temperature: float = key(0.0, "0 is greedy", ge=0, le=1000)
    top_k: int = key(0, "keep this many tokens; 0 keeps all", ge=0)
    top_p: float = key(1.0, "keep the likeliest tokens that add up to this", gt=0, le=1)
    min_p: float = key(0.0, "drop tokens less likely than this share of the best", ge=0, le=1)
    seed: int | None = key(None, "null takes a new one for each run")
    stop: list[str] = key([], "stop strings: texts that end a generation", Form.TEXTS)
    ignore_eos: bool = key(False, "carry on past an end (EOS) token")
    presence_penalty: float = key(0.0, "taken from the logit of each token already generated", ge=-2, le=2)
    frequency_penalty: float = key(0.0, "the same, for each time that it was generated", ge=-2, le=2)
    repetition_penalty: float = key(1.0, "shrinks the logits of tokens in the prompt or the answer", ge=0.01, le=100)
    logit_bias: dict[int, float] = key({}, "added to the logits of token ids, from -100 to 100")
    min_tokens: int = key(0, "new tokens before an end token or a stop string can end a generation", ge=0)
    stop_token_ids: list[int] = key([], "token ids that end a generation, as an end token does")
    response_format: Any = key(None, "structured output: json_object, a JSON schema, or a file that holds one")

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_many(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    def __post_init__(self) -> None:
        if "" in self.stop:
            raise UserError("sampling.stop holds an empty text, which would end every generation at once. Remove it.")
        for token, bias in self.logit_bias.items():
            if not -100 <= bias <= 100:
                raise UserError(f"sampling.logit_bias gives token {token} a bias of {bias}. Use -100 to 100.")

    def pick_seed(self) -> int:
        """The user's seed, or else a new one for each call."""
        return secrets.randbits(63) if self.seed is None else self.seed


@dataclass(frozen=True)
class Limits:
    max_batch_tokens: int | None = key(
        None, "tokens per step, for chunked prefill; null is 2048 on GPUs and 512 on CPUs", ge=1
    )
    max_seqs: int = key(32, "sequences at once, in continuous batching", ge=1, le=4096)
    context: int | None = key(None, "context length; null is the model's, if it fits", ge=2, le=1 << 30)
    cache_tokens: int | None = key(None, "size of the KV cache; null is max_seqs x context, if memory allows", ge=2)
    cache_type: str = one_of("auto", "int8", description="KV cache: auto follows dtype; int8 nearly halves it")
    prefix_cache: bool = key(True, "prefix caching: reuse the KV cache of what an earlier prompt began with")
    draft: str | None = key(
        None, "speculative decoding: ngram, mtp, or a draft model of the same vocabulary", Form.PATH, min_length=1
    )
    draft_tokens: int = key(15, "upper limit of draft tokens per sequence and step", ge=1, le=63)

    def batch_tokens(self, on_cpu: bool) -> int:
        return self.max_batch_tokens or (512 if on_cpu else 2048)

    @property
    def decode_rows(self) -> int:
        """The most tokens in a decode step. Draft tokens take the rows that sequences leave free."""
        return max(self.max_seqs, self.draft_tokens + 1 if self.draft else 0)
