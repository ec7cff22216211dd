import json
import math
import os
import select
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import transformers

from launcher.engine.runtime import Runtime
from tests.running import write_rows
from tests.zoo import EXACT_TOLERANCE, NEW_TOKENS, PROMPT, TEXT

EXACT = ["kernels=reference", "dtype=float32"]


@pytest.fixture
def llama(ggufrun, zoo):
    return lambda *arguments: ggufrun(f"model={zoo.get('llama').path}", "threads=1", *arguments)


@pytest.fixture
def tokenizer(zoo):
    zoo.get("llama")
    return transformers.AutoTokenizer.from_pretrained(zoo.folder / "llama")


@pytest.mark.parametrize(
    "text",
    [
        *["Hello, world", "it's", 'say "hi"', "a=b=c", "[1, 2]", "{a: b}", "(x)", "${HOME}", "${oc.env:HOME}", "${"],
        *[
            "007",
            "1.10",
            "1_000",
            "1e3",
            "null",
            "true",
            "???",
            "",
            " spaced ",
            "two\nlines\r\n",
            "今天天气很好，对吗？",
        ],
        *["back\\", "\\${x}", "\\\\${x}", "\\'", "'quoted'", "~", "-x", "--help", "range(1,3)", "#!@%*", "\t"],
    ],
)
@pytest.mark.sweep
def test_a_prompt_arrives_as_typed(llama, tokenizer, text):
    [row] = llama("task=tokenize", "chat_template=false", f"prompt={text}").rows
    assert tokenizer.decode(row["prompt_ids"]) == text


def test_a_prompt_goes_through_the_chat_template(llama, tokenizer):
    [row] = llama("task=tokenize", "prompt=Hello").rows
    assert tokenizer.decode(row["prompt_ids"]) == "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"


def test_the_streamed_text_is_that_of_the_row(llama, tokenizer):
    arguments = ["prompt=Hello", "sampling.max_tokens=30", "sampling.temperature=1", "sampling.seed=3"]
    streamed = llama(*arguments)
    assert llama(*arguments, "output=out.jsonl").out == ""
    row = json.loads(Path("out.jsonl").read_text())
    assert (streamed.status, streamed.out, streamed.err) == (0, row["text"] + "\n", "")
    assert row["text"] == tokenizer.decode(row["token_ids"], skip_special_tokens=True)


def test_rows_come_in_order_with_their_fields(llama, zoo, tmp_path):
    rows = [{"id": "a", "prompt_ids": PROMPT}, {"prompt": "Hello"}, {"messages": [{"role": "user", "content": "Hi"}]}]
    source = write_rows(tmp_path / "in.jsonl", rows)
    done = llama(f"input={source}", f"sampling.max_tokens={NEW_TOKENS}", "sampling.ignore_eos=true", *EXACT)
    assert [row["id"] for row in done.rows] == ["a", 1, 2]
    assert list(done.rows[0]) == ["id", "prompt_ids", "token_ids", "text", "logprobs", "finish_reason"]
    assert (done.rows[0]["token_ids"], done.rows[0]["finish_reason"]) == (zoo.get("llama").greedy, "length")


def test_score_and_its_report(llama, zoo, tmp_path):
    source, specimen = write_rows(tmp_path / "in.jsonl", [{"prompt_ids": TEXT}, {"prompt_ids": [5]}]), zoo.get("llama")
    long, single = llama("task=score", f"input={source}", "report=report.json", *EXACT).rows
    assert long["logprobs"] == pytest.approx(specimen.logprobs, abs=EXACT_TOLERANCE)
    assert long["perplexity"] == pytest.approx(math.exp(-sum(specimen.logprobs) / 89), rel=1e-4)
    assert (single["logprobs"], single["perplexity"]) == ([], None)

    report = json.loads(Path("report.json").read_text())
    assert (report["prefill_tokens"], report["decode_tokens"], report["fallbacks"]) == (89, 0, [])
    assert report["load_s"] > 0 and report["prefill_s"] >= report["ranks"][0]["compute_s"] > 0
    assert report["ranks"][0]["layers"] == [0, 1, 2]
    assert report["ranks"][0]["kv_bytes_per_token"] == 3 * 2 * 2 * 32 * 4


