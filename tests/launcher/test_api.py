import random
import sys

import numpy as np
import pytest

from launcher import Engine, UserError
from models.ops.cpu.kernels import CpuKernels
from tests.editing import Editable
from tests.zoo import PROMPT


@pytest.fixture
def engine(zoo):
    with Engine(zoo.get("llama", "Q8_0").path, threads=1, sampling={"max_tokens": 24}) as engine:
        yield engine


@pytest.mark.parametrize("family", ["qwen2", "qwen2moe"])
def test_32_requests_in_a_cache_sized_for_4_give_the_tokens_of_their_solo_runs(zoo, family):
    path, pick = zoo.get(family, "Q4_0").path, random.Random(0)
    rows = [{"prompt_ids": pick.choices(range(3, 290), k=pick.randint(1, 24))} for _ in range(32)]
    settings = {"threads": 1, "sampling": {"max_tokens": 40, "ignore_eos": True}}
    with Engine(path, **settings) as engine:
        solo = [engine.generate(row)[0]["token_ids"] for row in rows]
    with Engine(path, engine={"context": 64, "cache_tokens": 4 * 64}, **settings) as engine:
        assert [row["token_ids"] for row in engine.generate(rows)] == solo
        assert engine.report()["prefill_tokens"] > 1.5 * sum(len(row["prompt_ids"]) for row in rows)  # recomputed


def test_a_seed_fixes_each_rows_text_whatever_the_batch(zoo, engine):
    def texts(engine, seed):
        return [row["token_ids"] for row in engine.generate(["Hello"] * 3, temperature=1, top_p=0.9, seed=seed)]

    first = texts(engine, 1)
    assert len({tuple(tokens) for tokens in first + texts(engine, 2) + texts(engine, None)}) == 9
    with Engine(zoo.get("llama", "Q8_0").path, threads=1, sampling={"max_tokens": 24}, engine={"max_seqs": 1}) as alone:
        assert texts(alone, 1) == first


def test_a_stop_text_ends_the_generation_and_is_cut(engine):
    [whole] = engine.generate("Hello")
    stop = next(char for char in whole["text"][4:] if char.isascii())
    [cut] = engine.generate("Hello", stop=stop)
    assert (cut["text"], cut["finish_reason"]) == (whole["text"].split(stop)[0], "stop")
    assert "".join(engine.stream("Hello", stop=[stop])) == cut["text"]


def test_an_end_token_ends_the_generation_unless_ignored(zoo):
    specimen = zoo.get("llama")
    with Engine(specimen.path, threads=1, metadata={"tokenizer.ggml.eos_token_id": specimen.greedy[2]}) as engine:
        [ended] = engine.generate({"prompt_ids": PROMPT})
        [ignored] = engine.generate({"prompt_ids": PROMPT}, max_tokens=8, ignore_eos=True)
    assert (ended["token_ids"], ended["finish_reason"]) == (specimen.greedy[:3], "stop")
    assert (ignored["token_ids"], ignored["finish_reason"]) == (specimen.greedy, "length")


def test_generation_ends_at_the_context(zoo):
    with Engine(zoo.get("llama").path, threads=1, engine={"context": 16}) as engine:
        [row] = engine.generate({"prompt_ids": PROMPT}, ignore_eos=True)
    assert (len(row["token_ids"]), row["finish_reason"]) == (3, "length")


def test_calls_may_interleave_with_a_stream(engine):
    stream = engine.stream("Hello")
    start = next(stream)
    [row] = engine.generate("Hello")
    assert start + "".join(stream) == row["text"]
    assert engine.tokenize("Hello") == [{"id": 0, "prompt_ids": row["prompt_ids"]}]


@pytest.mark.parametrize("sampling", [{}, {"temperature": 1.0}, {"temperature": 1.0, "top_p": 0.5, "min_p": 0.1}])
def test_logits_that_are_not_finite_are_an_error_and_never_text(zoo, tmp_path, sampling):
    file = Editable(zoo.get("llama").path)
    file.tensors["token_embd.weight"][7] = np.nan
    with Engine(file.save(tmp_path / "m.gguf"), threads=1) as engine:
        bad, good = engine.generate([{"prompt_ids": [7]}, {"prompt_ids": [8]}], max_tokens=2, seed=0, **sampling)
    assert "not finite" in bad["error"] and "text" not in bad and len(good["token_ids"]) == 2


def test_mistakes_are_user_errors(zoo, engine):
    with pytest.raises(UserError, match=r"Did you mean sampling\.temperature"):
        engine.generate("a", temprature=1)
    with pytest.raises(UserError, match="out of range"):
        list(engine.stream({"prompt_ids": [999]}))
    with pytest.raises(UserError, match=r"mapping\.pp"):
        Engine(zoo.get("llama").path, mapping={"pp": 2})
    engine.close()
    with pytest.raises(UserError, match="closed"):
        engine.score("a")


@pytest.mark.parametrize("family", ["llama", "qwen2moe"])
def test_repacking_changes_no_bit_and_closing_frees_the_copies_at_once(zoo, monkeypatch, family):
    copies, real = [], CpuKernels.repack
    monkeypatch.setattr(CpuKernels, "repack", lambda *arguments: copies.append(real(*arguments)) or copies[-1])

    def run(**settings):
        with Engine(zoo.get(family, "Q4_0").path, threads=1, device="cpu", **settings) as engine:
            rows = engine.generate([{"prompt_ids": [5, 6, 7]}, {"prompt_ids": [8]}], max_tokens=4)
            return rows, any(copy.panels.any() for copy in copies if copy)

    plain, has_copies = run(repack=False)
    assert not has_copies and run() == (plain, True)
    assert sys.platform != "linux" or not any(copy.panels.any() for copy in copies if copy)  # freed pages read as 0
