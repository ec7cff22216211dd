"""Adapters as the peft library saves them. The folder is untrusted, so nothing in it is run or unpickled."""

import json
import math
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import gguf
import regex
import torch
from pydantic import BaseModel, FiniteFloat, ValidationError
from safetensors.torch import load_file, save
from torch import Tensor
from torch.nn import functional

from models.adapters.contents import Contents, Copy, Factors
from models.errors import UserError
from models.families.base import Family
from models.weights.folder import read_json, reading

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"

_PREFIX = "base_model.model."
_FACTOR = re.compile(r"(?P<module>.+)\.lora_(?:embedding_)?(?P<which>[AB])(?:\.weight)?")
_COPY = re.compile(r"(?:base_model\.model\.)?(?P<key>(?:model\.embed_tokens|lm_head)(?:\.base_layer)?\.weight)")
_IN_LAYER = re.compile(r"(?:model|backbone)\.layers\.(?P<layer>\d{1,6})\.(?P<module>.+)")
_EXPERT = re.compile(r"(?<=\.experts)\.(\d{1,6})(?=\.)")
_NOT_FOR_TEXT = re.compile(r"\.(visual|(vision|audio)_(tower|model)|embed_(vision|audio)|multi_modal_projector)\.")
_MATCH_SECONDS = 0.1  # for a pattern of the config, which could be made to run for ever
# Settings under which an adapter is more than scale * B A beside each weight.
_UNSUPPORTED = (
    "use_dora",
    "lora_bias",
    "trainable_token_indices",
    "layer_replication",
    "alora_invocation_tokens",
    "use_qalora",
    "use_bdlora",
    "arrow_config",
    "kasa_config",
)
# These take a part out of each weight for the adapter to start from, again whenever peft loads it.
_CHANGING_THE_BASE = ("pissa", "olora", "corda", "astra", "lora_ga")
# The modules of transformers that can be trained here, by the names of their weights in a GGUF block.
MODULES = {
    **{f"attn_{name}": f"self_attn.{name}_proj" for name in ("q", "k", "v", "q_a", "q_b", "kv_b")},
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "attn_output": "self_attn.o_proj",
    **{f"ffn_{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")},
    **{f"ffn_{name}_shexp": f"mlp.{{shared}}.{name}_proj" for name in ("gate", "up", "down")},
}
# For architectures that the gguf package lacks.
_NAMED_LIKE = {"deepseek32": "glm-dsa", "deepseek4": "glm-dsa", "qwen4exp": "qwen35moe"}


class _Settings(BaseModel):
    lora_alpha: FiniteFloat = 8
    use_rslora: bool | None = False
    alpha_pattern: dict[str, FiniteFloat] | None = None

    def scale(self, module: str, rank: int) -> float:
        """`module` is named as peft saved it. The rank is that of the tensors, which already follow rank_pattern."""
        matching = (
            alpha
            for pattern, alpha in (self.alpha_pattern or {}).items()
            if regex.match(rf"(.*\.)?({pattern})$", module, timeout=_MATCH_SECONDS)
        )
        return next(matching, self.lora_alpha) / (math.sqrt(rank) if self.use_rslora else rank)


def read(folder: Path, family: Family) -> Contents:
    if not (folder / CONFIG).exists():
        raise UserError(f"lora={folder} has no {CONFIG}. Give a folder that peft saved, or a GGUF adapter.")
    if not (folder / WEIGHTS).exists():
        raise UserError(
            f"lora={folder} has no {WEIGHTS}, and adapter_model.bin is never read, since a pickle can run code. "
            "Save the adapter again with peft, which now writes safetensors."
        )
    config = read_json(folder / CONFIG)
    with reading(folder / WEIGHTS):
        tensors = load_file(folder / WEIGHTS)
    copies = tuple(
        _copy(found["key"], tensors.pop(key), family) for key in list(tensors) if (found := _COPY.fullmatch(key))
    )
    match config.get("peft_type"):
        case "LORA":
            return Contents(folder, _read_lora(folder, config, tensors, family), copies=copies)
        case "PROMPT_TUNING" | "P_TUNING" if list(tensors) == ["prompt_embeddings"]:
            return Contents(folder, prompt=tensors["prompt_embeddings"], copies=copies)
        case kind:
            raise UserError(f"lora={folder} holds a {kind} adapter, which is not supported. Use LORA or PROMPT_TUNING.")


def _copy(key: str, values: Tensor, family: Family) -> Copy:
    """What save_embedding_layers or modules_to_save adds."""
    is_own_head = key.startswith("lm_head") and "output.weight" in family.header.tensors
    return Copy(key, "output.weight" if is_own_head else "token_embd.weight", values)


