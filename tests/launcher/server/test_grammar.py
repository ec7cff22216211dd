import json

import pytest
from gguf import TokenType

from launcher.engine.grammar import Grammars
from launcher.server.grammar import calling, grammar
from launcher.server.requests import Chat
from launcher.text.answer import Thinking
from launcher.text.tools import DEEPSEEK_V3, DEEPSEEK_V3_1, HERMES, LLAMA
from tests.launcher.text.vocabularies import EOS, byte_level

MARKERS = ["</think>", "<tool_call>", "<|python_tag|>", "<｜tool▁calls▁begin｜>", "<｜tool▁sep｜>"]
TOKENIZER = byte_level(dict.fromkeys(MARKERS, TokenType.CONTROL))
SCHEMA = {
    "type": "object",
    "properties": {"a": {"$ref": "#/$defs/a"}},
    "required": ["a"],
    "$defs": {"a": {"type": "integer"}},
}
TOOLS = [
    {"type": "function", "function": {"name": "f", "parameters": SCHEMA, "strict": True}},
    {"type": "function", "function": {"name": "ff"}},
]
AS_JSON = {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}
GOOD, BAD = '{"a": 1}', '{"a": "1"}'


@pytest.fixture(autouse=True)
def no_trial(monkeypatch):
    """These grammars are harmless, and a process for each would take most of the time."""
    monkeypatch.setattr("launcher.engine.grammar._try_out", lambda source: None)


def judge(thinking, format=None, **fields):
    request = Chat.parse(json.dumps({"messages": [{"role": "user", "content": ""}], **fields}).encode())
    compiled = Grammars(TOKENIZER, TOKENIZER.vocab_size).lark(grammar(request, thinking, calling(request, format)))

    def allows(text):
        place, tokens = compiled.copy(), TOKENIZER.encode(text)
        return not any(map(place.advance, tokens)) and (place.is_over or place.allowed_start([EOS]) == [EOS])

    return allows


def test_a_schema_holds_after_the_reasoning():
    texts = [GOOD, f"<think>\n{BAD}</think>\n\n{GOOD}", f"hm</think>{GOOD}", f"<think></think>{BAD}", "<think>hm"]
    for thinking, allowed in [(Thinking.NO, [0]), (Thinking.MAY, [0, 1]), (Thinking.BEGUN, [1, 2])]:
        allows = judge(thinking, response_format=AS_JSON)
        assert [n for n, text in enumerate(texts) if allows(text)] == allowed


@pytest.mark.parametrize("format", [HERMES, LLAMA, DEEPSEEK_V3, DEEPSEEK_V3_1], ids=["qwen", "llama", "r1", "v3.1"])
@pytest.mark.parametrize(
    ("thinking", "first"),
    [(Thinking.NO, ""), (Thinking.MAY, ""), (Thinking.MAY, "<think>a</think>\n\n"), (Thinking.BEGUN, "a</think>")],
)
def test_tool_choice(format, thinking, first):
    good, other, marked = format.write("f", GOOD), format.write("ff", "{}"), format.marker * format.bare
    texts = {
        "call": marked + good,
        "bare": good,
        "other": other,
        "two": good.removesuffix(format.end) + (format.between or "") + other.removeprefix(format.begin),
        "text": "Hello <t",
        "both": f"Hello {marked}{good}",
        "json": GOOD,
        "wrong": format.write("f", BAD),
        "wrong after text": f"Hello {marked}{format.write('f', BAD)}",
        "unknown": format.write("g", "{}"),
    }

    def allowed(**fields):
        allows = judge(thinking, format, tools=TOOLS, **fields)
        return {name for name, text in texts.items() if allows(first + text)}

    if format.bare:
        one, two, free, as_json = {"bare"}, set(), {"call", "text", "both"}, {"call", "json"}
    else:
        one, two, free = {"bare", "call"}, {"two"}, {"text", "both", "json"}
        as_json = {"bare", "call", "other", "two", "json"}
    assert allowed(tool_choice={"type": "function", "function": {"name": "f"}}) == one
    assert allowed(tool_choice="required") == one | two | {"other"}
    assert allowed() == one | two | free | {"other"}
    assert allowed(parallel_tool_calls=False) == one | free | {"other"}
    assert allowed(response_format=AS_JSON) == as_json
