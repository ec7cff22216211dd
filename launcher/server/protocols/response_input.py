"""The input items and the tools of a request to /v1/responses."""
# ruff: noqa: RUF012 (pydantic copies defaults)

from typing import Annotated, Any, Literal, NamedTuple

from pydantic import AliasChoices, BeforeValidator, Discriminator, Field, Tag

from launcher.requests import free_text
from launcher.requests.ignored import ignore
from launcher.requests.transcript import Transcript
from launcher.server.bodies import (
    MAX_TOOLS,
    Body,
    Effort,
    GrammarText,
    Schema,
    ToolName,
)
from launcher.server.protocols.base import Json, text_as_part
from launcher.server.protocols.built_in_tools import result_text
from launcher.server.protocols.openai import ResponseFormat
from launcher.text.messages import Items


class _TextPart(Body):
    _UNUSED = {"annotations", "logprobs", "parsed", "prompt_cache_breakpoint"}
    type: Literal["input_text", "output_text", "text", "summary_text", "reasoning_text"]
    text: str


class _RefusalPart(Body):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


_Parts = Annotated[Items[Annotated[_TextPart | _RefusalPart, Discriminator("type")]], text_as_part("input_text")]


def _joined(parts: list[_TextPart | _RefusalPart]) -> str:
    return "\n".join(part.text for part in parts if part.text)


class _Format(Body):
    type: str = "text"
    syntax: str | None = None
    definition: GrammarText | None = None


class _Function(Body):
    _UNUSED = {"async", "allowed_callers", "defer_loading", "output_schema"}
    type: Literal["function", "custom"]
    name: ToolName
    description: str | None = None
    parameters: Schema | None = None
    strict: bool | None = None
    format: _Format = _Format()


class _Namespace(Body):
    type: Literal["namespace"]
    name: ToolName
    description: str | None = None
    tools: Items[_Function] = Field(max_length=MAX_TOOLS)


class BuiltIn(Body):
    """A tool that only OpenAI's servers or models know, such as web_search."""

    type: str


def tool_kind(tool: Any) -> str:
    kind = tool.get("type") if isinstance(tool, dict) else getattr(tool, "type", None)
    return "function" if kind in ("function", "custom") else "namespace" if kind == "namespace" else "built_in"


Tool = Annotated[
    Annotated[_Function, Tag("function")]
    | Annotated[_Namespace, Tag("namespace")]
    | Annotated[BuiltIn, Tag("built_in")],
    Discriminator(tool_kind),
]


class _Item(Body):
    _UNUSED = {"id", "status", "phase", "async", "caller", "encrypted_content", "parsed_arguments"}


class _Message(_Item):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: _Parts


class _Reasoning(_Item):
    type: Literal["reasoning"]
    content: _Parts = []
    summary: _Parts = []