def _read_lora(folder: Path, config: dict[str, Any], tensors: dict[str, Tensor], family: Family) -> dict[str, Factors]:
    if setting := next((key for key in _UNSUPPORTED if config.get(key)), None):
        raise _unsupported(folder, f"sets {setting}")
    if (start := str(config.get("init_lora_weights"))).lower().startswith(_CHANGING_THE_BASE):
        raise _unsupported(folder, f"has init_lora_weights={start}, which also changes the model's own weights")
    try:
        settings = _Settings.model_validate(config)
    except ValidationError as failure:
        error = failure.errors()[0]
        raise UserError(f"{folder / CONFIG}: {error['loc'][0]} is not valid. {error['msg']}.") from None

    pairs: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in tensors.items():
        if _NOT_FOR_TEXT.search(key):
            continue
        if (match := _FACTOR.fullmatch(key)) and tensor.dim() == 2 and tensor.numel():
            pairs[match["module"].removeprefix(_PREFIX)][match["which"]] = tensor
        else:
            raise _unsupported(folder, f"has the tensor {key}")

    names = tensor_names(family.architecture, family.n_layers)
    factors, experts = {}, defaultdict[str, dict[int, Factors]](dict)
    for module, pair in pairs.items():
        if len(pair) < 2 or len(pair["A"]) != pair["B"].shape[1]:
            raise UserError(f"lora={folder} has no matching lora_A and lora_B for {module}. Save the adapter again.")
        a, b = pair["A"], pair["B"]
        if module.removesuffix(".base_layer").endswith(".experts"):
            module, a, b = _of_all_experts(module.removesuffix(".base_layer"), a, b, family)
        # A name that the model lacks is kept, to be told as a mismatch.
        name = _gguf_name(_in_text_model(module), names, family) or module
        if family.ignores(f"{name}.weight"):
            continue
        a, b = (b.T, a.T) if name == "token_embd" else _reordered(name, a, b, family, to_gguf=True)
        with reading(folder / CONFIG):
            found = Factors(a, b, settings.scale(module, a.shape[-2]))
        if expert := _EXPERT.search(module):
            experts[name][int(expert[1])] = found
        else:
            factors[name] = found
    factors |= {name: _stacked(folder, name, each, family) for name, each in experts.items()}
    _check_depth(folder, config, factors, family)
    return factors


def tensor_names(architecture: str, layers: int) -> gguf.TensorNameMap:
    """From transformers' names to GGUF's."""
    known = {name: each for each, name in gguf.MODEL_ARCH_NAMES.items()}
    return gguf.get_tensor_name_map(known[_NAMED_LIKE.get(architecture, architecture)], layers)


def _in_text_model(module: str) -> str:
    """A model that also takes images has its text half one level down."""
    return module.replace("language_model.", "")


def _gguf_name(module: str, names: gguf.TensorNameMap, family: Family) -> str | None:
    if module == "lm_head":
        return "output"
    own = {original: kind for kind, original in family.original_modules.items()}
    module = _EXPERT.sub("", module)
    if (found := _IN_LAYER.fullmatch(module)) and found["module"] in own:
        return f"blk.{found['layer']}.{own[found['module']]}"
    if outside := own.get(module.removeprefix("model.")):
        return outside
    if module.endswith(".experts.gate_up_proj"):  # which the map has only for files that keep the two together
        gate = names.get_name(module.replace("gate_up_proj", "gate_proj"))
        return gate and gate.replace("ffn_gate", "ffn_gate_up")
    return names.get_name(module) or names.get_name(module.replace("model.", "backbone.", 1))


def _of_all_experts(module: str, a: Tensor, b: Tensor, family: Family) -> tuple[str, Tensor, Tensor]:
    """transformers 5 stacks a layer's experts. peft joins their ranks, and only the shape says which weight it is."""
    keys = family.keys.of_layer(int(found["layer"]) if (found := _IN_LAYER.fullmatch(_in_text_model(module))) else 0)
    count = keys.get("expert_count", int, 0)
    inner = keys.get("expert_feed_forward_length", int, keys.get("feed_forward_length", int, 0))
    if count < 1 or len(a) % count:
        return module, a, b
    width = keys.get("moe_latent_size", int, 0) or family.width
    inward = "up_proj" if "ffn_up_exps" in family.original_modules else "gate_up_proj"
    weight = "down_proj" if (len(b), a.shape[1]) == (width, inner) else inward
    return f"{module}.{weight}", a.unflatten(0, (count, -1)), b.unflatten(1, (-1, count)).permute(2, 0, 1)


