"""A tool call's arguments, rewritten as JSON while they come, from any notation."""

import json
import re
import sys
from contextlib import suppress
from typing import Any

from launcher.text.scanner import GAP, Emit, Malformed, Reads, Scanner, loosely
from launcher.text.schemas import TYPES, Schema, argument_types, type_of
from launcher.text.tools import GEMMA, JSON, Notation

_DEEPEST = 64
_QUOTE = rf"""["']|{re.escape(GEMMA.quote)}"""
_WORD = r"[\w.+-]{1,400}"
_BARE_KEY = r"([^\s:=,{}()\[\]][^\n:=,{}()\[\]]{0,255})"
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_CONSTANTS = {"true": "true", "false": "false", "null": "null", "True": "true", "False": "false", "None": "null"}
_ESCAPE = r"""\\(?:["\\/bfnrt']|u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|U[0-9a-fA-F]{8})"""


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _scalar(word: str) -> str | None:
    return word if _NUMBER.fullmatch(word) else _CONSTANTS.get(word)


def typed_json(text: str, types: frozenset[str]) -> str:
    """As JSON: the value that `text` spells if it has one of the types, or else the text as a string."""
    scanner = Scanner()
    scanner.feed(text, last=True)
    pieces: list[str] = []
    with suppress(Malformed):
        for _ in Values(scanner, pieces.append).only_value():
            raise AssertionError("a whole text is read without a pause")
        if type_of(json.loads(value := "".join(pieces))) in types - {"string"}:
            return value
    return _quoted(text)


