"""How each family of models writes a tool call. The reader and the grammar both follow these descriptions."""

import re
from dataclasses import dataclass, replace
from typing import Any, NamedTuple


class Function(NamedTuple):
    name: str
    parameters: dict[str, Any] | None = None
    strict: bool = False


@dataclass(frozen=True)
class Notation:
    """Arguments are `open`, then `key` VALUE `after` for each with `comma` between them, then `close`."""

    key: str  # with {key}, and perhaps {string}, which is "true" before a string and "false" before any other value
    after: str = ""
    open: str = ""
    comma: str = ""
    close: str = ""
    quote: str = ""  # without one a string is bare, and only the schema tells 1 from "1"
    guard: tuple[str, str] | None = None  # may stand around a bare string
    sorted_keys: bool = False

    @property
    def before_key(self) -> str:
        return self.key.split("{key}")[0]

    def write(self, key: str, string: str) -> str:
        """One argument."""
        head = self.key.replace("{key}", key).replace("{string}", "true")
        return f"{self.open}{head}{self.quote}{string}{self.quote}{self.after}{self.close}"


JSON = Notation('"{key}": ', open="{", comma=", ", close="}", quote='"')
PYTHON = Notation("{key}=", comma=", ", close=")", quote='"')
GEMMA = Notation("{key}:", open="{", comma=",", close="}", quote='<|"|>', sorted_keys=True)
PLAIN_ID = "call{index:05}"  # Mistral's templates insist on nine letters and digits


@dataclass(frozen=True)
class ToolFormat:
    """Calls are `begin`, then `head` ARGUMENTS `tail` for each with `between` between them, then `end`.

    The head holds {name}, and perhaps {id}, which the model makes up. White space is free when a call is read.
    """

    head: str
    tail: str = ""
    notation: Notation = JSON
    begin: str = ""
    between: str | None = "\n"  # None where a turn holds one call
    end: str = ""
    # The start of a JSON object that holds the name and the arguments. It follows the head, and is read in any order.
    envelope: str = ""
    after_text: str = ""  # sets off a call that has no marker of its own, unless it starts the answer
    bare: bool = False  # a call looks like ordinary text, so it counts only if it names one of the tools
    reads: str = ""  # a pattern for the head, where models stray from it
    also: tuple["ToolFormat", ...] = ()  # other ways in which these models write a call
    call_id: str = ""  # the form that ids must have in the history

    @property
    def opening(self) -> str:
        return self.begin + self.head + self.envelope

    @property
    def closing(self) -> str:
        return "}" * bool(self.envelope) + self.tail

    @property
    def marker(self) -> str:
        """What starts a call after text. It is empty if a call can only start the answer."""
        if self.bare:
            return self.after_text
        fixed = re.split(r"\{name}|\{id}|(?<=\S)\n", self.opening)[0]
        tag = re.match(r"<[^<>]*>(?!\w+ )|\[\w+]", fixed)
        return tag[0] if tag else fixed

    def write(self, name: str, arguments: str) -> str:
        """One call, whose `arguments` are in this format's notation."""
        return self.opening.replace("{name}", name).replace("{id}", "0") + arguments + self.closing + self.end

    @property
    def texts(self) -> list[str]:
        """Every fixed text that this format writes."""
        own = [self.opening, self.closing, self.between, self.end, self.after_text, *vars(self.notation).values()]
        return [text for text in own if isinstance(text, str)] + [text for other in self.also for text in other.texts]


_NAMED = '{"name": "{name}", "arguments": '


def _listed(begin: str, end: str = "", envelope: str = _NAMED) -> ToolFormat:
    return ToolFormat("", begin=f"{begin}[", envelope=envelope, between=", ", end=f"]{end}")


def _python(begin: str = "", end: str = "") -> ToolFormat:
    return ToolFormat("{name}(", notation=PYTHON, begin=f"{begin}[", between=", ", end=f"]{end}", bare=not begin)


def _glm(gap: str, suffix: str = "") -> ToolFormat:
    key = f"<arg_key{suffix}>{{key}}</arg_key{suffix}>{gap}<arg_value{suffix}>"
    notation = Notation(key, f"</arg_value{suffix}>{gap}", close=f"</tool_call{suffix}>")
    return ToolFormat(f"<tool_call>{{name}}{gap}", notation=notation, between=gap)


def _dsml(block: str) -> ToolFormat:
    key = '<｜DSML｜parameter name="{key}" string="{string}">'
    notation = Notation(key, "</｜DSML｜parameter>\n", close="</｜DSML｜invoke>")
    head = '<｜DSML｜invoke name="{name}">\n'
    return ToolFormat(head, notation=notation, begin=f"<｜DSML｜{block}>\n", end=f"\n</｜DSML｜{block}>")


_PARAMETERS = Notation("<parameter={key}>\n", "\n</parameter>\n", close="</function>")
_DEEPSEEK = ToolFormat(
    "<｜tool▁call▁begin｜>{name}<｜tool▁sep｜>",
    "<｜tool▁call▁end｜>",
    begin="<｜tool▁calls▁begin｜>",
    between="",
    end="<｜tool▁calls▁end｜>",
)
_HARMONY_END = r"[\w ]{0,24}(?:<\|constrain\|>[\w ]{0,24})?<\|message\|>"