def test_a_bad_row_does_not_stop_the_others(llama):
    bad = {
        '{"prompt_ids": [307]}': "token id 307 is out of range",
        '{"prompt_ids": [-1]}': "token id -1 is out of range",
        '{"prompt_ids": [1.5]}': "prompt_ids.0 is not valid",
        json.dumps({"prompt_ids": [5] * 64}): "64 tokens, too many for the context of 64",
        '{"prompt": ""}': "empty",
        '{"prompt": 7}': "prompt is not valid",
        '{"prompt": "a", "prompt_ids": [1]}': "exactly one of",
        '{"text": "a"}': "exactly one of",
        '{"messages": [{"content": "a"}]}': "messages.0.role",
        '["a"]': "must be an object",
        '{"prompt": "a"': "Line 12 of in.jsonl is not JSON",
        '{"prompt": "\\ud800"}': "not JSON",
        '{"id": 1e999, "prompt": "a"}': "cannot be written as JSON",
        '{"messages": [{"role": "user", "text": "a"}]}': "no content",
        "[" * 100_000: "recursion limit",
    }
    Path("in.jsonl").write_text("\n".join(['{"prompt": "a"}', *bad, '{"prompt": "a"}']))
    done = llama("input=in.jsonl", "sampling.max_tokens=3", "engine.context=64")
    first, *failed, last = done.rows
    assert done.status == 1 and "Traceback" not in done.err
    assert len(first["token_ids"]) == 3 and first["token_ids"] == last["token_ids"]
    for row, cause in zip(failed, bad.values(), strict=True):
        assert cause in row["error"]


def test_a_file_as_windows_saves_it(llama):
    Path("clean.jsonl").write_text('{"prompt": "é\u2028"}\n{"prompt": "b"}\n')
    Path("saved.jsonl").write_bytes('\ufeff{"prompt": "é\u2028"}\r\n\r\n  \r\n{"prompt": "b", "id": null}'.encode())
    clean = llama("task=tokenize", "input=clean.jsonl")
    assert len(clean.rows) == 2 and llama("task=tokenize", "input=saved.jsonl") == clean
    Path("wide.jsonl").write_text('{"prompt": "a"}', encoding="utf-16")
    llama("task=tokenize", "input=wide.jsonl").assert_refused("wide.jsonl", "UTF-8")


@pytest.mark.parametrize("key", ["output", "report"])
def test_an_existing_file_is_kept_unless_told_otherwise(llama, key):
    (path := Path("it's [1], ${x}.json")).write_text("precious")
    llama("task=score", "prompt=a", f"{key}={path}").assert_refused(path, "overwrite=true")
    assert path.read_text() == "precious"
    assert llama("task=score", "prompt=a", f"{key}={path}", "overwrite=true").status == 0
    assert json.loads(path.read_text())


@pytest.mark.parametrize("given", ["prompt=a", "input=in.jsonl"])
def test_an_output_that_appears_while_the_model_loads_is_kept(llama, monkeypatch, given):
    write_rows(Path("in.jsonl"), [{"prompt": "a"}])
    monkeypatch.setattr("launcher.runs.running.Runtime", lambda c: Path("out").write_text("new") and Runtime(c))
    llama("task=score", given, "output=out").assert_refused("output=out", "Name another file")
    assert Path("out").read_text() == "new"


def test_an_output_that_appears_during_a_conversion_is_kept(ggufrun, zoo, monkeypatch):
    zoo.get("llama")
    monkeypatch.setattr("models.convert.writer._append_data", lambda *_: Path("out").write_text("new"))
    ggufrun("task=convert", f"model={zoo.folder / 'llama'}", "output=out").assert_refused("already exists")
    assert [path.read_text() for path in Path().iterdir()] == ["new"]


