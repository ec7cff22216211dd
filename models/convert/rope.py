"""Rope settings as GGUF holds them."""

import math
from pathlib import Path
from typing import Any

import torch
from gguf import MODEL_ARCH
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from models.convert.architectures import Config, head_size, require

# GGUF's readers take these for granted.
_ASSUMED = {"partial_rotary_factor": 1, "beta_fast": 32, "beta_slow": 1, "truncate": True}


def convert_rope(path: Path, arch: MODEL_ARCH, config: Config) -> tuple[dict[str, Any], torch.Tensor | None]:
    """The keys, and for Llama 3's scaling the tensor that divides each frequency."""
    rope, size = config.rope_parameters, head_size(config)
    kind, base = rope["rope_type"], float(rope["rope_theta"])
    kinds = ("default", "linear", "yarn", *(["llama3"] if arch == MODEL_ARCH.LLAMA else []))
    require(path, "rope_type", kind, kinds)
    for setting, assumed in _ASSUMED.items():
        if rope.get(setting) is not None:
            require(path, setting, rope[setting], (assumed,))

    keys: dict[str, Any] = {"rope.dimension_count": size, "rope.freq_base": base}
    if kind == "llama3":
        scaled, _ = ROPE_INIT_FUNCTIONS[kind](config)
        return keys, 1.0 / base ** (torch.arange(0, size, 2) / size) / scaled
    if kind == "linear":
        keys |= {"rope.scaling.type": kind, "rope.scaling.factor": float(rope["factor"])}
    if kind == "yarn":
        keys |= _yarn_keys(path, arch, config)
    return keys, None


def _yarn_keys(path: Path, arch: MODEL_ARCH, config: Config) -> dict[str, Any]:
    rope = config.rope_parameters
    original = rope["original_max_position_embeddings"]
    factor = float(rope["factor"] or config.max_position_embeddings / original)
    keys = {
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": factor,
        "rope.scaling.original_context_length": original,
    }
    _, magnitude = ROPE_INIT_FUNCTIONS["yarn"](config)  # what multiplies cos and sin
    if arch == MODEL_ARCH.DEEPSEEK2:
        require(path, "YaRN's attention factor (from mscale and mscale_all_dim)", magnitude, (1,))
        return keys | {"rope.scaling.yarn_log_multiplier": 0.1 * (rope.get("mscale_all_dim") or 0)}
    implied = 1 + 0.1 * math.log(max(factor, 1))  # readers apply this much unasked
    return keys if math.isclose(magnitude, implied) else keys | {"rope.scaling.attn_factor": magnitude / implied}
