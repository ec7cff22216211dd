"""Write a GGUF file with a real model's shapes and types, and random blocks. It is for speed and memory only.

python -m benchmarks.shapes llama-1b llama-1b.gguf
"""

import argparse
import math
import os
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType as QuantType

from benchmarks.random_weights import random_weight

Tensors = dict[str, tuple[tuple[int, ...], str]]  # name: (shape, type)


class Model(NamedTuple):
    architecture: str
    keys: dict[str, Any]
    tensors: Tensors
    second_norm: str = "ffn_norm"


def dense(architecture: str, sizes: tuple[int, ...], usual: str, finer: str, ends: tuple[str, ...]) -> Model:
    """As in llama.cpp's Q4_K_M, half of the layers have the finer type for V and the down projection."""
    layers, width, heads, kv_heads, inner, vocabulary = sizes
    kv_width = width // heads * kv_heads
    tensors: Tensors = {
        name: ((vocabulary, width), kind) for name, kind in zip(("token_embd", "output"), ends, strict=False)
    }
    for index in range(layers):
        mixed = finer if index % 2 else usual
        block = {"attn_q": ((width, width), usual), "attn_output": ((width, width), usual)}
        block |= {"attn_k": ((kv_width, width), usual), "attn_v": ((kv_width, width), mixed)}
        block |= {"ffn_gate": ((inner, width), usual), "ffn_up": ((inner, width), usual)}
        block |= {"ffn_down": ((width, inner), mixed)}
        tensors |= {f"blk.{index}.{name}": entry for name, entry in block.items()}
    keys = {"attention.head_count": heads, "attention.head_count_kv": kv_heads, "feed_forward_length": inner}
    return Model(architecture, {"block_count": layers, "embedding_length": width, **keys}, tensors)


def deepseek(
    layers: int, experts: int, vocabulary: int, leading_dense: int = 0, heads: int = 128, width: int = 7168
) -> Model:
    """Layers of DeepSeek-R1 UD-IQ1_S, in the older attention layout that its files have."""
    inner, wide = 2048, 18432
    block: Tensors = {
        "attn_q_a": ((1536, width), "Q4_K"),
        "attn_q_a_norm": ((1536,), "F32"),
        "attn_q_b": ((heads * 192, 1536), "Q4_K"),
        "attn_kv_a_mqa": ((576, width), "Q6_K"),
        "attn_kv_a_norm": ((512,), "F32"),
        "attn_kv_b": ((heads * 256, 512), "Q6_K"),
        "attn_output": ((width, heads * 128), "Q4_K"),
        "ffn_gate_inp": ((experts, width), "F32"),
        "ffn_down_exps": ((experts, width, inner), "IQ1_S"),
        "ffn_down_shexp": ((width, inner), "Q6_K"),
    }
    for name in ("ffn_gate", "ffn_up"):
        block |= {f"{name}_exps": ((experts, inner, width), "IQ1_S"), f"{name}_shexp": ((inner, width), "Q5_K")}
    tensors: Tensors = {"token_embd": ((vocabulary, width), "Q4_K"), "output": ((vocabulary, width), "Q6_K")}
    plain = {name: entry for name, entry in block.items() if name.startswith("attn")}
    plain |= dict.fromkeys(("ffn_gate", "ffn_up"), ((wide, width), "Q4_K")) | {"ffn_down": ((width, wide), "Q6_K")}
    for index in range(layers):
        tensors |= {f"blk.{index}.{name}": entry for name, entry in (plain if index < leading_dense else block).items()}
    attention = {"head_count": heads, "head_count_kv": heads, "key_length": 192, "value_length": 128}
    attention |= {"q_lora_rank": 1536, "kv_lora_rank": 512}
    routing = {"count": experts, "used_count": 8, "shared_count": 1, "feed_forward_length": inner, "gating_func": 2}
    keys = {"block_count": layers, "embedding_length": width, "feed_forward_length": wide, "rope.dimension_count": 64}
    keys |= {"leading_dense_block_count": leading_dense}
    keys |= {f"attention.{key}": value for key, value in attention.items()}
    keys |= {f"expert_{key}": value for key, value in (routing | {"weights_norm": True}).items()}
    return Model("deepseek2", keys, tensors)


