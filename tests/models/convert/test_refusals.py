"""A folder that would convert wrongly is refused with the cause, and nothing is left behind."""

import errno
import os

import pytest
import torch

from models.convert.writer import convert
from models.errors import UserError

NORM, UP = "model.norm.weight", "model.layers.2.mlp.up_proj.weight"
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}


def assert_refused(folder, cause, quant="F16"):
    with pytest.raises(UserError, match=cause):
        folder.convert(quant)
    assert list(folder.output.parent.iterdir()) == []


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("llama", {"architectures": ["GemmaForCausalLM"]}, "GemmaForCausalLM.*LlamaForCausalLM"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act = 'gelu'"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "rope_type = 'dynamic'"),
        ("llama", {"rope_parameters": YARN | {"beta_fast": 16}}, "beta_fast = 16"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"quantization_config": {"quant_method": "awq"}}, "quantized with awq"),
        ("llama", {"hidden_size": "wide"}, "config.json.*hidden_size"),
        ("llama", {"max_position_embeddings": -1}, "-1 for context_length"),
        ("llama", {"num_hidden_layers": 10**9}, "1000000000 layers"),
        ("llama", {"num_hidden_layers": 2}, r"model.layers.2.* has no place"),
        ("llama", {"intermediate_size": 96}, r"\[160, 128\], but config.json implies \[96, 128\]"),
        ("qwen2moe", {"norm_topk_prob": True}, "norm_topk_prob = True"),
        ("qwen3moe", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("deepseek-v2", {"n_group": None}, "None for expert_group_count"),
        ("deepseek-v3", {"rope_interleave": False}, "rope_interleave"),
        ("deepseek-v3", {"rope_parameters": YARN}, "mscale"),
    ],
)
def test_configuration(make, family, changes, cause):
    folder = make(family)
    folder.edit("config.json", **changes)
    assert_refused(folder, cause)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({NORM: None}, f"lacks the tensor {NORM}"),
        ({"model.layers.0.mlp.up_proj.bias": torch.ones(160)}, "up_proj.bias, which has no place"),
        ({UP: torch.ones(160, 128, dtype=torch.int8)}, "stored as I8"),
        ({UP: torch.ones(160, 128).to(torch.float8_e4m3fn)}, "stored as F8_E4M3"),
        ({UP: torch.full((160, 128), torch.nan)}, "ffn_up.weight hold NaN"),
        ({UP: torch.full((160, 128), -7e4)}, "overflows F16. Use BF16"),
    ],
)
def test_tensors(make, changes, cause):
    folder = make()
    folder.save({name: tensor for name, tensor in (folder.weights() | changes).items() if tensor is not None})
    assert_refused(folder, cause)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json"])
@pytest.mark.parametrize("damage", ["missing", "truncated", "pointer"])
def test_files(make, name, damage):
    folder = make()
    path = folder.path / name
    if damage == "missing":
        path.unlink()
        assert_refused(folder, f"{name} is missing|neither {name}")
    elif damage == "truncated":
        path.write_bytes(path.read_bytes()[:-20])
        assert_refused(folder, f"Cannot read .*{name}")
    else:
        path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n")
        assert_refused(folder, f"{name} is a Git LFS pointer")


@pytest.mark.parametrize(
    ("shard", "cause"),
    [("b.safetensors", "b.safetensors is missing"), ("../a.safetensors", "not a safetensors file of that folder")],
)
def test_shards(make, shard, cause):
    folder = make()
    (folder.path / "model.safetensors").rename(folder.path.parent / "a.safetensors")
    folder.edit("model.safetensors.index.json", weight_map={NORM: shard})
    assert_refused(folder, cause)


def test_unknown_type(make):
    assert_refused(make(), "'Q4_K_M'.*Q8_0", quant="Q4_K_M")


def test_missing_output_folder(make, tmp_path):
    with pytest.raises(UserError, match=r"Cannot write .*nowhere"):
        convert(make().path, tmp_path / "nowhere" / "model.gguf", "F16")


def test_a_full_disk_leaves_the_earlier_file(make, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    folder = make()
    folder.output.write_text("earlier")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(UserError, match=r"No space left.*MB free"):
        folder.convert()
    assert [file.read_text() for file in folder.output.parent.iterdir()] == ["earlier"]
