"""Tools whose input is free text. Chat templates know only functions, so each is a function of one string."""

import json
import re
from contextlib import suppress
from typing import Any

_START = re.compile(r'\s*\{\s*"input"\s*:\s*"')
_HEX = "[0-9a-fA-F]"
_HIGH, _LOW = rf"\\u[dD][89abAB]{_HEX}{{2}}", rf"\\u[dD][c-fC-F]{_HEX}{{2}}"
# The first half of a surrogate pair waits for the second.
_WHOLE_CHARACTERS = re.compile(rf'(?:[^"\\]+|\\["\\/bfnrt]|{_HIGH}{_LOW}|(?!{_HIGH})\\u{_HEX}{{4}})*')
_LONGEST_START = 64


def tool(name: str, description: str | None, syntax: str | None, grammar: str | None) -> dict[str, Any]:
    """Such a tool as a function. A regex is enforced; a Lark grammar is only shown, since a schema cannot hold one."""
    text, function = {"type": "string"}, dict[str, Any](name=name, description=description or "")
    if grammar and syntax == "regex":
        text["pattern"], function["strict"] = f"^(?:{grammar})$", True
    elif grammar:
        text["description"] = f"Raw text that fits this grammar:\n{grammar}"
    parameters = {"type": "object", "properties": {"input": text}, "required": ["input"], "additionalProperties": False}
    return {"type": "function", "function": function | {"parameters": parameters}}


def arguments(text: str) -> str:
    return json.dumps({"input": text}, ensure_ascii=False)


class InputReader:
    """Takes the text back out of such a call's arguments, as they come."""

    def __init__(self) -> None:
        self._held, self._inside = "", False

    def push(self, text: str) -> str:
        self._held += text
        if not self._inside:
            if not (start := _START.match(self._held, 0, _LONGEST_START)):
                return ""
            self._held, self._inside = self._held[start.end() :], True
        ready = _WHOLE_CHARACTERS.match(self._held)
        assert ready is not None
        self._held = self._held[ready.end() :]
        return json.loads(f'"{ready[0]}"', strict=False)

    def finish(self) -> str:
        """Arguments of another shape are passed on as the model wrote them."""
        if self._inside:
            return ""
        with suppress(ValueError, TypeError, KeyError, RecursionError):
            if isinstance(text := json.loads(self._held)["input"], str):
                return text
        return self._held
