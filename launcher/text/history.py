"""Earlier turns of a conversation, put in the form that a template takes."""

import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import count, groupby, product
from typing import Any, NamedTuple

from pydantic_core import from_json

Turn = dict[str, Any]  # a message, as a template takes it

AS_PART = "a part of the content"
REASONING_PLACES = ("reasoning_content", "reasoning", "thinking", "tool_plan", AS_PART)
INSTRUCTING = ("system", "developer")


class CallForm(NamedTuple):
    """How a template takes earlier tool calls. Given the wrong form, it fails, quotes twice or drops the call."""

    parsed: bool  # the arguments are an object, rather than JSON
    empty: str | None  # what stands for no content

    def apply(self, message: Turn) -> Turn:
        calls = message["tool_calls"]
        if self.parsed:
            calls = [
                c | {"function": c["function"] | {"arguments": _object(c["function"]["arguments"])}} for c in calls
            ]
        return message | {"content": message["content"] or self.empty, "tool_calls": calls}


def call_forms() -> list[CallForm]:
    return [CallForm(*form) for form in product((True, False), ("", None))]


def is_whole(arguments: str) -> bool:
    try:
        return isinstance(from_json(arguments), dict)
    except ValueError:
        return False


def _object(arguments: str) -> dict[str, Any]:
    """The arguments as an object. Of a call that was cut short, as much as was written."""
    with suppress(ValueError):
        if isinstance(value := from_json(arguments, allow_partial="trailing-strings"), dict):
            return value
    return {}


def with_every_field(tool: dict[str, Any]) -> dict[str, Any]:
    """For templates that lay a tool out field by field, and fail on a missing one."""
    function = tool["function"]
    parameters = function.get("parameters") or {"type": "object"}
    parameters = parameters | {"properties": parameters.get("properties", {})}
    function = function | {"description": function.get("description") or "", "parameters": parameters}
    return tool | {"type": "function", "function": function}


def with_reasoning_in(place: str, message: Turn) -> Turn:
    if not (reasoning := message.get("reasoning_content")):
        return message
    rest = {field: value for field, value in message.items() if field != "reasoning_content"}
    if place != AS_PART:
        return rest | {place: reasoning}
    said = [{"type": "text", "text": message["content"]}] if message["content"] else []
    return rest | {"content": [{"type": "thinking", "thinking": reasoning}, *said]}


def linked(messages: list[Turn], call_id: str) -> list[Turn]:
    """Each result gets the name of its call. With `call_id`, both get an id of that form.

    A result whose id is not that of a waiting call answers the first that waits.
    """
    turns, waiting, numbers = [], list[tuple[str, Turn]](), count()
    for message in messages:
        if given := message.get("tool_calls"):
            calls = [
                call | {"id": call_id.format(name=call["function"]["name"], index=next(numbers))} if call_id else call
                for call in given
            ]
            waiting = [(old.get("id", ""), new) for old, new in zip(given, calls, strict=True)]
            message = message | {"tool_calls": calls}
        elif message["role"] == "tool" and waiting:
            _, call = waiting.pop(_place([id for id, _ in waiting], message))
            id = {"tool_call_id": call["id"]} if call_id else {}
            message = {"name": call["function"]["name"]} | message | id
        turns.append(message)
    return turns


def one_call_a_turn(messages: list[Turn]) -> Iterator[Turn]:
    """Each call is followed by its result, and the first keeps the message's texts."""
    waiting: list[Turn] = []
    for message in messages:
        if message["role"] != "tool":
            yield from waiting
            waiting = []
        elif waiting:
            turn = waiting.pop(_place([turn["tool_calls"][0].get("id", "") for turn in waiting], message))
            yield turn
        if len(calls := message.get("tool_calls") or []) > 1:
            waiting = [{"role": message["role"], "content": "", "tool_calls": [call]} for call in calls]
            waiting[0] = message | {"tool_calls": calls[:1]}
        else:
            yield message
    yield from waiting


def _place(ids: list[str], result: Turn) -> int:
    return ids.index(result["tool_call_id"]) if result.get("tool_call_id") in ids else 0


def stricter_orders(messages: list[Turn]) -> Iterator[list[Turn]]:
    """What to try if a template refuses the messages, with the smaller change first."""
    for reorder in (_alternating, _user_first):
        if (reordered := reorder(messages)) != messages:
            yield (messages := reordered)


def _alternating(messages: list[Turn]) -> list[Turn]:
    """For strict templates: one system message at most, at the start, and no two messages of a role in a row."""
    start = next((at for at, message in enumerate(messages) if message["role"] not in INSTRUCTING), len(messages))
    named = [
        message | {"role": "system" if at < start else "user"} if message["role"] in INSTRUCTING else message
        for at, message in enumerate(messages)
    ]
    joined: list[Turn] = []
    for role, group in groupby(named, lambda message: message["role"]):
        run = list(group)
        if role == "tool" or any(message.get("tool_calls") for message in run[:-1]):
            joined += run
        else:
            texts = {field: [m[field] for m in run if m.get(field)] for field in ("content", "reasoning_content")}
            joined.append(run[-1] | {field: "\n\n".join(some) for field, some in texts.items() if some})
    return joined


def _user_first(messages: list[Turn]) -> list[Turn]:
    """For the strictest templates: the user starts, never follows a tool's result, and gets no empty answer."""
    kept: list[Turn] = []
    for at, message in enumerate(messages, 1):
        role, before = message["role"], kept[-1]["role"] if kept else "system"
        if (role, before) == ("user", "tool"):
            kept[-1] = kept[-1] | {"content": f"{kept[-1]['content']}\n\n{message['content']}"}
        elif role != "assistant" or at == len(messages) or message["content"] or message.get("tool_calls"):
            kept += [{"role": "user", "content": ""}] * ((role, before) == ("assistant", "system")) + [message]
    return _alternating(kept)


def described(tools: list[dict[str, Any]]) -> str:
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    return f"## Tools\n\nYou can call these tools:\n\n{listed}\n\nWrite a call in exactly this form:\n\n"
