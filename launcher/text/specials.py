"""Special tokens: found in text by their spelling, and kept out of what a chat's messages say."""

import re
import string
import sys
from collections.abc import Iterator
from itertools import chain
from typing import Any, Self

from gguf import TokenType

from launcher.text.reasoning import STYLES
from launcher.text.tools import FORMATS
from launcher.text.vocabulary import Vocabulary
from models.errors import UserError

_WRITTEN = "\0".join(chain(*(format.texts for format in FORMATS.values()), *(style.texts for style in STYLES)))
# Where each part of an answer is a message of its own, its markers could also forge a turn.
_FRAMING = "\0".join([*(text for style in STYLES if style.turn for text in style.texts), "<|message_sep|><|role_sep|>"])
_CONTROL = (TokenType.CONTROL, TokenType.UNKNOWN)
SPECIAL = frozenset({*_CONTROL, TokenType.USER_DEFINED})
_BARRED_TAG, _TAG = re.compile(r"<[|｜].+[|｜]>"), re.compile(r"<.+>|\[.+]")
_MARKER = re.compile(r"[<\[｜].{2,}|.{2,}>")
_PHI3_PLAIN = ("<unk>", "<s>", "<|endoftext|>")
_OWN_ROLES = ("system", "developer", "assistant")
# From here on come rare ideographs, which a template's trim, upper, tojson and repr all leave alone.
_FIRST_STAND_IN = 0x20000
_STAND_INS = re.compile(f"[{chr(_FIRST_STAND_IN)}-{chr(sys.maxunicode)}]+")


def is_marker(spelling: str) -> bool:
    """Whether it sets off reasoning or tool calls in an answer, and so prints even if it is a control token."""
    return _MARKER.fullmatch(spelling) is not None and spelling in _WRITTEN


class Specials:
    """A vocabulary's special tokens. Reserved ones give a chat its structure; the others are words, such as spaces."""

    def __init__(self, vocabulary: Vocabulary, template: str, model_name: str) -> None:
        found = [
            (spelling, token, kind in _CONTROL or _is_structure(spelling, template))
            for token, (spelling, kind) in enumerate(zip(vocabulary.tokens, vocabulary.types, strict=True))
            if kind in SPECIAL and spelling
        ]
        self._longest_first = sorted(found, key=lambda special: -len(special[0].encode()))
        self._firsts = {spelling[0] for spelling, _, _ in found}
        # Phi-3's tokens swallow the spaces after them. No key says so, and llama.cpp too goes by the name.
        stripping = re.search("phi-?3", model_name.lower())
        self._stripping = {token for spelling, token, _ in found if stripping and spelling not in _PHI3_PLAIN}
        self.reserved = [spelling for spelling, _, reserved in found if reserved]
        self.control = [spelling for spelling, token, _ in found if vocabulary.types[token] in _CONTROL]
        # Those that print nothing, so that no answer can hold them, and those that start or end a turn.
        self.silent = [
            s for s, token, _ in found if (s in _FRAMING if is_marker(s) else vocabulary.types[token] in _CONTROL)
        ]

    def split(self, text: str, masked: str) -> Iterator[str | int]:
        """`text` as special tokens and the stretches between them. Where two overlap, the longer wins.

        `masked` has the same length. A reserved token counts only where it is spelt out there too.
        """
        taken, spans = bytearray(len(text)), []
        present = {first for first in self._firsts if first in text}  # a vocabulary may have thousands of spellings
        for spelling, token, reserved in (special for special in self._longest_first if special[0][0] in present):
            source, end = masked if reserved else text, 0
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
            while token in self._stripping and done < len(text) and text[done] in string.whitespace:
                done += 1
        if done < len(text):
            yield text[done:]


def _is_structure(spelling: str, template: str) -> bool:
    """Whether a user-defined token gives a chat structure. Some vocabularies add tags that are text, such as HTML's."""
    return bool(
        is_marker(spelling) or _BARRED_TAG.fullmatch(spelling) or (_TAG.match(spelling) and spelling in template)
    )


class WithOwnEnd(str):
    """A user's text, followed by one of ours whose special tokens count."""

    own: str

    def __new__(cls, said: str, own: str) -> Self:
        text = super().__new__(cls, said + own)
        text.own = own
        return text


class Mask:
    """Hides reserved spellings by swapping their first character for a stand-in that is not in the text `in_use`.

    The stand-ins pass through a template with the text, so its output still shows which spellings are its own.
    """

    def __init__(self, specials: Specials, in_use: str) -> None:
        self._specials, self._longest = specials, max(map(len, specials.reserved), default=0)
        firsts = sorted({spelling[0] for spelling in specials.reserved})
        taken = {character for run in _STAND_INS.findall(in_use) for character in set(run)}
        free = (chr(code) for code in range(_FIRST_STAND_IN, sys.maxunicode) if chr(code) not in taken)
        self._stand_ins = dict(zip(firsts, free, strict=False))
        if len(self._stand_ins) < len(firsts):
            raise UserError("The messages use nearly every character of Unicode. Shorten them.")

    def apply(self, variables: dict[str, Any]) -> dict[str, Any]:
        """An earlier answer keeps the markers that it was written with, and so does a system message."""
        reserved, silent = self._specials.reserved, self._specials.silent
        messages = [self._within(m, silent if m.get("role") in _OWN_ROLES else reserved) for m in variables["messages"]]
        return self._within(variables | {"messages": None}, reserved) | {"messages": messages}

    def undo(self, text: str) -> str:
        for first, stand_in in self._stand_ins.items():  # `translate` would hold the GIL a hundred times as long
            text = text.replace(stand_in, first)
        return text

    def _within(self, value: Any, spellings: list[str]) -> Any:
        """Mask every string in a JSON value."""
        if isinstance(value, dict):
            return {self._within(key, spellings): self._within(item, spellings) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._within(item, spellings) for item in value]
        if isinstance(value, WithOwnEnd):
            return self._hide(value.removesuffix(value.own), self._specials.reserved) + value.own
        return self._hide(value, spellings) if isinstance(value, str) else value

    def _hide(self, text: str, spellings: list[str]) -> str:
        if not any(first in text for first in self._stand_ins):  # a vocabulary may have a thousand spellings
            return text
        for spelling in spellings:
            while spelling in text:  # more than once only if a spelling overlaps itself
                text = text.replace(spelling, self._stand_ins[spelling[0]] + spelling[1:])
        # A template may trim the text and put the next message right after it, which could complete a spelling.
        end = len(text.rstrip())
        for start in range(max(0, end - self._longest), end):
            first, tail = text[start], text[start:end]
            if first in self._stand_ins and any(spelling.startswith(tail) for spelling in spellings):
                text = text[:start] + self._stand_ins[first] + text[start + 1 :]
        return text
