"""A model's header, joined from all the parts of a split set."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from models.errors import UserError
from models.weights.header import Header, read_header

_PART = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})\.gguf", re.DOTALL)


def part_names(name: str) -> list[str]:
    """Every file name of the set that `name` belongs to, in order, going by the name alone."""
    match = _PART.fullmatch(name)
    if not match or not 1 <= int(match["number"]) <= int(match["count"]):
        return [name]
    return [f"{match['stem']}-{n:05}-of-{match['count']}.gguf" for n in range(1, int(match["count"]) + 1)]


def part_paths(given: Header) -> list[Path]:
    """Where every part of the set belongs, whether it is there or not."""
    path, count = given.path, given.metadata.get("split.count", int, 0)
    if count <= 1:  # a merged file keeps the key, as 0
        return [path]
    paths = [path.with_name(name) for name in part_names(path.name)]
    if len(paths) != count:
        raise UserError(f"{path} is one of {count} parts. Name them all like NAME-00001-of-{count:05}.gguf.")
    return paths


def read_parts(path: Path) -> list[Header]:
    """`path` is a single file or any part of a set."""
    given = read_header(path)
    paths = part_paths(given)
    if missing := [part for part in paths if not part.exists()]:
        raise UserError(f"{missing[0]} is missing ({len(missing)} of {len(paths)} parts are). Download every part.")
    return [given if part == path else read_header(part) for part in paths]


def read_model(path: Path, overrides: Mapping[str, Any] | None = None) -> Header:
    """`overrides` replace keys of the model. No tensor's data is read."""
    return join_parts(read_parts(path), overrides)


def join_parts(parts: list[Header], overrides: Mapping[str, Any] | None = None) -> Header:
    tensors = {name: info for part in parts for name, info in part.tensors.items()}
    if (count := len(parts)) > 1:
        for index, part in enumerate(parts):
            if (part.metadata.get("split.no", int), part.metadata.get("split.count", int)) != (index, count):
                raise UserError(f"{part.path} is not part {index + 1} of {count}, as its name says. Download it again.")
        found, expected = sum(len(part.tensors) for part in parts), parts[0].metadata.get("split.tensors.count", int)
        if not found == len(tensors) == expected:
            raise UserError(
                f"The parts of {parts[0].path} hold {len(tensors)} different tensors in {found} entries, "
                f"not {expected}: they come from different sets. Download them again."
            )
    return Header(parts[0].metadata.overridden(overrides or {}), tensors)
