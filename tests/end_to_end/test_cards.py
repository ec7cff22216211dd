"""Whole models on real cards: Triton kernels, CUDA graphs and NCCL."""

import statistics

import numpy as np
import pytest

from launcher import Engine
from tests.zoo import EXACT_TOLERANCE, NEW_TOKENS, PROMPT, TEXT

# Three sequences, so that the batch is padded to a graph of four.
ROWS = [{"prompt_ids": ids} for ids in (PROMPT, TEXT[30:], TEXT[:2])]
SETTINGS = {"device": "cuda", "engine": {"max_seqs": 4}, "sampling": {"max_tokens": NEW_TOKENS, "ignore_eos": True}}


def on(pp_size, tp_size):
    return pytest.param({"pp_size": pp_size, "tp_size": tp_size}, marks=pytest.mark.gpu(cards=pp_size * tp_size))


@pytest.mark.parametrize("mapping", [on(1, 1), on(2, 1), on(1, 2), on(2, 2)], ids=str)
@pytest.mark.parametrize(
    ("family", "kernels"), [("qwen2", "triton"), ("deepseek-v3", "triton"), ("llama", "reference")]
)
def test_float32_gives_the_answers_of_the_dequantized_weights(zoo, family, kernels, mapping):
    specimen = zoo.dequantized(family, "Q4_0")
    with Engine(specimen.path, kernels=kernels, dtype="float32", mapping=mapping, **SETTINGS) as engine:
        [scored] = engine.score({"prompt_ids": TEXT})
        assert scored["logprobs"] == pytest.approx(specimen.logprobs, abs=EXACT_TOLERANCE)
        assert engine.generate(ROWS)[0]["token_ids"] == specimen.greedy


@pytest.mark.gpu
def test_the_defaults_fall_back_on_nothing_and_draw_as_a_cpu_does(zoo):
    specimen, drawing = zoo.dequantized("qwen2", "Q4_0"), {"temperature": 1, "top_p": 0.9, "seed": 0, "max_tokens": 1}
    with Engine(specimen.path, **SETTINGS) as card, Engine(specimen.path, device="cpu", kernels="reference") as cpu:
        errors = np.abs(np.subtract(card.score({"prompt_ids": TEXT})[0]["logprobs"], specimen.logprobs))
        assert statistics.median(errors) < 0.0216  # llama.cpp's on this file, with 8-bit activations
        ours, expected = (engine.generate(ROWS * 10, **drawing) for engine in (card, cpu))
        assert sum(a["token_ids"] == b["token_ids"] for a, b in zip(ours, expected, strict=True)) >= 27  # but near ties
        assert card.report()["fallbacks"] == []


@pytest.mark.parametrize("mapping", [on(1, 1), on(1, 2)], ids=str)
@pytest.mark.parametrize("placement", [None, "experts_on_host", "stream_everything"])
def test_offloading_changes_no_answer(zoo, placement, mapping):
    specimen = zoo.get("deepseek-v3")
    offload = {"placement": placement, "memory": {"weights": "400KiB"}, "mapping": mapping}
    with Engine(specimen.path, kernels="triton", dtype="float32", **offload, **SETTINGS) as engine:
        [scored] = engine.score({"prompt_ids": TEXT})
        assert scored["logprobs"] == pytest.approx(specimen.logprobs, abs=EXACT_TOLERANCE)
        assert engine.generate(ROWS)[0]["token_ids"] == specimen.greedy
        assert engine.report()["ranks"][0]["streamed_bytes"] > 0
