"""Rows, the Python API, training and the server make the same prompt of a conversation, and lose none of it."""

import json
from pathlib import Path

import openai
import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from launcher import Engine
from launcher.batch.prompts import tokenized
from launcher.batch.row_parser import RowParser
from launcher.training.examples import Encoder
from tests.launcher.text.vocabularies import BOS, byte_level
from tests.running import write_rows
from tests.serving import in_process

USER = {"role": "user", "content": "Tide?"}
TURN = "[{{ m.role }}]{{ m.content }}"
CALLS = "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}{% endfor %}"


def template(condition="m.role in ['system', 'user', 'assistant', 'tool']", turn=TURN):
    return (
        f"{{% for m in messages %}}{{% if {condition} %}}{turn}{{% endif %}}{{% endfor %}}"
        "{% if add_generation_prompt %}[assistant]{% endif %}"
    )


def said(role, content="Metres.", **fields):
    return {"role": role, "content": content, **fields}


def calling(content=None, arguments='{"port": "Brest"}'):
    return said("assistant", content, tool_calls=[{"function": {"name": "tide", "arguments": arguments}}])


def written(source, *conversations):
    """Each row's prompt as text, or its error."""
    tokenizer = byte_level(template=source)
    prompts = RowParser().prompts(enumerate({"messages": messages} for messages in conversations))
    rows = tokenized(prompts, tokenizer, 999)
    return [row.error or tokenizer.decode(row.prompt_ids) for row in rows]


def test_every_way_in_gives_one_prompt(zoo, tmp_path, ggufrun):
    path, source = zoo.get("llama").path, template(turn=TURN + CALLS)
    Path("own.jinja").write_text(source)
    parts = [{"type": "text", "text": "Add 12"}, {"type": "text", "text": "34"}]
    messages = [said("developer"), said("User", parts, name=None), calling(), said("tool", "4 m")]
    plain = [said("system"), said("user", "Add 12\n34"), calling("", {"port": "Brest"}), said("tool", "4 m")]
    [text], _ = render_jinja_template([plain], chat_template=source, add_generation_prompt=True)

    with Engine(path, chat_template=tmp_path / "own.jinja", threads=1) as engine:
        expected, through_api = (
            row["prompt_ids"] for row in engine.tokenize([{"prompt": text}, {"messages": messages}])
        )
        [[example]] = Encoder(engine._runtime(), 512).encode([{"messages": [*messages, said("assistant")]}])
    with in_process(path, chat_template="own.jinja") as server:
        through_server = server.post("/tokenize", messages=messages)["tokens"]
        with pytest.raises(openai.BadRequestError, match="Only text parts"):
            server.post("/tokenize", messages=[said("user", [{"type": "image_url", "text": "a cat"}])])
    write_rows(Path("in.jsonl"), [{"messages": messages}])
    [row] = ggufrun("task=tokenize", f"model={path}", "input=in.jsonl", "chat_template=own.jinja").rows
    assert through_api == through_server == row["prompt_ids"] == example.tokens[: len(expected)] == expected


@pytest.mark.parametrize(
    ("source", "messages", "expected"),
    [
        (template("true") + "{# m.role == 'developer' #}", [said("developer"), USER], "[developer]Metres.[user]Tide?"),
        (template() + "{# for the developer #}", [said("developer"), USER], "[system]Metres.[user]Tide?"),
        (template("m.role == 'user'"), [said("developer"), USER], "[user]Metres.\n\nTide?"),
        (
            template("loop.first or m.role != 'system'"),
            [said("system", "A"), said("system", "A"), USER],
            "[system]A[user]A\n\nTide?",
        ),
        (template("true"), [said("critic"), USER], "[critic]Metres.[user]Tide?"),
        (template(turn="{{ m.content | trim | upper | tojson }}"), [said("user", ' "é" ')], r'"\"É\""'),
    ],
)
def test_a_message_reaches_the_prompt(source, messages, expected):
    assert written(source, messages) == [f"{expected}[assistant]"]


@pytest.mark.parametrize(
    ("source", "messages", "cause"),
    [
        (template(), [said("critic", "user"), USER], "leaves out the 'critic' message"),
        (template("m.role == 'user'"), [USER, said("tool", "Tide?")], "leaves out the 'tool' message"),
        (template("m.role == 'user'"), [USER, said("system")], "leaves out the 'system' message"),
        (template(turn="{% for part in m.content %}{{ part.text }}{% endfor %}"), [USER], "leaves out the 'user'"),
        (template(), [USER, calling()], "cannot show tool calls"),
        (template(), [said("user", [{"type": "image", "text": "a cat"}])], "this is 'image'"),
        (template(), [said("user", None)], "no content"),
        (template(), [USER, {"role": "assistant", "value": "Low"}], "no content"),
    ],
)
def test_a_message_that_would_be_lost_fails_its_row(source, messages, cause):
    [error] = written(source, messages)
    assert cause in error