class Values:
    """Reads values as JSON, Python or Gemma write them, since templates and models mix the three.

    What was emitted before `Malformed` is raised is never a whole JSON object.
    """

    def __init__(self, scanner: Scanner, emit: Emit) -> None:
        self._scanner, self._emit = scanner, emit

    def arguments(self, notation: Notation, parameters: Schema, depth: int = 0) -> Reads[None]:
        scanner, separator = self._scanner, ""
        if notation.open:
            yield from scanner.expect(GAP + loosely(notation.open))
        self._emit("{")
        while not (yield from scanner.match(rf"{GAP},?{GAP}{loosely(notation.close)}")):
            if notation.quote:
                key = yield from self.key()
                self._emit(f"{separator}{_quoted(key)}: ")
                yield from self._quoted_argument(argument_types(parameters, key) if parameters else TYPES, depth)
            else:
                found = (yield from scanner.expect(GAP + loosely(notation.key))).groupdict()
                key = found["key"].strip()
                self._emit(f"{separator}{_quoted(key)}: ")
                stated = {"true": frozenset({"string"}), "false": TYPES - {"string"}}.get(found.get("string", ""))
                yield from self._bare_argument(notation, stated or argument_types(parameters, key))
            separator = ", "
        self._emit("}")

    def key(self) -> Reads[str]:
        """Reads a key, with the comma before it and the colon or equals sign after it."""
        yield from self._scanner.match(f"{GAP},")
        if (yield from self._scanner.peek(f"{GAP}(?:{_QUOTE})")):
            key = yield from self.whole()
        else:
            key = (yield from self._scanner.expect(GAP + _BARE_KEY))[1].rstrip()
        yield from self._scanner.expect(f"{GAP}[:=]")
        return key

    def whole(self) -> Reads[Any]:
        """The next value, of which nothing is emitted."""
        pieces: list[str] = []
        yield from Values(self._scanner, pieces.append)._value(0)
        value = json.loads("".join(pieces))
        try:
            _quoted(value).encode()
        except UnicodeEncodeError:  # an escape spelt a lone surrogate
            raise Malformed from None
        return value

    def only_value(self) -> Reads[None]:
        yield from self._value(0)
        yield from self._scanner.expect(r"\s*\Z")

    def _quoted_argument(self, types: frozenset[str], depth: int) -> Reads[None]:
        if "string" not in types and (yield from self._scanner.peek(f"{GAP}(?:{_QUOTE})")):
            self._emit(typed_json((yield from self.whole()), types))
        else:
            yield from self._value(depth + 1)

    def _bare_argument(self, notation: Notation, types: frozenset[str]) -> Reads[None]:
        """A line break that the notation puts on either side of a value is no part of it.

        Its closing tag counts only before the next argument or the end of the call, so that a string may hold the tag.
        """
        scanner, follows = self._scanner, f"{loosely(notation.before_key)}|{loosely(notation.close)}"
        tag = f"{re.escape(notation.after.strip())}(?P<stop>){GAP}(?:{follows})"
        end = r"\n?" * notation.after.startswith("\n") + tag
        if notation.key.endswith("\n"):
            yield from scanner.match(r"\n")
        if notation.guard and (yield from scanner.match(re.escape(notation.guard[0]))):
            end, types = re.escape(notation.guard[1]) + GAP + tag, frozenset({"string"})
        nests = types & {"array", "object"} and (yield from scanner.peek(GAP + r"[\[{]"))
        if nests and "string" not in types:
            yield from self._value(1)
            yield from scanner.expect(GAP + tag)
        elif nests or (types != {"string"} and (yield from scanner.peek(f"{GAP}{_WORD}{GAP}{tag}"))):
            pieces: list[str] = []  # only its end shows whether it is a string
            yield from scanner.before(end, pieces.append)
            yield from scanner.expect(end)
            self._emit(typed_json("".join(pieces), types))
        else:
            yield from self._verbatim(end)

    def _value(self, depth: int) -> Reads[None]:
        scanner = self._scanner
        start = (yield from scanner.peek(rf"{GAP}({_QUOTE}|[\[{{]|{_WORD})")) if depth <= _DEEPEST else None
        if not start:
            raise Malformed
        if start[1] == "{":
            yield from self.arguments(JSON, {}, depth)
        elif start[1] == "[":
            yield from self._array(depth)
        elif start[1] == GEMMA.quote:
            yield from scanner.match(f"{GAP}(?:{_QUOTE})")
            yield from self._verbatim(re.escape(GEMMA.quote))
        elif start[1] in "\"'":
            yield from scanner.match(GAP + start[1])
            yield from self._escaped(start[1])
        elif scalar := _scalar(start[1]):
            yield from scanner.match(GAP + _WORD)
            self._emit(scalar)
        else:
            raise Malformed

    def _array(self, depth: int) -> Reads[None]:
        yield from self._scanner.match(GAP + r"\[")
        self._emit("[")
        first = True
        while not (yield from self._scanner.match(rf"{GAP},?{GAP}\]")):
            if not first:
                yield from self._scanner.expect(f"{GAP},")
                self._emit(", ")
            yield from self._value(depth + 1)
            first = False
        self._emit("]")

    def _verbatim(self, end: str) -> Reads[None]:
        self._emit('"')
        yield from self._scanner.before(end, self._characters)
        yield from self._scanner.expect(end)
        self._emit('"')

    def _escaped(self, quote: str) -> Reads[None]:
        """Models write line breaks in strings, and backslashes that escape nothing. Both stand for themselves."""
        self._emit('"')
        while (found := (yield from self._scanner.before(rf"[{quote}\\]", self._characters))) and found[0] != quote:
            escape = (yield from self._scanner.match(_ESCAPE)) or (yield from self._scanner.expect(r"\\"))
            self._emit(_json_escape(escape[0]))
        yield from self._scanner.expect(quote)
        self._emit('"')

    def _characters(self, text: str) -> None:
        self._emit(_quoted(text)[1:-1])


def _json_escape(escape: str) -> str:
    if escape[1:2] in ("x", "U") and (code := int(escape[2:], 16)) <= sys.maxunicode:
        return json.dumps(chr(code))[1:-1]
    if escape == r"\'":
        return "'"
    return _quoted(escape)[1:-1] if escape[1:2] in ("", "U") else escape