def test_a_pipe_gets_each_answer_before_it_sends_the_next_row(llama):
    def converse():
        with Path("out").open() as answers, Path("in").open("w") as questions:
            for id in "ab":
                print(json.dumps({"id": id, "prompt": "Hello"}), file=questions, flush=True)
                assert select.select([answers], [], [], 120)[0] and json.loads(answers.readline())["id"] == id

    os.mkfifo("in")
    os.mkfifo("out")
    with ThreadPoolExecutor() as pool:
        partner = pool.submit(converse)
        assert llama("input=in", "output=out", "sampling.max_tokens=2").status == 0
    partner.result()


def test_a_fault_in_the_model_is_told_once_and_not_for_each_row(llama):
    write_rows(Path("in.jsonl"), [{"messages": [{"role": "user", "content": "a"}]}] * 3)
    llama("input=in.jsonl", "metadata.tokenizer.chat_template={% for %}").assert_refused("not valid Jinja")


def test_what_may_be_a_slip_gets_a_warning(llama):
    write_rows(Path("in.jsonl"), [{"messages": [{"role": "USER", "content": "a"}], "max_token": 3}] * 2)
    done = llama("input=in.jsonl", "sampling.stop=[/INST]", "sampling.max_tokens=1")
    assert done.status == 0 and len(done.err.splitlines()) == 3
    assert all(word in done.err for word in ("'USER'", "'max_token'", '["[/INST]"]'))
    assert r'["\n"]' in llama("prompt=a", r"sampling.stop=\n", "sampling.max_tokens=1").err


def test_a_json_list_is_read_as_rows(llama):
    Path("in.json").write_text(json.dumps([{"prompt": "a"}, {"prompt": "b"}], indent=2))
    assert [row["id"] for row in llama("task=tokenize", "input=in.json").rows] == [0, 1]


def test_a_report_replaces_an_earlier_report(llama):
    assert [llama("task=score", "prompt=a", "report=r.json").status for _ in range(2)] == [0, 0]


def test_the_input_is_never_the_output(llama):
    content = write_rows(Path("rows.jsonl"), [{"prompt": "a"}]).read_text()
    llama("input=rows.jsonl", "output=./rows.jsonl", "overwrite=true").assert_refused("same file")
    assert Path("rows.jsonl").read_text() == content


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["mapping.pp_sise=2"], ["mapping.pp_sise", "Did you mean mapping.pp_size"]),
        (["+mapping.pp_sise=2"], ["mapping.pp_sise"]),
        (["temperature=1"], ["Did you mean sampling.temperature"]),
        (["sampeling.top_k=1"], ["sampeling"]),
        (["task=generat"], ["task=generat", "generate, score"]),
        (["engine.cache_type=fp8"], ["Use auto or int8."]),
        ([f"lora={'x' * 300}"], ["does not exist"]),
        (["threads=two"], ["threads", "two"]),
        (["sampling.top_p=1.5"], ["sampling.top_p"]),
        (["sampling.temperature=nan"], ["sampling.temperature"]),
        (["sampling.temperature=0,1"], ["--multirun"]),
        (["engine.max_batch_tokens=0"], ["engine.max_batch_tokens"]),
        (["mapping.tp_size=0"], ["mapping.tp_size"]),
        (["mapping.tp_size=1000000000"], ["mapping"]),
        (["mapping=null"], ["cannot be null"]),
        (["model=~no-such-user/m.gguf"], ["~no-such-user"]),
        ([f"output={'x' * 300}"], ["too long"]),
        (["engine.cache_tokens=16", "prompt=1234567890"], ["raise engine.cache_tokens"]),
        (["metadata.general.alignment=64"], ["no effect"]),
        (["task=tokenize", "sampling.max_tokens=1024", "metadata.bogus=1"], ["metadata.bogus"]),
        (["mapping=pp9"], ["mapping/pp9", "pp2"]),
        (["there"], ["'there'", "quotes"]),
        (["--model", "m.gguf"], ["--model", "key=value"]),
        (["-ngl", "99"], ["no flag -ngl", "docs/flags.md"]),
        (["-c", "4096"], ["-c 4096", "docs/flags.md"]),
        (["model=absent.gguf"], ["absent.gguf"]),
        (["model=https://example.org/org/repo"], ["https://example.org/org/repo", "hf:org/repo"]),
        (["input=rows.jsonl"], ["either prompt"]),
        (["output=no/folder.jsonl"], ["no/folder.jsonl"]),
        (["output=/dev/full"], ["/dev/full", "No space"]),
        (["engine.context=8"], ["too many for the context of 8"]),
        (["engine.context=100", "engine.cache_tokens=64"], ["engine.cache_tokens"]),
        (["engine.cache_tokens=10000000000000"], ["engine.cache_tokens"]),
        (["metadata.llama.rope.freq_bass=5.0"], ["metadata.llama.rope.freq_bass"]),
        (["metadata.llama.rope.freq_base=high"], ["metadata.llama.rope.freq_base"]),
        (["metadata=deepseek_v3_routing"], ["no effect"]),
        (["--config-name", "absent"], ["absent"]),
        (["--config-dir", "absent"], ["absent"]),
    ],
    ids=str,
)
@pytest.mark.sweep
def test_a_mistake_gives_one_message(llama, arguments, words):
    llama("prompt=Hello", "sampling.max_tokens=1", *arguments).assert_refused(*words)