class _Call(_Item):
    type: Literal["function_call", "custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str = "{}"
    input: str = ""


class _Result(_Item):
    _UNUSED = _Item._UNUSED | {"name", "namespace"}
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str | None = None
    output: _Parts


class _BuiltInCall(Body):
    """An earlier call of a built-in tool. It holds its own result, unless it has a `call_id`."""

    _UNUSED = {"status", "caller", "environment", "container_id", "server_label", "approval_request_id", "execution"}
    type: Literal[
        "web_search_call",
        "file_search_call",
        "code_interpreter_call",
        "mcp_call",
        "shell_call",
        "local_shell_call",
        "apply_patch_call",
        "tool_search_call",
        "clock_call",
    ]
    id: str = ""
    call_id: str | None = None
    name: str | None = None
    arguments: str | Json = Field({}, validation_alias=AliasChoices("arguments", "action", "operation"))
    queries: Items[str] | None = None
    code: str | None = None
    result: Any = Field("", validation_alias=AliasChoices("output", "outputs", "results", "error"))

    def add_to(self, transcript: Transcript) -> None:
        arguments = self.arguments or self.model_dump(include={"queries", "code"}, exclude_none=True)
        transcript.call(self.call_id or self.id, self.name or self.type.removesuffix("_call"), arguments)
        if self.call_id is None and self.type != "tool_search_call":
            transcript.result(self.id, result_text(self.result, "input"))


class _BuiltInResult(Body):
    _UNUSED = {"caller", "max_output_length"}
    type: Literal["shell_call_output", "local_shell_call_output", "apply_patch_call_output", "clock_call_output"]
    call_id: str | None = Field(None, validation_alias=AliasChoices("call_id", "id"))
    output: Any = None
    status: str = ""


class MoreTools(_Item):
    _UNUSED = _Item._UNUSED | {"role", "execution"}
    type: Literal["additional_tools", "tool_search_output"]
    call_id: str | None = None
    tools: Items[Tool] = Field(max_length=MAX_TOOLS)


class ReasoningOptions(Body):
    _UNUSED = {"summary", "generate_summary", "context"}
    effort: Effort | None = None


class TextOptions(Body):
    _NEUTRAL = {"verbosity": ["medium"]}
    format: ResponseFormat = ResponseFormat()


class Update(_Item):
    """It replaces the request's own options, from its place in the conversation on."""

    _REFUSED = {"tools": "a configuration_update cannot change them, but the request's own tools can"}
    type: Literal["configuration_update"]
    reasoning: ReasoningOptions = ReasoningOptions()
    text: TextOptions | None = None


class _Bookkeeping(_Item):
    """About an MCP server, which only OpenAI's servers can call."""

    _UNUSED = _Item._UNUSED | {"server_label", "tools", "error", "name", "arguments", "approval_request_id", "approve"}
    type: Literal["mcp_list_tools", "mcp_approval_request", "mcp_approval_response"]


class _Time(_Item):
    type: Literal["current_time_reminder"]
    current_time: str


_OfBuiltIn = _BuiltInCall | _BuiltInResult | _Bookkeeping
_AnyItem = _Message | _Reasoning | _Call | _Result | MoreTools | Update | _Time | _OfBuiltIn


def _typed(item: Any) -> Any:
    """A message needs no type, and neither does a reference to a stored item."""
    if isinstance(item, dict) and item.get("type") is None:
        return item | {"type": "item_reference" if item.keys() <= {"id", "type"} else "message"}
    return item


Input = Annotated[
    Items[Annotated[_AnyItem, Discriminator("type"), BeforeValidator(_typed)]],
    BeforeValidator(lambda input: [{"role": "user", "content": input}] if isinstance(input, str) else input),
]


class Offered(NamedTuple):
    function: _Function
    namespace: str | None
    description: str | None


def full_name(namespace: str | None, name: str) -> str:
    """Chat templates have no namespaces."""
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def offered(tools: list[_Function | _Namespace | BuiltIn]) -> dict[str, Offered]:
    """The tools, by the name that the model sees. A namespace's description goes before that of its first tool."""
    found = {}
    for tool in tools:
        if isinstance(tool, BuiltIn):
            ignore("tool type", tool.type)
        elif isinstance(tool, _Function):
            found[tool.name] = Offered(tool, None, tool.description)
        else:
            for at, inner in enumerate(tool.tools):
                description = "\n\n".join(filter(None, [None if at else tool.description, inner.description]))
                found[full_name(tool.name, inner.name)] = Offered(inner, tool.name, description or None)
    return found


def transcribe(item: _AnyItem, transcript: Transcript) -> None:
    match item:
        case _Message():
            transcript.say(item.role, _joined(item.content))
        case _Reasoning():
            transcript.think(_joined(item.content or item.summary))
        case _Call():
            arguments = item.arguments if item.type == "function_call" else free_text.arguments(item.input)
            transcript.call(item.call_id, full_name(item.namespace, item.name), arguments)
        case _Result():
            transcript.result(item.call_id, _joined(item.output))
        case _BuiltInCall():
            item.add_to(transcript)
        case _BuiltInResult():
            transcript.result(item.call_id, result_text(item.output or item.status, "input"))
        case MoreTools(type="tool_search_output"):
            transcript.result(item.call_id, ", ".join(offered(item.tools)))
        case _Time():
            transcript.say("developer", f"The time is {item.current_time}.")
