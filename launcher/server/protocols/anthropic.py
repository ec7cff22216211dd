"""Anthropic's /v1/messages and /v1/messages/count_tokens."""
# ruff: noqa: RUF012 (pydantic copies defaults)

from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field
from pydantic_core import from_json

from launcher.requests.events import Arguments, CallStart, Content, Event, Finished, Reasoning, Usage
from launcher.requests.ignored import ignore
from launcher.requests.request import Conversation, Request
from launcher.requests.transcript import Transcript
from launcher.server.bodies import (
    MAX_MESSAGES,
    MAX_TOOLS,
    Body,
    Effort,
    Schema,
    Share,
    Stop,
    Temperature,
    ToolName,
    TopK,
)
from launcher.server.errors import TOO_LONG, ApiError
from launcher.server.protocols.base import Generating, Json, Writer, function_tool, new_id, sampling, text_as_part
from launcher.server.protocols.built_in_tools import RUN_BY_CLIENT, result_text
from launcher.settings import Sampling
from launcher.text.constraint import Constraint
from launcher.text.messages import Items

_ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
# Claude Code starts its system prompt with such a block. It can differ in each request, and defeat the prefix cache.
_BILLING = "x-anthropic-billing-header:"


def error_body(error: ApiError) -> Json:
    kind = _ERROR_TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    lead = "prompt is too long: " if error.code == TOO_LONG else ""  # the words by which clients know it
    return {"type": "error", "error": {"type": kind, "message": f"{lead}{error}"}}


class _Block(Body):
    _UNUSED = {"cache_control", "citations", "caller", "toolset_name", "signature", "parsed_output"}


class _Text(_Block):
    type: Literal["text"]
    text: str


_Texts = Annotated[Items[Annotated[_Text, Discriminator("type")]], text_as_part("text")]


class _PlainSource(Body):
    _UNUSED = {"media_type"}
    type: Literal["text"]
    content: _Texts = Field(alias="data")


class _BlocksSource(Body):
    type: Literal["content"]
    content: _Texts


class _Document(_Block):
    type: Literal["document"]
    source: Annotated[_PlainSource | _BlocksSource, Discriminator("type")]
    title: str = ""
    context: str = ""

    @property
    def text(self) -> str:
        return _lines(self.title, self.context, *(block.text for block in self.source.content))


class _SearchResult(_Block):
    type: Literal["search_result"]
    source: str
    title: str
    content: _Texts

    @property
    def text(self) -> str:
        return _lines(self.title, self.source, *(block.text for block in self.content))


class _ToolReference(_Block):
    type: Literal["tool_reference"]
    text: str = Field(alias="tool_name")


class _Thinking(_Block):
    _UNUSED = _Block._UNUSED | {"data"}
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class _ToolUse(_Block):
    _UNUSED = _Block._UNUSED | {"server_name"}
    type: Literal["tool_use", "server_tool_use", "mcp_tool_use"]
    id: str
    name: str
    input: Json


_Readable = _Text | _Document | _SearchResult | _ToolReference


class _ToolResult(_Block):
    _UNUSED = _Block._UNUSED | {"status"}
    type: Literal["tool_result", "mcp_tool_result"]
    tool_use_id: str
    content: Annotated[Items[Annotated[_Readable, Discriminator("type")]], text_as_part("text")] = []
    is_error: bool = False


class _ServerToolResult(_Block):
    type: Literal[
        "web_search_tool_result",
        "web_fetch_tool_result",
        "code_execution_tool_result",
        "bash_code_execution_tool_result",
        "text_editor_code_execution_tool_result",
        "tool_search_tool_result",
    ]
    tool_use_id: str
    content: Any


_AnyBlock = _Readable | _Thinking | _ToolUse | _ToolResult | _ServerToolResult


class _Message(Body):
    role: Literal["user", "assistant", "system"]
    content: Annotated[Items[Annotated[_AnyBlock, Discriminator("type")]], text_as_part("text")]