def test_each_lesser_part_that_is_left_out_is_named_once(caplog):
    source = template(turn="{{ m.content if not m.tool_calls }}{{ m.mood }}" + CALLS)
    messages = [
        USER | {"name": "Ann", "images": ["a.png"], "mood": "calm"},
        calling("Wait.") | {"reasoning_content": "Hm"},
    ]
    written(source, messages, messages)
    for word in ("'name'", "'images'", "'reasoning_content'", "text beside a tool call"):
        assert caplog.text.count(word) == 1
    assert "mood" not in caplog.text


def test_calls_reach_a_template_that_writes_arguments_as_tags():
    tags = "{% for k, v in c.function.arguments | items %}<{{ k }}>{{ v }}{% endfor %}"
    tags = "{% for c in m.tool_calls %}" + tags + "{% endfor %}"
    flat = said("assistant", None, tool_calls=[{"name": "tide", "arguments": {"port": "Brest"}}])
    assert written(template(turn=tags), [calling()], [flat]) == ["<port>Brest[assistant]"] * 2


def test_chatml_stands_in_with_one_warning(caplog):
    written(template(), [USER])
    assert not caplog.text
    written(None, [USER], [USER])
    assert caplog.text.count("no chat template") == 1 and "chat_template=" in caplog.text


def test_a_raw_prompt_keeps_a_second_bos_with_a_warning(caplog):
    tokenizer = byte_level(add_bos_token=True)
    assert tokenizer.encode("a<s>") == [BOS, *b"a", BOS] and not caplog.text
    assert tokenizer.encode("<s>a") == [BOS, BOS, *b"a"] and "BOS" in caplog.text


OWN = "{% for m in messages %}\né{{ m.content }}\n{% endfor %}\n"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("t.jinja", OWN),
        ("windows.txt", "\ufeff" + OWN.replace("\n", "\r\n")),
        ("chat_template.json", json.dumps({"chat_template": OWN})),
        ("named.JSON", json.dumps({"chat_template": {"default": OWN}})),
        (
            "tokenizer_config.json",
            json.dumps(
                {
                    "model_max_length": float("inf"),
                    "chat_template": [{"name": "rag", "template": "no"}, {"name": "default", "template": OWN}],
                }
            ),
        ),
    ],
)
def test_a_template_file_takes_the_place_of_the_models(zoo, ggufrun, name, text):
    Path(name).write_bytes(text.encode())
    command = "task=tokenize", f"model={zoo.get('llama').path}"
    expected = ggufrun(*command, "prompt=éHi\n", "chat_template=false").rows
    assert ggufrun(*command, "prompt=Hi", f"chat_template={name}").rows == expected


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("absent.jinja", None, "No such file"),
        ("t.jinja", b"", "holds no"),
        ("t.jinja", b"{{ .Prompt }}", "holds no"),
        ("t.jinja", OWN.encode("utf-16"), "not UTF-8"),
        ("t.jinja", b"{% for m in messages %}", "not valid Jinja"),
        ("t.json", b'{"bos_token": "<s>"}', "holds no"),
        ("t.json", OWN.encode(), "not JSON"),
    ],
)
def test_a_file_that_is_no_template_is_refused(zoo, ggufrun, name, content, cause):
    if content is not None:
        Path(name).write_bytes(content)
    done = ggufrun("task=tokenize", f"model={zoo.get('llama').path}", "prompt=Hi", f"chat_template={name}")
    done.assert_refused(name, cause)


def test_a_stop_string_may_spell_a_control_token(zoo):
    path = zoo.get("llama").path
    with Engine(path, threads=1, sampling={"max_tokens": 4}) as engine:
        [token] = engine.tokenize({"prompt": "<|im_start|>"})[0]["prompt_ids"]
        forced = {"logit_bias": {token: 100}, "stop": ["<|im_start|><|im_start|>"]}
        [row] = engine.generate("Hello", **forced)
        assert (row["token_ids"], row["text"], row["finish_reason"]) == ([token] * 2, "", "stop")
    with in_process(path) as server:
        reply = server.client.chat.completions.create(model="m", messages=[USER], max_tokens=4, logprobs=True, **forced)
    assert (reply.choices[0].finish_reason, reply.usage.completion_tokens) == ("stop", 2)
