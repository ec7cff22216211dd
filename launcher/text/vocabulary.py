"""A file's tokens, and what each one is for."""

import reprlib
from collections import Counter
from typing import TypeVar

from gguf import TokenType

from models.weights.metadata import Metadata

T = TypeVar("T")

# Converters often mistype these, so llama.cpp knows them by their spelling and makes them control tokens.
_END_SPELLINGS = frozenset(
    {"</s>", "<eos>", "<EOT>", "_<EOT>", "[EOS]", "[EOT]", "<end_of_turn>", "<end_of_utterance>"}
    | {"<|end|>", "<|endoftext|>", "<|end_of_text|>", "<|eom_id|>", "<|eot_id|>", "<|im_end|>", "<｜end▁of▁sentence｜>"}
    | {"<|fim_pad|>", "<fim_pad>", "<|repo_name|>", "<reponame>", "<|file_sep|>"}
)
_INFILL_SPELLINGS = frozenset(
    {"<|fim_prefix|>", "<|fim_middle|>", "<|fim_suffix|>", "<fim_prefix>", "<fim_middle>", "<fim_suffix>"}
    | {"<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>", "▁<PRE>", "▁<MID>", "▁<SUF>"}
)
_END_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")


class Vocabulary:
    """`keys` are those under `tokenizer.ggml`. `default_ids` stands in for the `ROLE_token_id` keys that are absent."""

    def __init__(self, keys: Metadata, default_ids: dict[str, int]) -> None:
        self.keys = keys
        self.tokens = keys.array("tokens", str)
        if not self.tokens:
            raise keys.error("tokens", "is empty")
        self.types = self.per_token("token_type", int, TokenType.NORMAL)

        roles = {role: self._special_id(role, default_ids.get(role)) for role in ("bos", *_END_ROLES)}
        self.bos, self.eos = roles["bos"], roles["eos"]
        end_ids = {token for role in _END_ROLES if (token := roles[role]) is not None}
        control = _END_SPELLINGS | _INFILL_SPELLINGS
        for token, spelling in enumerate(self.tokens):
            if spelling in control:
                self.types[token] = TokenType.CONTROL
                if spelling in _END_SPELLINGS:
                    end_ids.add(token)
        self.end_ids = frozenset(end_ids)

    def per_token(self, key: str, kind: type[T], default: T) -> list[T]:
        """An optional array with one item for each token."""
        count = len(self.tokens)
        values = self.keys.array(key, kind) if key in self.keys else [default] * count
        if len(values) < count:
            raise self.keys.error(key, f"has {len(values)} items for {count} tokens")
        return values[:count]

    def index(self) -> dict[str, int]:
        """The id of each spelling. It is large, so it is left to the caller to keep."""
        ids = {spelling: token for token, spelling in enumerate(self.tokens) if spelling}
        if len(ids) < len(self.tokens) - self.tokens.count(""):
            [(spelling, count)] = Counter(filter(None, self.tokens)).most_common(1)
            raise self.keys.error("tokens", f"holds {reprlib.repr(spelling)} {count} times")
        return ids

    def _special_id(self, role: str, default: int | None) -> int | None:
        key = f"{role}_token_id"
        token = self.keys.get(key, int, default)
        if token is not None and not 0 <= token < len(self.tokens):
            raise self.keys.error(key, f"is {token}, and there are {len(self.tokens)} tokens")
        return token