class _Tool(Body):
    _UNUSED = {"cache_control", "allowed_callers", "defer_loading", "eager_input_streaming"}
    type: str = "custom"  # any other is a tool that only Anthropic's servers or models know
    name: ToolName | None = None
    description: str | None = None
    input_schema: Schema | None = None
    input_examples: Items[Json] = []
    strict: bool | None = None


class _ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class _ThinkingOptions(Body):
    _UNUSED = {"display"}
    type: Literal["enabled", "disabled", "adaptive", "between_tools"]
    budget_tokens: int | None = Field(None, ge=0)


class _Format(Body):
    type: Literal["json_schema"]
    definition: Schema = Field(alias="schema")


class _OutputOptions(Body):
    effort: Effort | None = None
    format: _Format | None = None


class Messages(Generating):
    _UNUSED = {
        *("metadata", "cache_control", "service_tier", "speed", "inference_geo", "diagnostics"),
        *("user_profile_id", "workspace_id"),
    }

    messages: Items[_Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    system: _Texts = []
    tools: Items[_Tool] = Field([], max_length=MAX_TOOLS)
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: _ThinkingOptions | None = None
    output_config: _OutputOptions = _OutputOptions()
    output_format: _Format | None = None  # the beta's name for output_config.format
    max_tokens: int | None = Field(None, ge=0)
    stop_sequences: Stop | None = None
    temperature: Temperature | None = None
    top_p: Share | None = None
    top_k: TopK | None = None

    def request(self, defaults: Sampling) -> Request:
        messages, choice = self._messages(), self.tool_choice
        last = messages[-1]
        prefilled = last["role"] == "assistant" and bool(last["content"]) and not last.get("tool_calls")
        conversation = Conversation(
            messages, list(self._tools()), reasoning_effort=self._effort(), continue_final_message=prefilled
        )
        format = self.output_config.format or self.output_format
        constraint = Constraint(
            "required" if choice.type in ("any", "tool") else "none" if choice.type == "none" else "auto",
            [choice.name] if choice.type == "tool" else None,
            not choice.disable_parallel_tool_use and choice.type != "tool",
            format.definition if format else None,
        )
        options = self.model_dump(include={"max_tokens", "temperature", "top_p", "top_k"})
        budget = self.thinking.budget_tokens if self.thinking else None
        return Request(conversation, constraint, sampling(**options, stop=self.stop_sequences), reasoning_budget=budget)

    def writer(self, model: str) -> Writer:
        return _Writer(model)

    def _messages(self) -> list[Json]:
        transcript = Transcript()
        for text in self.system:
            if text.text and not text.text.startswith(_BILLING):
                transcript.say("system", text.text)
        for message in self.messages:
            for block in message.content:
                match block:
                    case _Thinking():
                        transcript.think(block.thinking)
                    case _ToolUse():
                        transcript.call(block.id, block.name, block.input)
                    case _ToolResult():
                        said = _lines(*(part.text for part in block.content))
                        transcript.result(block.tool_use_id, f"Error: {said}" if block.is_error else said)
                    case _ServerToolResult():
                        transcript.result(block.tool_use_id, result_text(block.content, "messages"))
                    case _ if block.text or message.role == "user":
                        transcript.say(message.role, block.text)
        if not (messages := transcript.messages()):
            raise ApiError(400, "The messages have no content.", "messages")
        return messages

    def _tools(self) -> Iterator[Json]:
        for index, tool in enumerate(self.tools):
            built_in = RUN_BY_CLIENT.get(tool.type.rpartition("_")[0])
            if tool.type != "custom" and built_in is None:
                ignore("tool type", tool.type)
            elif tool.name is None:
                raise ApiError(400, f"tools[{index}].name is missing.", "tools")
            else:
                description, schema = built_in or (tool.description, tool.input_schema)
                if tool.input_examples:
                    schema = (schema or {}) | {"examples": tool.input_examples}
                yield function_tool(tool.name, description, schema, tool.strict)

    def _effort(self) -> str | None:
        if self.thinking is None:
            return self.output_config.effort
        is_off = self.thinking.type == "disabled" or self.thinking.budget_tokens == 0
        return "none" if is_off else self.output_config.effort or "medium"


def _lines(*texts: str) -> str:
    return "\n".join(filter(None, texts))


# For each type of block: its field that grows, and the type and the field of its deltas.
_GROWTH = {
    "thinking": ("thinking", "thinking_delta", "thinking"),
    "text": ("text", "text_delta", "text"),
    "tool_use": ("input", "input_json_delta", "partial_json"),
}


class _Writer(Writer):
    def __init__(self, model: str) -> None:
        self._head = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": model}
        self._ending: Json = {"stop_reason": None, "stop_sequence": None}
        self._blocks: list[tuple[Json, list[str]]] = []  # each as it began, and the pieces of its text

    def start(self, usage: Usage) -> list[Json]:
        return [{"type": "message_start", "message": self.whole(usage)}]

    def write(self, choice: int, events: list[Event], usage: Usage) -> list[Json]:
        return [sent for event in events for sent in self._write(event)]

    def end(self, usage: Usage) -> list[Json]:
        return [{"type": "message_delta", "delta": self._ending, "usage": _usage(usage)}, {"type": "message_stop"}]

    def fail(self, error: ApiError) -> list[Json]:
        return [error_body(error)]

    def keep_alive(self) -> bytes:
        return self.encode([{"type": "ping"}])

    def whole(self, usage: Usage) -> Json:
        content = []
        for block, pieces in self._blocks:
            grown = (_input(pieces) or {}) if block["type"] == "tool_use" else "".join(pieces)
            content.append(block | {_GROWTH[block["type"]][0]: grown})
        return self._head | {"content": content, **self._ending, "usage": _usage(usage)}

    def _write(self, event: Event) -> Iterator[Json]:
        latest = self._blocks[-1][0]["type"] if self._blocks else None
        match event:
            case Reasoning() if latest != "thinking":
                yield from self._open({"type": "thinking", "thinking": "", "signature": ""})
            case Content() if latest != "text":
                yield from self._open({"type": "text", "text": ""})
            case CallStart(name):
                yield from self._open({"type": "tool_use", "id": new_id("toolu_"), "name": name, "input": {}})
            case Finished(reason, stop_string):
                calls = [_input(pieces) for block, pieces in self._blocks if block["type"] == "tool_use"]
                reason = "stop" if reason == "tool_calls" and None in calls else reason
                stop_reason = "stop_sequence" if stop_string else _STOP_REASONS[reason]
                self._ending = {"stop_reason": stop_reason, "stop_sequence": stop_string}
                yield from self._close()
        if isinstance(event, Reasoning | Content | Arguments):
            block, pieces = self._blocks[-1]
            pieces.append(event.text)
            _, kind, field = _GROWTH[block["type"]]
            yield self._block_event("delta", delta={"type": kind, field: event.text})

    def _open(self, block: Json) -> Iterator[Json]:
        yield from self._close()
        self._blocks.append((block, []))
        yield self._block_event("start", content_block=block)

    def _close(self) -> Iterator[Json]:
        if self._blocks:
            yield self._block_event("stop")

    def _block_event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"content_block_{kind}", "index": len(self._blocks) - 1, **fields}


def _input(pieces: list[str]) -> Json | None:
    """A call's arguments, or None if malformed or cut short. Mended ones could run what the model never meant."""
    with suppress(ValueError):
        if isinstance(value := from_json("".join(pieces).encode(), allow_inf_nan=False), dict):
            return value
    return None


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt - usage.cached,
        "cache_read_input_tokens": usage.cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.generated,
    }
