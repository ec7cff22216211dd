"""From an adapter's path to the side paths of a stage."""

import os
from collections.abc import Sequence
from pathlib import Path

import torch

from models.adapters import gguf_file, peft_folder
from models.adapters.contents import Contents, Factors
from models.adapters.copies import check_copy
from models.adapters.shards import stacks
from models.errors import UserError
from models.families.base import Family
from models.layers.side_path import Floats
from models.stage import Stage, side_paths, weights_of
from models.weights.stored import read_rows


def read_adapter(path: Path, family: Family) -> Contents:
    if not os.path.exists(path):  # noqa: PTH110 (Path's raises on a long name, or a folder that is closed to us)
        raise UserError(f"lora={path} does not exist. Give a GGUF adapter or a PEFT folder, on every host.")
    folder = _peft_folder(path)
    return gguf_file.read(path, family) if folder is None else peft_folder.read(folder, family)


def adapter_files(path: Path) -> list[Path]:
    """The files that `read_adapter` reads."""
    folder = _peft_folder(path)
    return [path] if folder is None else [folder / peft_folder.CONFIG, folder / peft_folder.WEIGHTS]


def _peft_folder(path: Path) -> Path | None:
    """The PEFT folder that `path` is, or is a file of. None for a GGUF adapter."""
    if path.name in (peft_folder.CONFIG, peft_folder.WEIGHTS, "adapter_model.bin"):
        return path.parent
    return path if path.is_dir() else None


def check_adapter(adapter: Contents, family: Family) -> None:
    """Refuses one that is for another model, or damaged. It reads all of the adapter, so one rank does it."""

    def mismatch(problem: str) -> UserError:
        return UserError(
            f"lora={adapter.path} is for another model than {family.header.path}: {problem}. "
            "Use the model that the adapter was trained on."
        )

    for copy in adapter.copies:
        if (shape := list(copy.values.shape)) != (ours := [family.vocabulary, family.width]):
            if shape[1:] != ours[1:]:
                raise mismatch(f"its {copy.key} has the shape {shape}, and not {ours}")
            raise UserError(
                f"lora={adapter.path} was trained with a resized vocabulary: its {copy.key} has {shape[0]} tokens, and "
                f"{family.header.path} has {family.vocabulary}. Merge it with peft's merge_and_unload(), save its "
                "tokenizer too, and convert that with task=convert."
            )
    shapes = target_shapes(family)
    for name, pair in adapter.factors.items():
        if name not in shapes:
            raise mismatch(f"it adapts {name}, which this model of {family.n_layers} layers does not have")
        if not _fits(pair, shapes[name]):
            given = f"B {list(pair.b.shape)} and A {list(pair.a.shape)}"
            raise mismatch(f"it has {given} for {name}, whose shape is {list(shapes[name])}")
    tensors = [tensor for pair in adapter.factors.values() for tensor in (pair.a, pair.b)]
    if (prompt := adapter.prompt) is not None:
        if prompt.dim() != 2 or prompt.shape[1] != family.width:
            raise mismatch(f"its tuned prompt has the shape {list(prompt.shape)}, and the width is {family.width}")
        tensors.append(prompt)
    if not any(map(torch.numel, tensors)) or not all(tensor.float().isfinite().all() for tensor in tensors):
        raise UserError(f"lora={adapter.path} is empty, or holds NaN or infinity. Use an undamaged adapter.")


def target_shapes(family: Family, original: bool = False) -> dict[str, tuple[int, ...]]:
    """Every weight that an adapter may name, in the model's order.

    With `original`, projections are only fused or only apart, as transformers has them.
    """
    paths = side_paths(Stage.whole(family))
    return {target.name: target.shape for path in paths for target in path.targets[: 1 if original else None]}


def _fits(pair: Factors, shape: tuple[int, ...]) -> bool:
    stacks = {factor.shape[:-2] for factor in (pair.a, pair.b)}
    allowed = {shape[:-2], (1,), ()} if len(shape) > 2 else {()}
    return stacks <= allowed and (pair.b.shape[-2:], pair.a.shape[-1]) == ((shape[-2], pair.rank), shape[-1])


def attach(stage: Stage, adapters: Sequence[Contents], device: torch.device) -> None:
    """Give a stage its slices of the adapters. On the meta device this only makes `adapter_bytes` right."""
    if device.type != "meta":
        _check_copies(stage, adapters)
    paths = list(side_paths(stage))
    for path in paths:
        if held := stacks(path, adapters, device):
            path.hold(*held, stage.selection)
    prompts = [adapter.prompt.to(device).float() for adapter in adapters if adapter.prompt is not None]
    if prompts and stage.embedding is not None:
        stage.embedding.prompts = Floats.of(torch.cat(prompts))

    reached, own = {t.name for path in paths for t in path.targets}, tuple(f"blk.{n}." for n in stage.layers)
    for adapter in adapters:
        if lost := [name for name in adapter.factors if name.startswith(own) and name not in reached]:
            raise UserError(
                f"lora={adapter.path} adapts {lost[0]}, which a placement rule has replaced. "
                "Remove the rule, or have its class call the original module."
            )


def _check_copies(stage: Stage, adapters: Sequence[Contents]) -> None:
    """Each rank compares its own rows, since a plan has no weights and a host may lack other ranks' parts."""
    for adapter in adapters:
        for copy in adapter.copies:
            for part in {weight.slice for weight in weights_of(stage) if weight.slice.tensors[0].name == copy.of}:
                info, rows = part.tensors[0], part.ranges[0]
                check_copy(adapter, copy, info, read_rows(info, rows), rows.start)


def adapter_bytes(stage: Stage) -> int:
    held = [weight for path in side_paths(stage) if path for weight in (path.first, path.second)]
    if stage.embedding is not None and stage.embedding.prompts is not None:
        held.append(stage.embedding.prompts)
    return sum(weight.values.nbytes for weight in held)
