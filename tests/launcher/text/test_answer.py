import random

import pytest
from gguf import TokenType

from launcher.text.answer import AnswerReader, Thinking
from launcher.text.dialect import Dialect
from launcher.text.tools import DEEPSEEK_V3, DEEPSEEK_V3_1, HERMES, LLAMA
from tests.launcher.text import templates
from tests.launcher.text.vocabularies import END, EXTRA, byte_level

NO, MAY, BEGUN = Thinking
F, G = ("f", '{"a": "é}</tool_call>"}'), ("g", "{}")
HERMES_F = f'<tool_call>\n{{"name": "f", "arguments": {F[1]}}}\n</tool_call>'
V3_F = f"<｜tool▁call▁begin｜>function<｜tool▁sep｜>f\n```json\n{F[1]}\n```<｜tool▁call▁end｜>"
V3_1_F = f"<｜tool▁call▁begin｜>f<｜tool▁sep｜>{F[1]}<｜tool▁call▁end｜>"
LLAMA_F = f'{{"name": "f", "parameters": {F[1]}}}'
BEGIN_CALLS, END_CALLS = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"


@pytest.mark.parametrize(
    ("thinking", "tools", "text", "expected"),
    [
        (NO, None, " <think>a</think> ", ("", " <think>a</think> ", [])),
        (MAY, None, "<think>\na\n\nb\n</think>\n\nc </think>\n", ("a\n\nb", "c </think>\n", [])),
        (MAY, None, " <thin", ("", " <thin", [])),
        (MAY, None, "a<think>b", ("", "a<think>b", [])),
        (BEGUN, None, "a </thi", ("a </thi", "", [])),
        (BEGUN, None, "<think>\na</think>b", ("a", "b", [])),
        (BEGUN, HERMES, f"{HERMES_F}</think>\n\n{HERMES_F}", (HERMES_F, "", [F])),
        (MAY, HERMES, f'So:\n\n{HERMES_F}\n<tool_call>{{"arguments": "{{}}", "name": "g"}}', ("", "So:", [F, G])),
        (NO, HERMES, f"a\n{HERMES_F}\nb", ("", "a\nb", [F])),
        (NO, HERMES, "a <tool_ca", ("", "a <tool_ca", [])),
        (NO, HERMES, HERMES_F[:30], ("", HERMES_F[:30], [])),
        (NO, HERMES, '<tool_call>{"name": "f", "arguments": {"a": NaN}}', None),
        (NO, HERMES, "<tool_call>" + "[" * 2000, None),
        (NO, LLAMA, f"\n{LLAMA_F}", ("", "", [F])),
        (NO, LLAMA, f'<|python_tag|>{LLAMA_F}; {{"type": "function", "name": "g"}}', ("", "", [F, G])),
        (NO, LLAMA, '{"name": "Ada", "parameters": {}}', None),
        (NO, LLAMA, f"Such as {LLAMA_F}", None),
        (BEGUN, DEEPSEEK_V3, f"a\n</think>\n\nb{BEGIN_CALLS}{V3_F}\n{V3_F}{END_CALLS}", ("a", "b", [F, F])),
        (NO, DEEPSEEK_V3_1, f"{BEGIN_CALLS}{V3_1_F}{V3_1_F}{END_CALLS}", ("", "", [F, F])),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_an_answer_has_the_same_parts_however_it_is_cut(thinking, tools, text, expected):
    rng = random.Random(0)
    for cuts in ([], range(len(text)), *(sorted(rng.choices(range(len(text)), k=4)) for _ in range(20))):
        reader = AnswerReader(thinking, tools, ["f", "g"])
        parts = [reader.push(text[start:stop]) for start, stop in zip([0, *cuts], [*cuts, None], strict=True)]
        parts.append(reader.push("", last=True))
        found = "".join(p.reasoning for p in parts), "".join(p.content for p in parts), parts[-1].calls
        assert found == (expected or ("", text, []))


def test_text_is_not_held_back_for_long():
    reader = AnswerReader(BEGUN, HERMES, ["f"])
    assert reader.push("a b </").reasoning == "a b"
    assert reader.push("think>c d <").content == "c d"


@pytest.mark.parametrize(
    ("template", "format", "call"),
    [
        (templates.QWEN, HERMES, HERMES_F),
        (templates.LLAMA, LLAMA, LLAMA_F),
        (templates.R1, DEEPSEEK_V3, V3_F),
        (templates.V3_1, DEEPSEEK_V3_1, V3_1_F),
    ],
    ids=["qwen", "llama", "r1", "v3.1"],
)
def test_tools_and_earlier_calls_reach_the_prompt(template, format, call):
    tokenizer = byte_level({"<｜tool▁sep｜>": TokenType.CONTROL}, template=template)
    dialect, about = Dialect(tokenizer), "Finds <|im_end|> and <｜tool▁sep｜>"
    tools = [{"type": "function", "function": {"name": "f", "description": about}}]
    calls = [{"id": "1", "type": "function", "function": {"name": "f", "arguments": F[1]}}]
    assert dialect.tools == format
    for content in ("", "Let me see."):
        messages = [
            {"role": "developer", "content": "Be brief."},
            {"role": "user", "content": "Go."},
            {"role": "assistant", "content": content, "tool_calls": calls},
            {"role": "tool", "content": "Found.", "tool_call_id": "1"},
        ]
        ids = dialect.prompt(messages, tools, {})
        text = tokenizer.decode(ids)
        assert all(part in text for part in (about, "Be brief.", call, "Found.")) and "developer" not in text
        # DeepSeek's marker is a token in the example and in the call, but not in the description.
        assert (ids.count(EXTRA), ids.count(END)) == (2 * bool(format.begin), 5 * (format == HERMES))


def test_a_second_template_is_used_for_tools_however_little_they_say():
    tokenizer = byte_level(template=templates.HERMES_PLAIN, tool_use=templates.HERMES_TOOLS)
    dialect, tools = Dialect(tokenizer), [{"function": {"name": "g"}}]
    messages = [{"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "g", "arguments": "{}"}}]}]
    assert dialect.tools == HERMES
    shown = [tokenizer.decode(dialect.prompt(messages, some, {})) for some in (tools, [])]
    assert shown == ['g() - <tool_call>{"name": "g", "arguments": {}}</tool_call>', "assistant "]


def test_llama_gets_a_turn_for_each_call():
    tokenizer = byte_level(template=templates.LLAMA)
    calls = [{"function": {"name": "f", "arguments": F[1]}}] * 2
    ids = Dialect(tokenizer).prompt([{"role": "assistant", "content": "", "tool_calls": calls}], [], {})
    assert tokenizer.decode(ids).count(LLAMA_F) == 2


def test_the_prompt_says_whether_reasoning_follows():
    def thinking(template, **options):
        dialect = Dialect(byte_level(template=template))
        return dialect.thinking(dialect.prompt([{"role": "user", "content": "<think>"}], [], options))

    assert [thinking(templates.QWEN), thinking(templates.QWEN, enable_thinking=False)] == [MAY, NO]
    assert thinking(templates.R1) == BEGUN
