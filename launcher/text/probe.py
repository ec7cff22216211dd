"""What a chat template does with tool calls and reasoning, found by rendering known conversations."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import product, takewhile
from typing import Any

from launcher.text.answer import AnswerReader
from launcher.text.events import Arguments, CallStart, Content
from launcher.text.history import REASONING_PLACES, CallForm, Turn, call_forms, with_every_field, with_reasoning_in
from launcher.text.reasoning import Style
from launcher.text.template import Rejected
from launcher.text.tokenizer import Tokenizer
from launcher.text.tools import FORMATS, PLAIN_ID, Function, ToolFormat
from models.errors import UserError

_QUESTION = {"role": "user", "content": "86420975"}
_THOUGHT = "97531864"
_LONGEST = 1 << 14  # characters of an answer, since a template may write millions
# What a format could get wrong: markup and a line break in a string, a string of digits, and each other type.
_ARGUMENTS = {"probe": "<é> &\n x", "b": "7", "c": 7, "d": True, "e": [1.5, {"f": "g"}]}
_TYPES = {"probe": "string", "b": "string", "c": "integer", "d": "boolean", "e": "array"}
_PARAMETERS = {
    "type": "object",
    "properties": {key: {"type": kind, "description": key} for key, kind in _TYPES.items()},
    "required": ["probe"],
}
_FUNCTIONS = [Function("first_tool", _PARAMETERS), Function("second_tool", _PARAMETERS)]
_TOOLS = [with_every_field({"function": {"name": f.name, "parameters": f.parameters}}) for f in _FUNCTIONS]


class Probe:
    """Each property renders the template when it is first read."""

    def __init__(self, tokenizer: Tokenizer, style: Style) -> None:
        self._tokenizer, self._style = tokenizer, style

    @property
    def format(self) -> ToolFormat | None:
        """The format that reads a rendered call back. Of several, it is the one closest to the text."""
        return self._proof[0] if self._proof else None

    @cached_property
    def call_form(self) -> CallForm:
        """A template may show calls in a history, though no format reads them."""
        shown = (form for form in call_forms() if self._shows_call(form))
        if form := self._proof[1] if self._proof else next(shown, None):
            return form
        raise UserError("This model's chat template cannot show tool calls. Leave them out of the messages.")

    @cached_property
    def takes_content(self) -> bool:
        """Whether a call is still shown if its message has a text."""
        return self._shows_call(self.call_form, content="text")

    @cached_property
    def takes_both_texts(self) -> bool:
        """gpt-oss's template has one place before a call, and refuses to get both content and reasoning for it."""
        both = with_reasoning_in(self.reasoning_place, {"content": "text", "reasoning_content": _THOUGHT})
        return not self.takes_content or self._shows_call(self.call_form, **both)

    @cached_property
    def reasoning_place(self) -> str:
        """Most templates show reasoning only in the last turn, and some only before a call."""
        turns = [{"role": "assistant", "content": "text"}]
        if self._proof:
            turns.append(self.call_form.apply(self._calling(self._call_id, 1)[0]))
        for place, turn in product(REASONING_PLACES, turns):
            with suppress(Rejected):
                text = self._render(with_reasoning_in(place, turn | {"reasoning_content": _THOUGHT}))
                if re.search(rf"""{_THOUGHT}(?!['"])""", text):
                    return place
        return REASONING_PLACES[0]

    @cached_property
    def shows_system(self) -> bool:
        """Whether the template shows a system message that starts the conversation."""
        with suppress(Rejected):
            return _THOUGHT in self._tokenizer.render_chat([{"role": "system", "content": _THOUGHT}, _QUESTION])
        return False

    def takes(self, options: dict[str, Any]) -> bool:
        with suppress(Rejected):
            self._tokenizer.render_chat([_QUESTION], **options)
            return True
        return False

    @property
    def _call_id(self) -> str:
        return (self.format and self.format.call_id) or PLAIN_ID

    @cached_property
    def _proof(self) -> tuple[ToolFormat, CallForm] | None:
        call_ids = dict.fromkeys(format.call_id or PLAIN_ID for format in FORMATS.values())
        for call_id, form in product(call_ids, call_forms()):
            for prompt, answer in self._answers(form, call_id, 1):
                formats = (format for format in FORMATS.values() if call_id in (PLAIN_ID, format.call_id))
                rests = {format: self._rest(format, prompt, answer, 1) for format in formats}
                if fits := {f: (len(rest), -_as_written(f, answer)) for f, rest in rests.items() if rest is not None}:
                    best = min(fits, key=fits.__getitem__)
                    several = any(self._rest(best, *two, 2) is not None for two in self._answers(form, call_id, 2))
                    return best if several else replace(best, between=None), form
        return None

    def _render(self, *turns: Turn) -> str:
        """What follows the question."""
        text = self._tokenizer.render_chat([_QUESTION, *turns], tools=_TOOLS, add_generation_prompt=not turns)
        return text.rpartition(_QUESTION["content"])[2]

    def _calling(self, call_id: str, count: int) -> list[Turn]:
        """A turn with `count` calls, and their results."""
        calls, results = [], []
        for index, function in enumerate(_FUNCTIONS[:count]):
            id = call_id.format(name=function.name, index=index)
            called = {"name": function.name, "arguments": json.dumps(_ARGUMENTS, ensure_ascii=False)}
            calls.append({"id": id, "type": "function", "function": called})
            results.append({"role": "tool", "tool_call_id": id, "name": function.name, "content": "1"})
        return [{"role": "assistant", "content": "", "tool_calls": calls}, *results]

    def _shows_call(self, form: CallForm, **texts: Any) -> bool:
        turn, result = self._calling(self._call_id, 1)
        with suppress(Rejected):
            text = self._render(form.apply(turn | texts), result)
            return "probe" in text and not any(slip in text for slip in (r"\"probe", "'probe'", "None"))
        return False

    def _answers(self, form: CallForm, call_id: str, count: int) -> Iterator[tuple[str, str]]:
        """The end of the prompt, and what a model prints that makes `count` calls as the template shows them.

        Some templates show a call only once its result has come, and some refuse a result.
        """
        turn, *results = self._calling(call_id, count)
        for following in ([], results):
            with suppress(Rejected):
                whole = self._render(form.apply(turn), *following)
                # The answer starts where the call differs both from a prompt and from an answer in words.
                others = self._render(), self._render({"role": "assistant", "content": "?"})
                shared = max((_common_start(whole, other) for other in others), key=len)
                prompt = re.sub(r"<[^<>\n]*\Z|\[[^\[\]\n]*\Z", "", shared)
                yield prompt, self._tokenizer.printed(whole[len(prompt) :][:_LONGEST])

    def _rest(self, format: ToolFormat, prompt: str, answer: str, count: int) -> str | None:
        """The text after the calls, or None unless the answer starts with exactly those that were rendered."""
        events = AnswerReader(self._style, self._style.after(prompt), format, _FUNCTIONS).push(answer, last=True)
        found, rest = events[: 2 * count], events[2 * count :]
        if len(found) < 2 * count or found[::2] != [CallStart(function.name) for function in _FUNCTIONS[:count]]:
            return None
        if not all(isinstance(event, Arguments) and _are_known(event.text) for event in found[1::2]):
            return None
        return "".join(event.text for event in rest if isinstance(event, Content))


def _are_known(arguments: str) -> bool:
    with suppress(ValueError):  # as text, since in Python True equals 1
        return json.dumps(json.loads(arguments), sort_keys=True) == json.dumps(_ARGUMENTS, sort_keys=True)
    return False


def _as_written(format: ToolFormat, answer: str) -> int:
    """How much of the call's start the format writes as the template does, white space included."""
    start = format.opening.replace("{name}", _FUNCTIONS[0].name) + format.notation.open + format.notation.key
    return len(_common_start(start, answer.lstrip()))


def _common_start(one: str, other: str) -> str:
    return "".join(a for a, _ in takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False)))
