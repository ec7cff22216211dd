"""Keys whose value is a YAML document: a preset from conf/, the user's own file, or the document itself."""

import os
import re
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import TypeAdapter, ValidationError

from models.disk import user_path
from models.errors import UserError

T = TypeVar("T")

CONF = Path(__file__).resolve().parents[2] / "conf"
_LARGEST = 1 << 20  # bytes


class _Loader(yaml.SafeLoader):
    """Like the rest of the config, it takes 1e-3 for a number, and refuses a key that is given twice."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, seen = super().compose_mapping_node(anchor), set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in seen:
                raise ValueError(f"line {key.start_mark.line + 1} gives {key.value} a second time")
            seen.add(key.value)
        return node


_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?\d+\.?\d*[eE][-+]?\d+$"), "-+0123456789")


def read_document(key: str, value: Any, kind: type[T]) -> tuple[T, Path]:
    """The document, and the folder that paths in it start from."""
    named, folder = key, Path()
    if isinstance(value, str | os.PathLike):
        named, path = f"{key}={value}", _find(key, os.fspath(value))
        value, folder = _parse(named, path), path.parent
    try:
        return TypeAdapter(kind).validate_python(value), folder
    except (OverflowError, RecursionError) as failure:  # from a regular expression
        raise UserError(f"{named} is not valid: {failure}. Correct it.") from failure
    except ValidationError as failure:
        error = failure.errors()[0]
    where = " ".join(f"entry {part + 1}" if isinstance(part, int) else part for part in error["loc"])
    cause = (
        "This key is not known" if error["type"] == "extra_forbidden" else error["msg"].removeprefix("Value error, ")
    )
    raise UserError(f"{named} is not valid at {where or 'its top'}: {cause}. See the examples in {CONF / key}.")


def _find(key: str, value: str) -> Path:
    presets = {path.stem: path for path in sorted((CONF / key).glob("*.yaml"))}
    path = user_path(value)
    if os.path.isfile(path):  # noqa: PTH113 (Path's raises on a long name)
        return path
    if (name := value.removeprefix(f"conf/{key}/").removesuffix(".yaml").lower()) not in presets:
        raise UserError(f"{key}={value} is neither a file nor a preset. The presets are {', '.join(presets)}.")
    return presets[name]


def _parse(named: str, path: Path) -> Any:
    try:
        if path.stat().st_size > _LARGEST:
            raise UserError(f"{named} is over the limit of {_LARGEST >> 20} MiB. Check the path.")
        return yaml.load(path.read_bytes(), _Loader)
    except (OSError, ValueError, yaml.YAMLError, RecursionError) as error:
        raise UserError(f"Cannot read {named} as YAML: {' '.join(str(error).split())}. Correct it.") from error