FORMATS = {
    "hermes": ToolFormat("<tool_call>\n", "\n</tool_call>", envelope=_NAMED),
    "qwen3-coder": ToolFormat(
        "<tool_call>\n<function={name}>\n",
        "\n</tool_call>",
        _PARAMETERS,
        also=(ToolFormat("<function={name}>\n", "\n</tool_call>", _PARAMETERS),),
    ),
    "llama": ToolFormat(
        "",
        envelope='{"name": "{name}", "parameters": ',
        between="",
        after_text="<|python_tag|>",
        bare=True,
        also=(_python(),),
    ),
    "python": _python(),
    "deepseek-v3": replace(
        _DEEPSEEK,
        head="<｜tool▁call▁begin｜>function<｜tool▁sep｜>{name}\n```json\n",
        tail="\n```<｜tool▁call▁end｜>",
        between="\n",
        reads=r"<｜tool▁call▁begin｜>\s?function<｜tool▁sep｜>{name}(?:\s{0,8}```(?:json)?)?",
    ),
    "deepseek-v3.1": _DEEPSEEK,
    "deepseek-v3.2": _dsml("function_calls"),
    "deepseek-v4": _dsml("tool_calls"),
    "glm-4.5": _glm("\n"),
    "glm-4.7": _glm(""),
    "minimax-m2": ToolFormat(
        '<invoke name="{name}">\n',
        notation=Notation('<parameter name="{key}">', "</parameter>\n", close="</invoke>"),
        begin="<minimax:tool_call>\n",
        end="\n</minimax:tool_call>",
    ),
    "gpt-oss": ToolFormat(
        "<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>",
        between=None,
        reads=r"<\|channel\|>\w{1,16} to=functions\.{name}(?:<\|channel\|>)?" + _HARMONY_END,
        also=(
            ToolFormat(
                " to=functions.{name}<|channel|>commentary json<|message|>",
                reads=r" to=functions\.{name} ?<\|channel\|>" + _HARMONY_END,
            ),
        ),
    ),
    "gemma-4": ToolFormat("<|tool_call>call:{name}", "<tool_call|>", GEMMA, between=""),
    "ministral": ToolFormat("[TOOL_CALLS]{name}[ARGS]", between="", call_id=PLAIN_ID),
    "mistral-small": ToolFormat("[TOOL_CALLS]{name}[CALL_ID]{id}[ARGS]", between="", call_id=PLAIN_ID),
    "mistral-nemo": replace(_listed("[TOOL_CALLS]"), call_id=PLAIN_ID),
    "kimi": ToolFormat(
        "<|tool_call_begin|>functions.{name}:{id}<|tool_call_argument_begin|>",
        "<|tool_call_end|>",
        begin="<|tool_calls_section_begin|>",
        between="",
        end="<|tool_calls_section_end|>",
        call_id="functions.{name}:{index}",
    ),
    "nemotron-2": _listed("<TOOLCALL>", "</TOOLCALL>"),
    "apriel": _listed("<tool_calls>", "</tool_calls>"),
    "apertus": ToolFormat('{"{name}": ', "}", begin="<|tools_prefix|>[", between=", ", end="]<|tools_suffix|>"),
    "command-r": _listed("Action:\n```json\n", "\n```", '{"tool_name": "{name}", "parameters": '),
    "command-a": _listed(
        "<|START_ACTION|>", "<|END_ACTION|>", '{"tool_call_id": "{id}", "tool_name": "{name}", "parameters": '
    ),
    "functionary-3.1": ToolFormat("<function={name}>", "</function>", between=""),
    "functionary-3.2": ToolFormat("{name}\n", between=">>>", after_text=">>>", bare=True),
    "gigachat-3": ToolFormat("<|message_sep|>\n\nfunction call<|role_sep|>\n", envelope=_NAMED),
    "gigachat-3.1": ToolFormat("<|function_call|>", envelope=_NAMED),
    "hunyuan-3": replace(
        _glm("\n", ":opensource"),
        head="<tool_call:opensource>{name}<tool_sep:opensource>\n",
        begin="<tool_calls:opensource>\n",
        end="\n</tool_calls:opensource>",
    ),
    "lfm2": _python("<|tool_call_start|>", "<|tool_call_end|>"),
    "minicpm-5": ToolFormat(
        '<function name="{name}">',
        notation=Notation('<param name="{key}">', "</param>", close="</function>", guard=("<![CDATA[", "]]>")),
    ),
    "seed": ToolFormat(
        "<seed:tool_call>\n<function={name}>\n",
        "\n</seed:tool_call>",
        Notation("<parameter={key}>", "</parameter>\n", close="</function>"),
    ),
    "solar": ToolFormat(
        "<|tool_call:begin|>{id}<|tool_call:name|>{name}<|tool_call:args|>",
        "<|tool_call:end|>",
        begin="<|tool_calls|>",
        between="",
    ),
}
