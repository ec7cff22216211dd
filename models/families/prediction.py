"""Finds a model's multi-token prediction (MTP) block: in its own file, or in an mtp- file beside it."""

from collections.abc import Mapping
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any

from models.errors import UserError
from models.families.base import Family
from models.weights.header import Header
from models.weights.parts import read_model

_SUPPORTED = (
    "qwen35",
    "qwen35moe",
    "qwen3next",
    "glm4moe",
    "deepseek2",
    "deepseek32",
    "glm-dsa",
    "deepseek4",
    "step35",
)
_ELSE = "Or use engine.draft=ngram."


def add_prediction(family: Family, overrides: Mapping[str, Any]) -> None:
    """Sets `family.predicting`, so that the last stage gets a `Predictor`."""
    path, block = family.header.path, f"blk.{family.n_layers}."
    if family.architecture not in _SUPPORTED:
        raise UserError(
            f"engine.draft=mtp does not support {family.architecture}, the architecture of {path}. "
            f"Use a model of one of: {', '.join(_SUPPORTED)}. {_ELSE}"
        )
    if f"{block}nextn.eh_proj.weight" in family.header.tensors:
        family.predicting = family
        return
    if (beside := _mtp_file(path)) is None:
        raise UserError(
            f"engine.draft=mtp needs a prediction block, and {path} has none. "
            f"Use a file that has one, or put the model's mtp-*.gguf beside it. {_ELSE}"
        )
    other = read_model(beside, overrides)
    tensors = {name: info for name, info in other.tensors.items() if name.startswith(block)}
    if other.metadata.get("general.architecture", str) != family.architecture or not tensors:
        raise UserError(f"{beside} holds no prediction block for {path}. Put this model's own there. {_ELSE}")
    # DeepSeek V4's block merges its streams with weights of its own, under the model's names.
    tensors |= {name: info for name, info in other.tensors.items() if name.startswith("output_hc_")}
    family.predicting = type(family)(Header(other.metadata, family.header.tensors | tensors), family.context_in_use)
    if family.predicting.n_layers != family.n_layers:
        raise UserError(f"{beside} is for a model with another number of layers than {path}. Use this model's own.")


def _mtp_file(model: Path) -> Path | None:
    """Of several, the one whose name is most like the model's. Split sets often lie in a folder for their type."""
    for folder in (model.parent, model.parent.parent):
        if found := sorted([*folder.glob("mtp-*.gguf"), *folder.glob("MTP/mtp-*.gguf")]):
            return max(found, key=lambda path: SequenceMatcher(None, path.name, model.name).ratio())
    return None
