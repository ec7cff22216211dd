"""OpenAI's /v1/chat/completions."""
# ruff: noqa: RUF012 (pydantic copies defaults)

from collections import Counter
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from launcher.requests import free_text
from launcher.requests.events import Arguments, CallStart, Content, Event, Finished, Reasoning, Scored, Usage
from launcher.requests.request import Conversation, Request
from launcher.server.bodies import MAX_MESSAGES, MAX_TOOLS, Body, Effort, GrammarText, Schema, ToolName
from launcher.server.protocols.base import Json, Writer, function_tool, new_id
from launcher.server.protocols.openai import ChoicesWriter, Completing, MaxTokens, logprob_entry
from launcher.settings import Sampling
from launcher.text.constraint import Constraint
from launcher.text.messages import Items, Message, Role


class ChatMessage(Message):
    role: Role

    @model_validator(mode="before")
    @classmethod
    def _in_the_usual_form(cls, message: Any) -> Any:
        """Refusals are text, and the older function calls and those of custom tools are tool calls."""
        if not isinstance(message, dict):
            return message
        message = dict(message)
        if message.get("role") == "function":
            message |= {"role": "tool", "content": message.get("content") or ""}
        if (call := message.pop("function_call", None)) is not None and not message.get("tool_calls"):
            message["tool_calls"] = [{"function": call}]
        if isinstance(calls := message.get("tool_calls"), list):
            message["tool_calls"] = list(map(_as_function_call, calls))
        if (refusal := message.pop("refusal", None)) and not message.get("content"):
            message["content"] = refusal
        if isinstance(parts := message.get("content"), list):
            message["content"] = list(map(_as_text_part, parts))
        return message


def _as_function_call(call: Any) -> Any:
    match call:
        case {"type": "custom", "custom": {"name": name, "input": str(text)}}:
            return {"id": call.get("id"), "function": {"name": name, "arguments": free_text.arguments(text)}}
    return call


def _as_text_part(part: Any) -> Any:
    match part:
        case {"type": "refusal", "refusal": text} | (str() as text):
            return {"text": text}
    return part


class _Function(Body):
    name: ToolName
    description: str | None = None
    parameters: Schema | None = None
    strict: bool | None = None

    def tool(self) -> Json:
        return function_tool(self.name, self.description, self.parameters, self.strict)


class _Grammar(Body):
    syntax: str | None = None
    definition: GrammarText | None = None


class _Format(Body):
    _UNUSED = {"type"}
    grammar: _Grammar = _Grammar()


class _Custom(Body):
    name: ToolName
    description: str | None = None
    format: _Format = _Format()

    def tool(self) -> Json:
        return free_text.tool(self.name, self.description, self.format.grammar.syntax, self.format.grammar.definition)


class _Tool(Body):
    type: Literal["function", "custom"] = "function"
    function: _Function | None = None
    custom: _Custom | None = None

    @model_validator(mode="after")
    def _is_described(self) -> Self:
        if getattr(self, self.type) is None:
            raise ValueError(f"It has no field {self.type}")
        return self

    @property
    def described(self) -> _Function | _Custom:
        return getattr(self, self.type)


class _Allowed(Body):
    mode: Literal["auto", "required"] = "auto"
    tools: Items[_Tool]


class _AllowedTools(Body):
    type: Literal["allowed_tools"]
    allowed_tools: _Allowed


class Messages(Body):
    """The fields that make a chat's prompt."""

    messages: Items[ChatMessage] = Field(min_length=1, max_length=MAX_MESSAGES)
    tools: Items[_Tool] = Field([], max_length=MAX_TOOLS)
    functions: Items[_Function] = Field([], max_length=MAX_TOOLS)
    chat_template_kwargs: dict[Annotated[str, Field(max_length=100)], Any] = Field({}, max_length=100)
    reasoning_effort: Effort | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool = True

    @property
    def custom_tools(self) -> set[str]:
        return {tool.described.name for tool in self.tools if tool.type == "custom"}

    def conversation(self) -> Conversation:
        return Conversation(
            [message.for_template() for message in self.messages],
            [tool.described.tool() for tool in self.tools] or [function.tool() for function in self.functions],
            self.custom_tools,
            self.chat_template_kwargs,
            self.reasoning_effort,
            self.continue_final_message,
            self.add_generation_prompt,
        )


