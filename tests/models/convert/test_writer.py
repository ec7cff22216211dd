"""What a converted file holds. That it computes what transformers does is tested with the engine."""

import json
import math

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as QuantType

from models.convert import tensors as planning
from tests import tiny


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_every_weight_is_written_once(make, family):
    folder = make(family)
    written = [tensor.data.ravel() for name, tensor in folder.tensors().items() if name != "rope_freqs.weight"]
    stored = [tensor.numpy().ravel() for tensor in folder.weights().values()]
    assert np.array_equal(np.sort(np.concatenate(written)), np.sort(np.concatenate(stored)))


@pytest.mark.parametrize("quant", ["f16", "BF16", "q8_0", "Q4_0"])
def test_types(make, quant):
    folder = make("qwen2moe", moe_intermediate_size=48)
    tensors, wanted = folder.tensors(quant), QuantType[quant.upper()]
    source = folder.weights()["model.layers.1.self_attn.v_proj.weight"].numpy()
    assert tensors["blk.1.attn_v.weight"].tensor_type == wanted
    assert tensors["blk.1.attn_v.weight"].data.tobytes() == gguf.quantize(source, wanted).tobytes()
    for name in ("attn_norm.weight", "attn_q.bias", "ffn_gate_inp.weight", "ffn_gate_inp_shexp.weight"):
        assert tensors[f"blk.1.{name}"].tensor_type == QuantType.F32
    assert tensors["blk.1.ffn_down_exps.weight"].tensor_type == (wanted if quant == "BF16" else QuantType.F16)
    assert tensors["output.weight"].tensor_type == (QuantType.Q8_0 if quant == "Q4_0" else wanted)


def test_llama_heads_are_reordered_into_pairs(make):
    folder = make("llama-linear")
    tensors, weights = folder.tensors(), folder.weights()
    order = [head * 32 + half * 16 + index for head in range(2) for index in range(16) for half in range(2)]
    for kind in ("weight", "bias"):
        expected = weights[f"model.layers.2.self_attn.k_proj.{kind}"][order]
        assert np.array_equal(tensors[f"blk.2.attn_k.{kind}"].data, expected)


def test_latent_projection_is_split_by_head(make):
    folder = make("deepseek-v3")
    tensors, heads = folder.tensors(), folder.weights()["model.layers.0.self_attn.kv_b_proj.weight"].view(4, 96, 64)
    assert np.array_equal(tensors["blk.0.attn_k_b.weight"].data, heads[:, :32].mT)
    assert np.array_equal(tensors["blk.0.attn_v_b.weight"].data, heads[:, 32:])


@pytest.mark.parametrize("family", ["mixtral", "deepseek-v3"])
@pytest.mark.parametrize("layout", [{"save_original_format": False}, {"max_shard_size": "200KB"}])
def test_fused_and_sharded_checkpoints_give_the_same_file(make, family, layout):
    folder = make(family)
    expected, names = folder.convert("Q8_0"), folder.weights().keys()
    (folder.path / "model.safetensors").unlink()
    folder.model.save_pretrained(folder.path, **layout)
    assert (folder.path / "model.safetensors.index.json").exists() or folder.weights().keys() != names
    assert folder.convert("Q8_0") == expected


def test_the_size_of_the_pieces_does_not_matter(make, monkeypatch):
    folder = make("qwen3moe")
    expected = folder.convert("Q4_0")
    monkeypatch.setattr(planning, "PIECE_VALUES", 5000)
    assert folder.convert("Q4_0") == expected