@pytest.mark.parametrize(
    ("typed", "stops"),
    [("END, now", ["END, now"]), ("[a,007]", ["a", "007"]), ('["\\n", "${x}"]', ["\n", "${x}"]), ("]", ["]"])],
)
def test_stop_texts(ggufrun, monkeypatch, typed, stops):
    configs = []
    monkeypatch.setattr("launcher.cli._run_task", lambda config: configs.append(config) or 0)
    ggufrun(f"sampling.stop={typed}")
    assert configs[0].sampling.stop == stops


def test_help_and_cfg(ggufrun):
    assert "mapping.pp_size" in ggufrun("--help").out
    assert ggufrun("--version").out.startswith("ggufrun ")
    shown = ggufrun("mapping=pp2_tp2", "--cfg", "job", "prompt=a, b")
    assert shown.status == 0 and "tp_size: 2" in shown.out and "prompt: a, b" in shown.out
    assert not list(Path().iterdir())


def test_a_config_of_ones_own(llama):
    Path("conf").mkdir()
    Path("conf/own.yaml").write_text("defaults: [config, _self_]\ntask: tokenize\nchat_template: false\nprompt: Hello")
    assert len(llama("--config-dir", "conf", "--config-name", "own").rows[0]["prompt_ids"]) == 1
    Path("conf/broken.yaml").write_text("task: [")
    llama("--config-dir", "conf", "--config-name", "broken").assert_refused("broken.yaml")


def test_multirun_gives_each_job_its_file(llama):
    done = llama("--multirun", "prompt=a, ${b}", "sampling.max_tokens=2,3", "output=${sampling.max_tokens}.jsonl")
    assert done.status == 0, done
    assert [len(json.loads(Path(f"{n}.jsonl").read_text())["token_ids"]) for n in (2, 3)] == [2, 3]


def test_bench_gives_rates_and_their_share_of_the_ceilings(llama):
    done = llama("task=bench", "engine.context=64", "report=r.json")
    device, prefill, decode, batch = done.out.splitlines()
    assert "GB/s" in device and "of the float32 matmul rate" in prefill and "of the memory bandwidth" in decode
    assert all(float(line[24:34]) > 0 for line in (prefill, decode, batch))
    assert json.loads(Path("r.json").read_text())["decode_tokens"] == 16 + 62 + 16 * 62


def test_convert_then_run(ggufrun, zoo):
    specimen = zoo.get("qwen2")
    arguments = ["task=convert", f"model={zoo.folder / 'qwen2'}", "output=m.gguf", "convert.type=F16"]
    assert ggufrun(*arguments).status == 0
    ggufrun(*arguments).assert_refused("m.gguf", "already exists")
    write_rows(Path("in.jsonl"), [{"prompt_ids": TEXT}])
    [row] = ggufrun("task=score", "model=m.gguf", "input=in.jsonl", "threads=1", *EXACT).rows
    assert row["logprobs"] == pytest.approx(specimen.logprobs, abs=0.02)