class Chat(Completing, Messages):
    _NEUTRAL = Completing._NEUTRAL | {"modalities": [["text"], []], "verbosity": ["medium"], "echo": [False]}
    _REFUSED = Completing._REFUSED | {
        "modalities": "the model writes only text",
        "audio": "the model writes only text",
        "web_search_options": "the server does not search the web",
        "moderation": "the server has no moderation model",
    }

    max_completion_tokens: MaxTokens | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    tool_choice: Literal["none", "auto", "required"] | _Tool | _AllowedTools = "auto"
    function_call: Literal["none", "auto"] | _Function = "auto"
    parallel_tool_calls: bool = True

    @model_validator(mode="after")
    def _agrees(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        self.max_tokens = self.max_completion_tokens or self.max_tokens
        return self

    @property
    def uses_functions(self) -> bool:
        """Whether it has the older form of tools, which has one call to an answer."""
        return bool(self.functions) and not self.tools

    def request(self, defaults: Sampling) -> Request:
        calls: Json = {"parallel_tool_calls": self.parallel_tool_calls and not self.uses_functions}
        match choice := self.function_call if self.uses_functions else self.tool_choice:
            case str():
                calls["tool_choice"] = choice
            case _AllowedTools(allowed_tools=allowed):
                calls |= {"tool_choice": allowed.mode, "tool_names": [tool.described.name for tool in allowed.tools]}
            case _:
                name = choice.described.name if isinstance(choice, _Tool) else choice.name
                calls = {"tool_choice": "required", "tool_names": [name], "parallel_tool_calls": False}
        constraint = Constraint(**calls, **self.output_format())
        logprobs = self.top_logprobs if self.logprobs else None
        return Request(self.conversation(), constraint, self.sampling(), self.n, logprobs)

    def writer(self, model: str) -> Writer:
        return _Writer(self, model)


class _Writer(ChoicesWriter):
    ID_PREFIX, OBJECT, CHUNK = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, body: Chat, model: str) -> None:
        super().__init__(body, model)
        self._body, self._custom_tools = body, body.custom_tools
        self._calls: Counter[int] = Counter()  # that each choice has begun
        self._in_custom_call: dict[int, bool] = {}

    def start(self, usage: Usage) -> list[Json]:
        opening = {"role": "assistant", "content": ""}
        return [self._chunk(_delta(choice, opening), usage) for choice in range(self._body.n)]

    def _deltas(self, choice: int, events: list[Event]) -> list[Json]:
        said, logprobs = self._said(choice, events), self._logprobs(events)
        deltas = [_delta(choice, said, logprobs)] if said or (logprobs and logprobs["content"]) else []
        if reason := self._reason(events):
            deltas.append(_delta(choice, {}, reason=reason))
        return deltas

    def _choices(self, events: list[list[Event]]) -> list[Json]:
        choices = []
        for choice, own in enumerate(events):
            said = self._said(choice, own)
            for call in said.get("tool_calls", []):
                del call["index"]
            message = {"role": "assistant", "content": None if self._calls[choice] else "", "refusal": None, **said}
            ending = {"logprobs": self._logprobs(own), "finish_reason": self._reason(own)}
            choices.append({"index": choice, "message": message, **ending})
        return choices

    def _said(self, choice: int, events: list[Event]) -> Json:
        said: Json = {
            "reasoning_content": "".join(event.text for event in events if isinstance(event, Reasoning)),
            "content": "".join(event.text for event in events if isinstance(event, Content)),
        }
        calls = self._tool_calls(choice, events)
        if self._body.uses_functions:
            said["function_call"] = calls and calls[0]["function"]
        else:
            said["tool_calls"] = calls
        return {name: value for name, value in said.items() if value}

    def _tool_calls(self, choice: int, events: list[Event]) -> list[Json]:
        """The tool calls among the events. The first has no id or name if it began in an earlier chunk."""
        written: list[tuple[str | None, list[str]]] = []
        for event in events:
            if isinstance(event, CallStart):
                written.append((event.name, []))
            elif isinstance(event, Arguments):
                written = written or [(None, [])]
                written[-1][1].append(event.text)
        calls = []
        for name, pieces in written:
            if name is not None:
                self._calls[choice] += 1
                self._in_custom_call[choice] = name in self._custom_tools
            kind, field = ("custom", "input") if self._in_custom_call[choice] else ("function", "arguments")
            head, named = ({}, {}) if name is None else ({"id": new_id("call_"), "type": kind}, {"name": name})
            calls.append({"index": self._calls[choice] - 1, **head, kind: {**named, field: "".join(pieces)}})
        return calls

    def _logprobs(self, events: list[Event]) -> Json | None:
        entries = [logprob_entry(token) for event in events if isinstance(event, Scored) for token in event.tokens]
        return {"content": entries, "refusal": None} if self._body.logprobs else None

    def _reason(self, events: list[Event]) -> str | None:
        if not isinstance(last := events[-1], Finished):
            return None
        return "function_call" if last.reason == "tool_calls" and self._body.uses_functions else last.reason


def _delta(choice: int, delta: Json, logprobs: Json | None = None, reason: str | None = None) -> Json:
    return {"index": choice, "delta": delta, "logprobs": logprobs, "finish_reason": reason}
