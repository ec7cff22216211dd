"""What the engine knows of an adapter. Its weights are on the ranks."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from models.adapters.contents import Contents
from models.adapters.loading import check_adapter, read_adapter
from models.disk import user_path
from models.errors import UserError
from models.families.base import Family


@dataclass(frozen=True)
class Adapter:
    index: int = 0  # for `Chunk.adapter`
    lead: tuple[int, ...] = ()  # the ids of a tuned prompt, past the vocabulary, which the model reads first


BASE = Adapter()


class Adapters(NamedTuple):
    """Each in the order given."""

    by_name: dict[str, Adapter]
    paths: tuple[Path, ...]  # for the other ranks
    contents: list[Contents]


def read_adapters(lora: Any, family: Family) -> Adapters:
    """From the key `lora`. They are checked against the model."""
    by_name, contents, paths, next_id = {}, [], adapter_paths(lora), family.vocabulary
    for index, (name, path) in enumerate(paths.items(), 1):
        contents.append(read := read_adapter(path, family))
        check_adapter(read, family)
        count = 0 if read.prompt is None else len(read.prompt)
        by_name[name] = Adapter(index, tuple(range(next_id, next_id := next_id + count)))
    return Adapters(by_name, tuple(path.absolute() for path in paths.values()), contents)


def adapter_paths(lora: Any) -> dict[str, Path]:
    if isinstance(lora, dict):
        return {str(name): _path(text) for name, text in lora.items()}
    paths = [_path(text) for text in ([] if lora is None else lora if isinstance(lora, list | tuple) else [lora])]
    named = {path.absolute().name.removesuffix(".gguf"): path for path in paths}
    if len(named) < len(paths):
        raise UserError("Two adapters in lora= have the same name. Name them: lora='{one:a.gguf,other:b/a.gguf}'.")
    return named


def _path(text: Any) -> Path:
    if not isinstance(text, str | os.PathLike) or not text:
        raise UserError(f"lora= holds {text!r}, which is not a path. Give one, a list of them, or {{name:path,...}}.")
    return user_path(text)
