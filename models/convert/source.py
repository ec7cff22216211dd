"""What a conversion reads: a safetensors folder or a GGUF model, described as GGUF keys and tensors."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import gguf

from models.convert.model import open_model
from models.convert.tensors import OutputTensor, plan_tensors
from models.convert.tokenizer import tokenizer_keys
from models.weights.folder import shard_names
from models.weights.header import Header, TensorInfo, stored_keys
from models.weights.metadata import Metadata
from models.weights.parts import part_names, read_model
from models.weights.slices import Catalog, Shard
from models.weights.stored import read_rows


@dataclass(frozen=True)
class Source:
    header: Header  # for a folder, as if it had been converted to F32
    tensors: Callable[[], list[OutputTensor]]  # each call is good for one pass
    stored_keys: dict[str, bytes] = field(default_factory=dict)  # the keys that can be copied as a GGUF file has them


def weight_files(path: Path) -> list[Path]:
    return (
        [path / name for name in shard_names(path)] if path.is_dir() else [*map(path.with_name, part_names(path.name))]
    )


def open_source(path: Path) -> Source:
    return _folder(path) if path.is_dir() else _gguf(path)


def _folder(folder: Path) -> Source:
    model = open_model(folder)
    tensors = {
        t.name: TensorInfo(t.name, gguf.GGMLQuantizationType.F32, t.shape, folder, 0) for t in plan_tensors(model)
    }
    arch = gguf.MODEL_ARCH_NAMES[model.architecture.arch]
    keys: dict[str, Any] = {
        "general.architecture": arch,
        **{f"{arch}.{key}": value for key, value in model.keys.items()},
        **tokenizer_keys(folder, model.config.vocab_size),
    }
    return Source(Header(Metadata(folder, keys), tensors), partial(plan_tensors, model))


def _gguf(path: Path) -> Source:
    header = read_model(path)
    tables = {name for name, info in header.tensors.items() if info.type == gguf.GGMLQuantizationType.I32}
    for name in sorted(header.tensors.keys() - tables):
        Catalog(header, Shard()).info(name)  # which refuses a type that cannot be read

    def tensors() -> list[OutputTensor]:
        infos = header.tensors.values()
        return [OutputTensor(info.name, info.shape, read_rows(info), info.name in tables) for info in infos]

    return Source(header, tensors, stored_keys(header.path))
