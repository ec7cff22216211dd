"""A text file, cut as llama-perplexity cuts it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from launcher.text.tokenizer import MAX_CHARACTERS, Tokenizer
from models.errors import UserError

# Takes a scored token's number among all that are scored, and the log-probabilities of every token in its place.
OnLogprobs = Callable[[int, np.ndarray], None]

_SHORTEST = 3  # tokens of a window that scores one


def read_text(path: Path) -> str:
    """The file's text with LF line ends, and without the last one, which llama.cpp drops too."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_CHARACTERS + 1)
    except UnicodeDecodeError as error:
        raise UserError(f"input={path} is not UTF-8 text. Give a plain text file, saved as UTF-8.") from error
    if "\0" in text:
        raise UserError(f"input={path} holds NUL bytes, as UTF-16 and binary files do. Save it as UTF-8 text.")
    if len(text) > MAX_CHARACTERS:
        raise UserError(f"input={path} is over the limit of {MAX_CHARACTERS} characters. Give a part of it.")
    return text.removesuffix("\n")


@dataclass(frozen=True)
class Windows:
    """A text's tokens in windows that do not overlap; the rest is dropped. The first half of each is only context."""

    tokens: np.ndarray  # [windows, length]

    @classmethod
    def of(cls, path: Path, text: str, tokenizer: Tokenizer, length: int) -> Self:
        if length < _SHORTEST:
            raise UserError(f"engine.context={length} leaves no token of a window to score. Use {_SHORTEST} or more.")
        ids = tokenizer.encode_document(text)
        if not (count := len(ids) // length):
            raise UserError(
                f"input={path} has {len(ids)} tokens, fewer than one window of {length}. "
                "Give a longer text, or lower engine.context."
            )
        tokens = np.array(ids[: count * length]).reshape(count, length)
        if tokenizer.adds_bos:
            tokens[:, 0] = ids[0]
        return cls(tokens)

    def __len__(self) -> int:
        return len(self.tokens)

    def __iter__(self) -> Iterator[list[int]]:
        return (window.tolist() for window in self.tokens)

    @property
    def length(self) -> int:
        return self.tokens.shape[1]

    @property
    def first(self) -> int:
        """The first token of a window that is scored."""
        return self.length // 2 + 1

    @property
    def scored(self) -> int:
        return len(self) * (self.length - self.first)

    def number(self, window: int, index: int) -> int:
        """The number of a window's token among all that are scored."""
        return window * (self.length - self.first) + index - self.first