def qwen35moe(layers: int, vocabulary: int, width: int = 2048) -> Model:
    """Layers of Qwen3.5-35B-A3B at Q4_K_M: three of delta-net to each one of attention."""
    experts, inner, values = 256, 512, 4096
    common: Tensors = {"ffn_gate_inp": ((experts, width), "F32"), "ffn_gate_inp_shexp": ((width,), "F32")}
    common |= dict.fromkeys(("ffn_gate_exps", "ffn_up_exps"), ((experts, inner, width), "Q4_K"))
    common |= dict.fromkeys(("ffn_gate_shexp", "ffn_up_shexp"), ((inner, width), "Q8_0"))
    common |= {"ffn_down_exps": ((experts, width, inner), "Q5_K"), "ffn_down_shexp": ((width, inner), "Q8_0")}
    attention: Tensors = {"attn_q": ((2 * values, width), "Q4_K"), "attn_output": ((width, values), "Q4_K")}
    attention |= {"attn_k": ((512, width), "Q4_K"), "attn_v": ((512, width), "Q6_K")}
    attention |= dict.fromkeys(("attn_q_norm", "attn_k_norm"), ((256,), "F32"))
    delta: Tensors = {"attn_qkv": ((2 * values, width), "Q5_K"), "attn_gate": ((values, width), "Q4_K")}
    delta |= {"ssm_out": ((width, values), "Q4_K"), "ssm_conv1d": ((2 * values, 4), "F32")}
    delta |= dict.fromkeys(("ssm_alpha", "ssm_beta"), ((32, width), "Q8_0")) | {"ssm_norm": ((128,), "F32")}
    delta |= dict.fromkeys(("ssm_a", "ssm_dt.bias"), ((32,), "F32"))
    tensors: Tensors = {"token_embd": ((vocabulary, width), "Q4_K"), "output": ((vocabulary, width), "Q6_K")}
    for index in range(layers):
        block = common | (attention if index % 4 == 3 else delta)
        tensors |= {f"blk.{index}.{name}": entry for name, entry in block.items()}
    keys = {"block_count": layers, "embedding_length": width, "full_attention_interval": 4, **_heads(16, 2, 256)}
    keys |= {"rope.dimension_count": 64, "rope.dimension_sections": [11, 11, 10, 0], "ssm.inner_size": values}
    keys |= {"ssm.conv_kernel": 4, "ssm.state_size": 128, "ssm.group_count": 16, "ssm.time_step_rank": 32}
    keys |= {"expert_count": experts, "expert_used_count": 8}
    keys |= dict.fromkeys(("expert_feed_forward_length", "expert_shared_feed_forward_length"), inner)
    return Model("qwen35moe", keys, tensors, second_norm="post_attention_norm")


def gpt_oss(layers: int, vocabulary: int, width: int = 2880, experts: int = 32) -> Model:
    """Layers of gpt-oss-20b, in which every projection has a bias."""
    block: Tensors = {"attn_q": ((4096, width), "Q8_0"), "attn_output": ((width, 4096), "Q8_0")}
    block |= dict.fromkeys(("attn_k", "attn_v"), ((512, width), "Q8_0")) | {"ffn_gate_inp": ((experts, width), "F32")}
    block |= dict.fromkeys(("ffn_gate_exps", "ffn_up_exps", "ffn_down_exps"), ((experts, width, width), "MXFP4"))
    block |= {f"{name}.bias": (shape[:-1], "F32") for name, (shape, _) in block.items()}
    block["attn_sinks"] = (64,), "F32"
    tensors: Tensors = dict.fromkeys(("token_embd", "output"), ((vocabulary, width), "Q8_0"))
    tensors |= {f"blk.{index}.{name}": entry for index in range(layers) for name, entry in block.items()}
    keys = {"block_count": layers, "embedding_length": width, "attention.sliding_window": 128, **_heads(64, 8, 64)}
    keys |= {"expert_count": experts, "expert_used_count": 4}
    keys |= dict.fromkeys(("feed_forward_length", "expert_feed_forward_length"), width)
    return Model("gpt-oss", keys, tensors, second_norm="post_attention_norm")


