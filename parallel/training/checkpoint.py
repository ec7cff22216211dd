"""A run's state in one safetensors file, which says nothing of the mapping."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save
from torch import Tensor

from models.disk import write_whole
from models.errors import UserError

VERSION = 1
_KEY = "ggufrun.checkpoint"


def write(path: Path, state: Tensor, notes: dict[str, Any]) -> None:
    write_whole(path, [save({"state": state}, {_KEY: json.dumps({"version": VERSION, **notes})})])


def read_notes(path: Path) -> dict[str, Any]:
    with _reading(path), safe_open(path, "pt") as file:
        notes: dict[str, Any] = json.loads(file.metadata()[_KEY])
        version = notes["version"]
    if version != VERSION:
        raise UserError(f"{path} is a checkpoint of version {version}, and this is {VERSION}. Upgrade ggufrun.")
    return notes


def read_state(path: Path) -> Tensor:
    with _reading(path):
        return load_file(path)["state"]


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged, or not a checkpoint ({error}). Remove it to start again.") from error
