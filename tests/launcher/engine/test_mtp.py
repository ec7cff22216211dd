"""Drafts from a file's own prediction block."""

import copy
import math
from contextlib import closing
from functools import cache

import pytest
import torch

from launcher.engine.runtime import Runtime
from launcher.settings import Config, Sampling, validate
from models.errors import UserError
from parallel.worker import proposer
from tests.launcher.engine.stand_in import DraftsAll
from tests.predicting import Predicting
from tests.zoo import EXACT_TOLERANCE, FLOAT_KERNELS, TEXT


@pytest.fixture(scope="module")
def predicting(tmp_path_factory):
    return cache(lambda family: Predicting(family, tmp_path_factory.mktemp("mtp"), own_ends=family == "glm4moe"))


@pytest.fixture(autouse=True)
def always_sure(monkeypatch):
    monkeypatch.setattr(proposer, "LEAST_SURE", -math.inf)  # random weights never are


def started(path, memory=None, **limits):
    settings = {"model": str(path), "threads": 1, "engine": limits, "memory": memory or {}, **FLOAT_KERNELS}
    return closing(Runtime(validate(Config, settings)))


def run(runtime, prompts, new, temperature=0.0):
    sampling = Sampling(new, temperature, ignore_eos=True)
    return list(runtime.loop.finish_in_order(runtime.generation(0, ids, sampling, seed=1) for ids in prompts))


def spied_logits(runtime):
    seen = []
    runtime.executor._worker.model.stage.predictor.head.register_forward_hook(lambda *a: seen.append(a[2][0].clone()))
    return seen


@pytest.mark.parametrize(
    "family",
    [
        "qwen35moe",
        "glm4moe",
        "deepseek-v3",
        "deepseek4",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("glm-dsa", "step35")),
    ],
)
def test_the_block_gives_the_logits_of_transformers(predicting, family):
    """After a prompt in chunks, after a prefix from the cache, and after drafts that were rejected."""
    model = predicting(family)
    with started(model.path, draft="mtp", draft_tokens=3, max_batch_tokens=13) as runtime:
        seen = spied_logits(runtime)
        for prompt in (TEXT[:45], TEXT[:32] + TEXT[:3]):
            seen.clear()
            [made] = run(runtime, [prompt], 12)
            expected = [row for new in (1, 2) for row in model.logits(made.tokens[: len(prompt) + new], 3)]
            assert torch.allclose(torch.stack(seen[:6]), torch.stack(expected), atol=EXACT_TOLERANCE)
        assert made.cached_tokens == 32


def test_the_block_goes_on_from_the_last_token_that_was_accepted(predicting):
    model = predicting("qwen35moe")
    with started(model.path, draft="mtp", draft_tokens=3) as runtime:
        seen, gains = spied_logits(runtime), set()
        runtime.loop.add(made := runtime.generation(0, TEXT[:10], Sampling(60, 6.0, ignore_eos=True), 1))
        while (before := len(made.token_ids)) < 40:
            seen.clear()
            runtime.loop.step()
            gains.add(len(made.token_ids) - before)
            assert torch.allclose(seen[0], model.logits(made.tokens, 1)[0], atol=EXACT_TOLERANCE)
        assert gains >= {1, 4} and len(gains) > 2


@pytest.mark.parametrize("family", ["qwen35moe", "deepseek4"])
def test_while_no_drafts_are_wanted_the_block_reads_many_steps_at_once(predicting, family, monkeypatch):
    model, passes = predicting(family), []
    with started(model.path, draft="mtp", draft_tokens=1) as runtime:
        runtime.loop.driver.cores[0].scheduler.looks_ahead = True  # as on a GPU
        runtime.executor._worker.model.stage.predictor.register_forward_hook(lambda *_: passes.append(None))
        seen, sampling = spied_logits(runtime), Sampling(40, ignore_eos=True)
        for made in (sequences := [runtime.generation(0, ids, sampling, 1) for ids in (TEXT[:10], TEXT[3:8])]):
            runtime.loop.add(made)
        with monkeypatch.context() as patch:
            patch.setattr(DraftsAll, "to_guess", lambda *_: 0)
            for _ in range(25):
                runtime.loop.step()
        assert len(passes) <= 4 and not seen
        while not seen:
            runtime.loop.step()
        runtime.loop.settle()
        assert torch.allclose(seen[0], model.logits(sequences[0].tokens, 1)[0], atol=EXACT_TOLERANCE)


@pytest.mark.parametrize("family", ["qwen35moe", "deepseek-v3"])
def test_drafts_change_no_token_with_preemption_and_offload(predicting, family):
    path, prompts = predicting(family).path, [TEXT[: 14 + 3 * n] for n in range(4)]
    crowded = {"cache_tokens": 112, "context": 56, "max_batch_tokens": 24, "draft_tokens": 4}
    with started(path, context=56) as plain, started(path, {"weights": "3MiB"}, draft="mtp", **crowded) as ours:
        expected, made = (run(runtime, prompts, 99, temperature=6.0) for runtime in (plain, ours))
        assert [each.token_ids for each in made] == [each.token_ids for each in expected]
        counts, [figures] = ours.loop.counts(), ours.report()["ranks"]
        assert 10 < counts.accepted < counts.drafted and any(each.was_preempted for each in made)
        assert figures["weight_bytes"] > plain.report()["ranks"][0]["weight_bytes"]
        assert figures["device_weight_bytes"] < figures["weight_bytes"]


def test_the_block_may_lie_in_a_file_beside_the_model(predicting, tmp_path):
    model = predicting("qwen35moe")
    main, block = copy.deepcopy(model.file), copy.deepcopy(model.file)
    main.tensors = {name: data for name, data in main.tensors.items() if not name.startswith("blk.2.")}
    main.keys |= {"qwen35moe.block_count": 2, "qwen35moe.nextn_predict_layers": 0}
    block.tensors = {name: data for name, data in block.tensors.items() if not name.startswith(("blk.0.", "blk.1."))}
    (folder := tmp_path / "models").mkdir()
    with pytest.raises(UserError, match=r"has none.*mtp-\*\.gguf beside it"):
        started(main.save(folder / "m-Q4_0.gguf"), draft="mtp")
    (folder / "mtp-another.gguf").write_text("")
    block.save(folder / "mtp-m-Q8_0.gguf")
    with started(folder / "m-Q4_0.gguf", draft="mtp") as runtime:
        seen, [made] = spied_logits(runtime), run(runtime, [TEXT[:9]], 4)
        assert torch.allclose(seen[0], model.logits(made.tokens[:10], 1)[0], atol=EXACT_TOLERANCE)


def test_deepseek_v4_merges_the_blocks_streams_by_the_weights_in_its_file(predicting, tmp_path):
    model = predicting("deepseek4")
    main = copy.deepcopy(model.file)
    main.tensors = {name: data for name, data in main.tensors.items() if not name.startswith("blk.2.")}
    main.tensors["output_hc_base.weight"] += [3, -3, 3, -3]
    main.keys["deepseek4.block_count"] = 2  # and it still declares the block, as early files do
    model.file.save(tmp_path / "mtp-m.gguf")
    with started(main.save(tmp_path / "m.gguf"), draft="mtp") as runtime:
        seen, [made] = spied_logits(runtime), run(runtime, [TEXT[:9]], 4)
        assert torch.allclose(seen[0], model.logits(made.tokens[:10], 1)[0], atol=EXACT_TOLERANCE)


def test_another_architecture_is_refused(zoo):
    with pytest.raises(UserError, match="mtp does not support qwen2"):
        started(zoo.get("qwen2").path, draft="mtp")
