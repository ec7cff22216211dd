"""What a model's chat template expects of a conversation, and what its answers look like."""

import json
import re
from contextlib import suppress
from functools import cached_property
from itertools import product
from typing import Any

from launcher.text.answer import END_THINK, THINK, Thinking
from launcher.text.specials import WithOwnEnd
from launcher.text.tokenizer import Tokenizer
from launcher.text.tools import tool_format
from models.errors import UserError

Message = dict[str, Any]

_TAIL = 16  # tokens, which hold a marker even if it is spelt in bytes


class Dialect:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.tools = tool_format(tokenizer.chat_template)
        self._reasons = END_THINK in tokenizer.chat_template or len(tokenizer.encode(END_THINK, ends=False)) == 1

    def honours(self, option: str, value: Any) -> bool:
        """Whether the template reads the option, or it only turns off reasoning that this model never does."""
        return self._reads(option) or (option in ("enable_thinking", "thinking") and not (value or self._reasons))

    def _reads(self, variable: str) -> bool:
        return re.search(rf"\b{re.escape(variable)}\b", self._tokenizer.chat_template) is not None

    def prompt(
        self, messages: list[Message], tools: list[dict[str, Any]], options: dict[str, Any], context: int | None = None
    ) -> list[int]:
        """`messages` and `tools` are in OpenAI's form, with a text for each content."""
        messages = [adapted for message in messages for adapted in self._adapt(message)]
        if tools and not self._reads("tools"):
            messages = self._describe(tools, messages)
        if self._reads("description"):  # it lays a tool out field by field, and fails on a missing one
            tools = list(map(_with_every_field, tools))
        return self._tokenizer.encode_chat(messages, context, **options, tools=tools or None)

    def thinking(self, prompt: list[int]) -> Thinking:
        end = self._tokenizer.decode(prompt[-_TAIL:]).rstrip()
        if end.endswith(THINK):
            return Thinking.BEGUN
        return Thinking.MAY if self._reasons and not end.endswith(END_THINK) else Thinking.NO

    def _adapt(self, message: Message) -> list[Message]:
        if message["role"] == "developer" and not self._reads("developer"):
            return [message | {"role": "system"}]
        if not (calls := message.get("tool_calls")):
            return [message]
        parsed, empty, with_content = self._call_form
        content = (message["content"] if with_content else "") or empty
        turns = [[call] for call in calls] if self.tools and self.tools.between is None else [calls]
        return [_with_calls(message | {"tool_calls": turn}, parsed, content) for turn in turns]

    @cached_property
    def _call_form(self) -> tuple[bool, str | None, bool]:
        """Whether the template takes a call's arguments parsed, what stands for no content, and whether any may be
        there. Templates differ in all three, and given the wrong form they fail, quote twice or drop the call."""
        for parsed, empty in product((True, False), ("", None)):
            if self._shows_call(parsed, empty):
                return parsed, empty, self._shows_call(parsed, "text")
        raise UserError("This model's chat template cannot show tool calls. Leave them out of the messages.")

    def _shows_call(self, parsed: bool, content: str | None) -> bool:
        call = {"id": "call00001", "type": "function", "function": {"name": "f", "arguments": '{"probe": 1}'}}
        messages = [
            {"role": "user", "content": "a"},
            _with_calls({"role": "assistant", "tool_calls": [call]}, parsed, content),
            {"role": "tool", "tool_call_id": call["id"], "content": "b"},
        ]
        tool = _with_every_field({"type": "function", "function": {"name": "f"}})
        with suppress(UserError):
            text = self._tokenizer.decode(self._tokenizer.encode_chat(messages, tools=[tool]))
            return '"probe": 1' in text and "None" not in text
        return False

    def _describe(self, tools: list[dict[str, Any]], messages: list[Message]) -> list[Message]:
        """DeepSeek's templates show calls and their results, but leave the list of tools to the system message."""
        assert self.tools is not None
        listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        text = f"## Tools\n\nYou can call these tools:\n\n{listed}\n\nWrite a call in exactly this form:\n\n"
        if messages[0]["role"] == "system":
            text, messages = f"{messages[0]['content']}\n\n{text}", messages[1:]
        example = self.tools.write("tool_name", '{"parameter": "value"}')
        return [{"role": "system", "content": WithOwnEnd(text, example)}, *messages]


def _with_every_field(tool: dict[str, Any]) -> dict[str, Any]:
    function = tool["function"]
    parameters = function.get("parameters") or {"type": "object"}
    parameters = parameters | {"properties": parameters.get("properties", {})}
    return tool | {"function": function | {"description": function.get("description", ""), "parameters": parameters}}


def _with_calls(message: Message, parsed: bool, content: str | None) -> Message:
    calls = message["tool_calls"]
    if parsed:
        calls = [
            call | {"function": call["function"] | {"arguments": json.loads(call["function"]["arguments"])}}
            for call in calls
        ]
    return message | {"content": content, "tool_calls": calls}
