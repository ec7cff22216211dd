"""What every family of tests/recipes must do, with transformers and peft as the oracles.

Each is also run on several ranks by test_layouts.py, cut into shards by test_plan.py, and sent through the Triton
kernels by test_fake_card.py and ops/triton/test_models.py.
"""

import pytest

from launcher import Engine
from tests import tiny
from tests.adapting import expected_training, with_lora
from tests.launcher.engine.stand_in import DraftsAll
from tests.recipes import RECIPES
from tests.zoo import EXACT, EXACT_TOLERANCE, FLOAT_KERNELS, NEW_TOKENS, PROMPT, TEXT

SAMPLED = ("gpt-oss", "qwen35moe")  # a window and recurrent state. The others' further tests run with `-m slow`
each_family = pytest.mark.parametrize(
    "family", [pytest.param(name, marks=() if name in SAMPLED else pytest.mark.slow) for name in RECIPES]
)

COMMON = {"threads": 1, "sampling": {"max_tokens": NEW_TOKENS, "ignore_eos": True}}
ROWS = [{"prompt_ids": ids} for ids in (TEXT[40:], PROMPT, TEXT[:2])]


def assert_agrees(specimen, caplog, **settings):
    with Engine(specimen.path, **COMMON, **settings) as engine:
        [scored] = engine.score({"prompt_ids": TEXT})
        assert scored["logprobs"] == pytest.approx(specimen.logprobs, abs=EXACT_TOLERANCE)
        assert engine.generate(ROWS)[1]["token_ids"] == specimen.greedy
        assert engine.report()["fallbacks"] == [] and "cannot be recorded" not in caplog.text


@pytest.mark.parametrize("family", RECIPES)
def test_the_cpu_kernels_in_chunks(zoo, family, caplog):
    assert_agrees(zoo.get(family), caplog, **FLOAT_KERNELS, engine={"max_batch_tokens": 7})


@each_family
def test_plain_torch(zoo, family, caplog):
    assert_agrees(zoo.get(family), caplog, **EXACT)


@each_family
def test_offloaded(zoo, family, caplog):
    assert_agrees(zoo.get(family), caplog, **FLOAT_KERNELS, memory={"weights": "200KiB"})


@each_family
def test_drafts_eviction_and_the_prefix_cache_change_no_token(zoo, family, monkeypatch):
    """On a quantized file. The rows repeat themselves, so that there are drafts, and outgrow the cache together."""
    monkeypatch.setattr("launcher.engine.loop.DraftPolicy", DraftsAll)
    path, rows = zoo.get(family, "Q4_0").path, [{"prompt_ids": TEXT[:20] * 2 + TEXT[n : n + 3]} for n in range(4)]
    crowded = {"draft": "ngram", "context": 128, "cache_tokens": 160}
    with (
        Engine(path, engine={"prefix_cache": False}, **COMMON) as plain,
        Engine(path, engine=crowded, **COMMON) as ours,
    ):
        for _ in range(2):
            expected, made = (each.generate(rows, max_tokens=24) for each in (plain, ours))
            assert [row["token_ids"] for row in made] == [row["token_ids"] for row in expected]
            rows = [{"prompt_ids": row["prompt_ids"] + row["token_ids"] + TEXT[:5]} for row in made]
        assert ours.report()["prefill_tokens"] < plain.report()["prefill_tokens"]


@each_family
def test_verify_passes(ggufrun, zoo, family):
    done = ggufrun("task=verify", f"model={zoo.get(family, 'Q4_0').path}", "threads=1")
    assert done.status == 0, done.out + done.err


@each_family
def test_an_adapter_runs_and_trains_as_in_peft(zoo, tmp_path, family):
    if not (modules := RECIPES[family].adapted):
        pytest.skip("peft cannot be the oracle")
    model = with_lora(tiny.build(family, tmp_path / "source"), tmp_path / "lora", modules=modules)
    expected_training(model, zoo.get(family).path, tmp_path / "lora", 3).run(tmp_path / "out", **FLOAT_KERNELS)