def _unsupported(folder: Path, what: str) -> UserError:
    return UserError(
        f"lora={folder} {what}, and only plain LoRA is supported. "
        "Merge it into its model with peft's merge_and_unload(), and convert that with task=convert."
    )


def _check_depth(folder: Path, config: dict[str, Any], factors: dict[str, Factors], family: Family) -> None:
    """An adapter for a shallower model of the same width would otherwise fit."""
    modules = config.get("target_modules")
    everywhere = isinstance(modules, list) and not re.search(r"\d\.", str(modules))
    found = [match for name in factors if (match := re.fullmatch(r"blk\.(\d+)\.(attn_\w+)", name))]
    depth, kinds = max((int(match[1]) + 1 for match in found), default=0), {match[2] for match in found}
    # The last layers of a hybrid model may have none of the weights that it adapts.
    later = (f"blk.{n}.{kind}.weight" for n in range(depth, family.n_layers) for kind in kinds)
    is_deeper = any({name, name.replace("kv_b", "k_b")} & family.header.tensors.keys() for name in later)
    chosen = config.get("layers_to_transform") is not None or config.get("exclude_modules")
    if everywhere and not chosen and is_deeper:
        raise UserError(
            f"lora={folder} is for a model of {depth} layers, and {family.header.path} has {family.n_layers}. "
            "Use the model that the adapter was trained on."
        )


def _stacked(folder: Path, name: str, each: dict[int, Factors], family: Family) -> Factors:
    """Experts that the adapter leaves out, or gives a lower rank, get zeros."""
    count, rank = family.keys.get("expert_count", int, 0), max(pair.rank for pair in each.values())
    if max(each) >= count or len({(pair.a.shape[1], len(pair.b)) for pair in each.values()}) > 1:
        raise UserError(
            f"lora={folder} has {max(each) + 1} experts in {name}, which do not fit the {count} of "
            f"{family.header.path}. Use the model that the adapter was trained on."
        )
    some = next(iter(each.values()))
    a, b = torch.zeros(count, rank, some.a.shape[1]), torch.zeros(count, len(some.b), rank)
    for expert, pair in each.items():
        a[expert, : pair.rank], b[expert] = pair.a, functional.pad(pair.b.float() * pair.scale, (0, rank - pair.rank))
    return Factors(a, b, 1.0)


def _reordered(name: str, a: Tensor, b: Tensor, family: Family, to_gguf: bool) -> tuple[Tensor, Tensor]:
    """Factors of another size stay as they are, to be told as a mismatch."""
    if not (found := re.fullmatch(r"blk\.(\d+)\.(\w+)", name)):
        return a, b
    rows, columns = family.original_order(found[2], int(found[1]))
    if rows is not None and len(rows) == b.shape[-2]:
        b = b[..., rows if to_gguf else rows.argsort(), :]
    if columns is not None and len(columns) == a.shape[-1]:
        a = a[..., columns if to_gguf else columns.argsort()]
    return a, b


def original_module(kind: str, family: Family) -> str:
    """What transformers calls a weight, within a layer. Empty for one that cannot be trained."""
    return family.original_modules.get(kind) or MODULES.get(kind, "").format(shared=family.shared_expert_module)


def write(folder: Path, factors: dict[str, Factors], family: Family, base: str | None) -> None:
    """`factors` are of weights that can be trained, and `base` names the model for transformers."""
    tensors, ranks, alphas = {}, {}, {}
    for name, pair in factors.items():
        _, layer, kind = name.split(".")
        module = f"model.layers.{layer}.{original_module(kind, family)}"
        for which, factor in zip("AB", _reordered(name, pair.a, pair.b, family, to_gguf=False), strict=True):
            tensors[f"{_PREFIX}{module}.lora_{which}.weight"] = factor.contiguous()
        ranks[module], alphas[module] = pair.rank, pair.scale * pair.rank
    rank, alpha = next(iter(ranks.values())), next(iter(alphas.values()))
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": rank,
        "lora_alpha": alpha,
        "rank_pattern": {module: own for module, own in ranks.items() if own != rank},
        "alpha_pattern": {module: own for module, own in alphas.items() if own != alpha},
        "target_modules": list(ranks),  # whole paths: peft takes a bare gate_proj to mean the routed experts too
    }
    (folder / WEIGHTS).write_bytes(save(tensors, {"format": "pt"}))  # save_file would let only its owner read it
    (folder / CONFIG).write_text(json.dumps(config, indent=2) + "\n")
