"""The loss and the adapter's gradients against transformers with peft, on the dequantized weights."""

import json
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pytest
from safetensors.torch import load_file

from launcher import convert
from tests import tiny
from tests.adapting import answers, as_q4_0, assert_close, logprobs_of, lora_parameters, loss_of, with_lora
from tests.editing import Editable
from tests.end_to_end.train_cases import run_case
from tests.models.test_families import as_old_latent_layout
from tests.ranks import finish, started
from tests.zoo import EXACT, EXACT_TOLERANCE

TOLERANCE = 1e-4
SMALL_PASSES = {"finetune": {"micro_batch_tokens": 20}}
NARROW = {"num_attention_heads": 1, "num_key_value_heads": 1, "moe_intermediate_size": 32, "intermediate_size": 32}
BOTH = ["llama3", "deepseek-v3"]
NO_KV_B = r".*\.(q_._proj|kv_a_proj_with_mqa|o_proj)"


@dataclass
class Expected:
    settings: dict
    rows: list[dict]
    loss: float
    gradients: dict
    logprobs: list[float]

    def run(self, folder, tolerance=TOLERANCE, **settings):
        run_case(self.settings | settings, self.rows, folder)
        self.check(folder, tolerance=tolerance)

    def check(self, folder, context=None, tolerance=TOLERANCE):
        results = json.loads((folder / "results.json").read_text())
        assert results["loss"] == pytest.approx(self.loss, rel=tolerance), context
        assert_close(load_file(folder / "adapter_model.safetensors"), self.gradients, tolerance, context)
        norm = sum(float(gradient.square().sum()) for gradient in self.gradients.values()) ** 0.5
        assert results["squared_norm"] ** 0.5 == pytest.approx(norm, rel=tolerance), context
        if tolerance == TOLERANCE:
            assert results["scored"][-len(self.logprobs) :] == pytest.approx(self.logprobs, abs=EXACT_TOLERANCE), (
                context
            )


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    @cache
    def make(family, quant="Q4_0", rows=5, narrow=False, **lora):
        folder = tmp_path_factory.mktemp(family)
        model = tiny.build(family, folder / "source", **(NARROW if narrow else {}))
        convert(folder / "source", folder / "m.gguf", quant)
        model = with_lora(as_q4_0(model) if quant == "Q4_0" else model, folder / "lora", **lora)
        (loss := loss_of(model, rows := answers(rows))).backward()
        gradients = {name: value.grad for name, value in lora_parameters(model).items()}
        settings = {"model": str(folder / "m.gguf"), "lora": str(folder / "lora")}
        return Expected(settings, rows, loss.item(), gradients, logprobs_of(model, rows[0]).tolist())

    return make


@pytest.mark.parametrize(
    "family",
    ["llama3", "qwen2", "qwen3", "command-r-qk-norm", "mixtral", "qwen2moe", "deepseek-v2-lite", "deepseek-v3"],
)
def test_one_rank(expected, tmp_path, family):
    expected(family).run(tmp_path / "out", **EXACT)


@pytest.mark.parametrize("recompute", [True, False])
def test_the_fast_kernels_on_weights_that_they_do_not_round(expected, tmp_path, recompute):
    """With no adapter on kv_b, latent attention also takes its expanded form."""
    case = expected("deepseek-v3", "F32", modules=NO_KV_B)
    as_old_latent_layout(file := Editable(case.settings["model"]))
    model = {"model": file.save(tmp_path / "old.gguf")} if recompute else {}
    settings = {"kernels": "cpu", "dtype": "float32", "finetune": {"activation_checkpointing": recompute}}
    case.run(tmp_path / "out", **settings, **model)


def test_the_fast_kernels_on_packed_weights(expected, tmp_path):
    """Going forward they round activations to 8 bits, an error of 0.7% in each product."""
    expected("llama3").run(tmp_path / "out", tolerance=0.1, kernels="cpu")


@pytest.mark.parametrize(
    ("ranks", "layouts"),
    [
        (2, {(1, 2, 1): BOTH, (1, 1, 2): BOTH, (2, 1, 1): BOTH}),
        (4, {(1, 2, 2): BOTH, (2, 1, 2): ["qwen2"], (1, 1, 4): ["command-r-qk-norm"]}),
    ],
)
def test_every_layout(expected, tmp_path, ranks, layouts):
    """Four shards share KV heads and are uneven."""
    cases = {}
    for (dp, pp, tp), families in layouts.items():
        for family in families:
            mapping = {"mapping": {"dp_size": dp, "pp_size": pp, "tp_size": tp}}
            cases[f"{family}-{dp}x{pp}x{tp}"] = expected(family), mapping | EXACT | SMALL_PASSES
    if ranks == 2:
        idle = {
            "no heads": (expected("llama3", narrow=True), {"tp_size": 2}),
            "no latent heads": (expected("deepseek-v3", narrow=True), {"tp_size": 2}),
            "no rows": (expected("llama3", rows=1), {"dp_size": 2}),
            "no adapter": (expected("llama3", modules=r".*\.0\.mlp\.up_proj"), {"pp_size": 2}),
        }
        cases |= {name: (case, {"mapping": mapping} | EXACT) for name, (case, mapping) in idle.items()}
    given = [
        {"settings": case.settings | own, "rows": case.rows, "folder": name} for name, (case, own) in cases.items()
    ]
    (tmp_path / "cases.json").write_text(json.dumps(given))
    command = [sys.executable, Path(__file__).with_name("train_cases.py"), "cases.json"]
    with started([command] * ranks, [tmp_path] * ranks) as processes:
        done = finish(processes)
    assert not any(each.status for each in done), done
    for name, (case, _) in cases.items():
        case.check(tmp_path / name, name)
