"""Special tokens: found in text by their spelling, and kept out of what a chat's messages say."""

import sys
from collections.abc import Iterator
from typing import Any, Self

from gguf import TokenType

from launcher.text.vocabulary import Vocabulary
from models.errors import UserError

_CONTROL = (TokenType.CONTROL, TokenType.UNKNOWN)
# From here on come rare ideographs, which a template's trim, upper, tojson and repr all leave alone.
_FIRST_STAND_IN = 0x20000


class Specials:
    def __init__(self, vocabulary: Vocabulary) -> None:
        found = [
            (spelling, token, kind in _CONTROL)
            for token, (spelling, kind) in enumerate(zip(vocabulary.tokens, vocabulary.types, strict=True))
            if spelling and (kind in _CONTROL or kind == TokenType.USER_DEFINED)
        ]
        self._longest_first = sorted(found, key=lambda special: -len(special[0].encode()))
        self.controls = [spelling for spelling, _, control in found if control]

    def split(self, text: str, masked: str) -> Iterator[str | int]:
        """`text` as special tokens and the stretches between them. Where two overlap, the longer wins.

        `masked` has the same length. A control token counts only where it is spelt out there too.
        """
        taken, spans = bytearray(len(text)), []
        for spelling, token, control in self._longest_first:
            source, end = masked if control else text, 0
            while (start := source.find(spelling, end)) >= 0:
                end = start + len(spelling)
                if any(taken[start:end]):
                    end = start + 1
                else:
                    taken[start:end] = b"\1" * len(spelling)
                    spans.append((start, end, token))
        done = 0
        for start, end, token in sorted(spans):
            if done < start:
                yield text[done:start]
            yield token
            done = end
        if done < len(text):
            yield text[done:]


class WithOwnEnd(str):
    """A user's text, followed by one of ours whose control tokens count."""

    own: str

    def __new__(cls, said: str, own: str) -> Self:
        text = super().__new__(cls, said + own)
        text.own = own
        return text


class Mask:
    """Hides control spellings by swapping their first character for a stand-in that is not among those `in_use`.

    The stand-ins pass through a template with the text, so its output still shows which spellings are its own.
    """

    def __init__(self, controls: list[str], in_use: set[str]) -> None:
        self._controls, self._longest = controls, max(map(len, controls), default=0)
        firsts = sorted({spelling[0] for spelling in controls})
        free = (chr(code) for code in range(_FIRST_STAND_IN, sys.maxunicode) if chr(code) not in in_use)
        self._stand_ins = dict(zip(firsts, free, strict=False))
        if len(self._stand_ins) < len(firsts):
            raise UserError("The messages use nearly every character of Unicode. Shorten them.")

    def apply(self, value: Any) -> Any:
        """Mask every string in a JSON value."""
        if isinstance(value, dict):
            return {self.apply(key): self.apply(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.apply(item) for item in value]
        if isinstance(value, WithOwnEnd):
            return self._hide(value.removesuffix(value.own)) + value.own
        return self._hide(value) if isinstance(value, str) else value

    def undo(self, text: str) -> str:
        return text.translate({ord(stand_in): first for first, stand_in in self._stand_ins.items()})

    def _hide(self, text: str) -> str:
        for spelling in self._controls:
            while spelling in text:  # more than once only if a spelling overlaps itself
                text = text.replace(spelling, self._stand_ins[spelling[0]] + spelling[1:])
        # A template may trim the text and put the next message right after it, which could complete a spelling.
        end = len(text.rstrip())
        for start in range(max(0, end - self._longest), end):
            first, tail = text[start], text[start:end]
            if first in self._stand_ins and any(spelling.startswith(tail) for spelling in self._controls):
                text = text[:start] + self._stand_ins[first] + text[start + 1 :]
        return text
