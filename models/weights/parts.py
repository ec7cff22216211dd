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


def read_model(path: Path, overrides: Mapping[str, Any] | None = None) -> Header:
    """`path` is a single file or any part of a set, and `overrides` replace keys of it. No tensor's data is read."""
    header = _join(path)
    return Header(header.metadata.overridden(overrides or {}), header.tensors)


def _join(path: Path) -> Header:
    given = read_header(path)
    count = given.metadata.get("split.count", int, 0)
    if count <= 1:  # a merged file keeps the key, as 0
        return given
    paths = [path.with_name(name) for name in part_names(path.name)]
    if len(paths) != count:
        raise UserError(f"{path} is one of {count} parts. Name them all like NAME-00001-of-{count:05}.gguf.")
    if missing := [part for part in paths if not part.exists()]:
        raise UserError(f"{missing[0]} is missing ({len(missing)} of {count} parts are). Download every part.")

    parts = [given if part == path else read_header(part) for part in paths]
    for index, part in enumerate(parts):
        if (part.metadata.get("split.no", int), part.metadata.get("split.count", int)) != (index, count):
            raise UserError(f"{part.path} is not part {index + 1} of {count}, as its name says. Download it again.")
    tensors = {name: info for part in parts for name, info in part.tensors.items()}
    found, expected = sum(len(part.tensors) for part in parts), parts[0].metadata.get("split.tensors.count", int)
    if not found == len(tensors) == expected:
        raise UserError(
            f"The parts of {paths[0]} hold {len(tensors)} different tensors in {found} entries, not {expected}: "
            "they come from different sets. Download them again."
        )
    return Header(parts[0].metadata, tensors)
