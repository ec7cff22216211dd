"""How each family of models writes a tool call."""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn


def _refuse(constant: str) -> NoReturn:
    raise ValueError(constant)


_JSON = json.JSONDecoder(parse_constant=_refuse, strict=False)  # models write line breaks in strings


class Call(NamedTuple):
    name: str
    arguments: str  # a JSON object


@dataclass(frozen=True)
class ToolFormat:
    """Calls are written as `begin`, then `head` ARGUMENTS `tail` for each, then `end`. NAME stands for the tool's."""

    marker: str  # after which an answer holds calls
    head: str
    tail: str
    # Models stray from `head` and `tail`, so reading is looser. Without a group `name`, the JSON holds the name too.
    before_json: str
    after_json: str
    begin: str = ""
    end: str = ""
    between: str | None = "\n"  # None where a turn holds one call
    bare: bool = False  # an answer that starts with a JSON object may be a call, with no marker

    def write(self, name: str, arguments: str) -> str:
        return self.begin + self.head.replace("NAME", name) + arguments + self.tail + self.end

    def read(self, text: str, names: Collection[str]) -> tuple[list[Call], str]:
        """The calls up to the first that is malformed or cut short, and the text that is no part of one."""
        calls, other, done = [], "", 0
        while start := re.compile(self.before_json).search(text, done):
            try:
                value, stop = _JSON.raw_decode(text, start.end())
                call = _call(start.groupdict().get("name"), value)
            except (ValueError, RecursionError):
                break
            if self.bare and call.name not in names:  # an ordinary answer in JSON
                break
            calls.append(call)
            other += text[done : start.start()]
            done = tail.end() if (tail := re.compile(self.after_json).match(text, stop)) else stop
        if not calls:
            return [], text
        return calls, (other + text[done:]).replace(self.begin, "").replace(self.end, "").strip()


def _call(name: str | None, value: Any) -> Call:
    if name is None and isinstance(value, dict):
        name, value = value.get("name"), value.get("arguments", value.get("parameters", {}))
    if isinstance(value, str):
        value = _JSON.decode(value)
    if not isinstance(name, str) or not isinstance(value, dict):
        raise ValueError("not a call")
    return Call(name, json.dumps(value, ensure_ascii=False, allow_nan=False))


HERMES = ToolFormat(
    marker="<tool_call>",
    head='<tool_call>\n{"name": "NAME", "arguments": ',
    tail="}\n</tool_call>",
    before_json=r"<tool_call>\s*",
    after_json=r"\s*</tool_call>",
)
LLAMA = ToolFormat(
    marker="<|python_tag|>",
    head='{"name": "NAME", "parameters": ',
    tail="}",
    before_json=r"(?:<\|python_tag\|>\s*)?(?=\{)",
    after_json=r"\s*;?",
    between=None,
    bare=True,
)
DEEPSEEK_V3 = ToolFormat(
    marker="<｜tool▁calls▁begin｜>",
    head="<｜tool▁call▁begin｜>function<｜tool▁sep｜>NAME\n```json\n",
    tail="\n```<｜tool▁call▁end｜>",
    before_json=r"<｜tool▁call▁begin｜>\s*function<｜tool▁sep｜>(?P<name>[\w.-]+)\s*(?:```(?:json)?\s*)?",
    after_json=r"\s*(?:```\s*)?<｜tool▁call▁end｜>",
    begin="<｜tool▁calls▁begin｜>",
    end="<｜tool▁calls▁end｜>",
)
DEEPSEEK_V3_1 = ToolFormat(
    marker=DEEPSEEK_V3.marker,
    head="<｜tool▁call▁begin｜>NAME<｜tool▁sep｜>",
    tail="<｜tool▁call▁end｜>",
    before_json=r"<｜tool▁call▁begin｜>\s*(?P<name>[\w.-]+)<｜tool▁sep｜>\s*",
    after_json=r"\s*<｜tool▁call▁end｜>",
    begin=DEEPSEEK_V3.begin,
    end=DEEPSEEK_V3.end,
    between="",
)


def tool_format(template: str) -> ToolFormat | None:
    """The format that a chat template writes, if it is one of ours."""
    if "<｜tool▁sep｜>" in template:
        return DEEPSEEK_V3 if "```json" in template else DEEPSEEK_V3_1
    if "<tool_call>" in template:  # some put XML between the same tags
        return None if "<function=" in template or "<arg_key>" in template else HERMES
    if "<|python_tag|>" in template or ("<|start_header_id|>" in template and "tool_calls" in template):
        return LLAMA
    return None