@pytest.mark.parametrize("fused", [False, True])
def test_fp8_blocks_are_scaled(make, monkeypatch, fused):
    monkeypatch.setattr(planning, "PIECE_VALUES", 5000)  # pieces start inside blocks
    folder = make("deepseek-v3")
    folder.model.save_pretrained(folder.path, save_original_format=not fused)
    plain, packed, generator = folder.weights(), folder.weights(), torch.Generator().manual_seed(0)
    for name in [name for name in plain if "_proj" in name]:
        *experts, rows, columns = plain[name].shape
        scales = torch.rand(*experts, math.ceil(rows / 56), math.ceil(columns / 48), generator=generator)
        packed[name], packed[name + "_scale_inv"] = (plain[name] * 100).to(torch.float8_e4m3fn), scales
        plain[name] = packed[name].float() * torch.kron(scales, torch.ones(56, 48))[..., :rows, :columns]
    folder.save(plain)
    expected = folder.convert()
    folder.save(packed)
    folder.edit("config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [56, 48]})
    assert folder.convert() == expected


def test_prediction_layer_and_stored_frequencies_are_skipped(make):
    folder = make("deepseek-v3")
    expected = folder.convert()
    extra = ("model.layers.3.eh_proj.weight", "model.layers.0.self_attn.rotary_emb.inv_freq")
    folder.save(folder.weights() | {name: torch.ones(8) for name in extra})
    folder.edit("config.json", drop=["num_mtp_layers"], num_nextn_predict_layers=1)
    assert folder.convert() == expected


@pytest.mark.parametrize("change", [0, 1])
def test_a_tied_model_keeps_a_stored_output_only_if_it_differs(make, change):
    folder = make("qwen2")
    weights = folder.weights()
    folder.save(weights | {"lm_head.weight": weights["model.embed_tokens.weight"] + change})
    assert ("output.weight" in folder.tensors()) == bool(change)


@pytest.mark.parametrize("family", ["llama3", "llama-linear", "qwen3", "deepseek-v2"])
def test_old_spelling_of_rope(make, family):
    folder = make(family)
    expected, rope = folder.convert(), json.loads((folder.path / "config.json").read_text())["rope_parameters"]
    base, rope["type"], rope["factor"] = rope.pop("rope_theta"), rope.pop("rope_type"), int(rope["factor"])
    folder.edit("config.json", drop=["rope_parameters"], rope_theta=int(base), rope_scaling=rope, torch_dtype="float32")
    assert folder.convert() == expected


def test_absent_settings_take_the_defaults_of_the_architecture(make):
    folder = make("mixtral")
    folder.edit("config.json", drop=["rope_parameters", "rms_norm_eps"])
    keys = folder.metadata().under("llama")
    assert keys.get("rope.freq_base", float) == 1e6
    assert keys.get("attention.layer_norm_rms_epsilon", float) == pytest.approx(1e-5)


def test_yarn_attention_factor_is_relative_to_the_implied_one(make):
    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128, "attention_factor": 1.5}
    factor = make("qwen3", rope_parameters=rope).metadata().get("qwen3.rope.scaling.attn_factor", float)
    assert factor * (1 + 0.1 * math.log(4)) == pytest.approx(1.5)


@pytest.mark.parametrize(
    ("family", "changes", "groups", "best"),
    [("deepseek-v2", {}, 4, 1), ("deepseek-v2", {"topk_method": "greedy"}, None, None), ("deepseek-v3", {}, 4, None)],
)
def test_expert_groups(make, family, changes, groups, best):
    keys = make(family, **changes).metadata().under("deepseek2")
    assert (keys.get("expert_group_count", int, None), keys.get("expert_group_best_count", int, None)) == (groups, best)


@pytest.mark.parametrize(
    ("family", "changes", "key", "context"),
    [
        ("mistral", {"sliding_window": 100}, "llama", 100),
        ("mistral", {"sliding_window": 4096}, "llama", 512),
        ("qwen2", {"sliding_window": 100, "use_sliding_window": False}, "qwen2", 512),
        ("command-r", {"model_max_length": 2048}, "command-r", 2048),
    ],
)
def test_context_length(make, family, changes, key, context):
    folder = make(family)
    folder.edit("config.json", **changes)
    assert folder.metadata().get(f"{key}.context_length", int) == context


def test_code_that_the_folder_names_is_not_used(make):
    folder = make()
    expected = folder.convert()
    (folder.path / "custom.py").write_text("raise SystemExit('ran')")
    code = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    folder.edit("config.json", auto_map=code, attn_implementation="unheard_of")
    assert folder.convert() == expected