def _heads(count: int, kv_count: int, size: int) -> dict[str, Any]:
    sizes = {"head_count": count, "head_count_kv": kv_count, "key_length": size, "value_length": size}
    return {f"attention.{key}": value for key, value in sizes.items()}


MODELS = {
    "qwen-0.5b": dense("qwen2", (24, 896, 14, 2, 4864, 151936), "Q4_0", "Q4_0", ("Q8_0",)),
    "llama-1b": dense("llama", (16, 2048, 32, 8, 8192, 128256), "Q4_K", "Q6_K", ("Q6_K",)),
    "llama-8b": dense("llama", (32, 4096, 32, 8, 14336, 128256), "Q4_K", "Q6_K", ("Q4_K", "Q6_K")),
    "qwen35moe-4layers": qwen35moe(4, 24832),
    "gpt-oss-4layers": gpt_oss(4, 33536),
    "r1-4layers": deepseek(4, 64, 8192),
    "r1": deepseek(61, 256, 129280, leading_dense=3),
    "r1-58layers": deepseek(58, 256, 129280),
}


def write(model: Model, path: Path, hollow: bool = False) -> None:
    """A `hollow` file holds only zeros, and takes no disk."""
    vocabulary, width = model.tensors["token_embd"][0]
    norms = [f"blk.{n}.{name}" for n in range(model.keys["block_count"]) for name in ("attn_norm", model.second_norm)]
    tensors = model.tensors | dict.fromkeys([*norms, "output_norm"], ((width,), "F32"))

    writer = gguf.GGUFWriter(path, model.architecture)
    for key, value in (model.keys | {"context_length": 32768, "attention.layer_norm_rms_epsilon": 1e-5}).items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(f"{model.architecture}.{key}", value, kind)
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens + [f"word{n}" for n in range(len(tokens), vocabulary)])
    writer.add_token_types([2, 3, 3] + [6] * 256 + [1] * (vocabulary - len(tokens)))

    for name, (shape, kind) in tensors.items():
        size = math.prod(gguf.quant_shape_to_byte_shape(shape, QuantType[kind]))
        whole_name = name if name.endswith((".bias", "ssm_a")) else f"{name}.weight"
        writer.add_tensor_info(whole_name, shape, np.dtype(np.float32), size, QuantType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    if hollow:
        writer.close()
        sizes = (info.nbytes + -info.nbytes % writer.data_alignment for info in writer.tensors[0].values())
        os.truncate(path, path.stat().st_size + writer.data_alignment + sum(sizes))
        return
    for seed, (name, (shape, kind)) in enumerate(tensors.items()):
        if name.endswith("norm"):  # small, so that tokens stay apart and choose different experts
            writer.write_tensor_data(np.full(shape, 0.01 * shape[0] ** -0.5, np.float32))
        elif name.endswith(".bias"):  # or every token would choose the same experts
            writer.write_tensor_data(np.zeros(shape, np.float32))
        elif name.endswith("ssm_a"):  # negative, so that the state decays
            writer.write_tensor_data(np.full(shape, -0.1, np.float32))
        else:
            writer.write_tensor_data(random_weight(QuantType[kind], *shape, seed=seed).data.numpy())
    writer.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=MODELS)
    parser.add_argument("output", type=Path)
    parser.add_argument("--hollow", action="store_true", help="zeros that take no disk")
    arguments = parser.parse_args()
    if arguments.output.exists():
        parser.error(f"{arguments.output} already exists")
    write(MODELS[arguments.name], arguments.output, arguments.hollow)
