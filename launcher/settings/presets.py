"""Keys whose value is a YAML document: a preset from conf/, the user's own file, or the document itself."""

import os
import re
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import TypeAdapter, ValidationError
from yaml.scanner import ScannerError

from models.disk import user_path
from models.errors import UserError

T = TypeVar("T")

CONF = Path(__file__).resolve().parents[2] / "conf"
_LARGEST = 1 << 20  # bytes


class _Loader(yaml.SafeLoader):
    """Numbers are decimal, and 1e-3 is one. It refuses a key that is given twice, or with nothing after it."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, seen = super().compose_mapping_node(anchor), set()
        for key, value in (pair for pair in node.value if isinstance(pair[0], yaml.ScalarNode)):
            line = key.start_mark.line + 1
            if key.value in seen:
                raise ValueError(f"line {line} gives {key.value} a second time")
            if value.value == "" and value.style is None:
                raise ValueError(
                    f"line {line} gives no value for {key.value}, as after a decimal comma or a missing indent or space"
                )
            seen.add(key.value)
        return node

    def construct_number(self, node: yaml.ScalarNode) -> Any:
        """YAML 1.1 reads 010 as 8, and 4090:2 in base 60."""
        if ":" in node.value:
            return node.value
        if node.tag.endswith("float"):
            return self.construct_yaml_float(node)
        return int(node.value) if node.value.lstrip("+-").isdecimal() else self.construct_yaml_int(node)


_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?\d+\.?\d*[eE][-+]?\d+$"), "-+0123456789")
for _kind in ("int", "float"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_kind}", _Loader.construct_number)


def read_document(key: str, value: Any, kind: type[T]) -> tuple[T, Path]:
    """The document, and the folder that paths in it start from."""
    named, folder = key, Path()
    if isinstance(value, str | os.PathLike):
        named, path = f"{key}={value}", _find(key, os.fspath(value))
        value, folder = _parse(named, path), path.parent
    try:
        return TypeAdapter(kind).validate_python(value, context={"written": True}), folder
    except (OverflowError, RecursionError) as failure:  # from a regular expression
        raise UserError(f"{named} is not valid: {failure}. Correct it.") from failure
    except ValidationError as failure:
        error = failure.errors()[0]
    where = " ".join(f"entry {part + 1}" if isinstance(part, int) else part for part in error["loc"])
    cause = (
        "This key is not known" if error["type"] == "extra_forbidden" else error["msg"].removeprefix("Value error, ")
    )
    raise UserError(f"{named} is not valid at {where or 'its top'}: {cause}. See the examples in {CONF / key}.")


def presets_of(key: str) -> dict[str, Path]:
    return {path.stem: path for path in sorted((CONF / key).glob("*.yaml"))}


def _find(key: str, value: str) -> Path:
    presets, path = presets_of(key), user_path(value)
    if os.path.isfile(path):  # noqa: PTH113 (Path's raises on a long name)
        return path
    if (name := value.removeprefix(f"conf/{key}/").removesuffix(".yaml").lower()) not in presets:
        raise UserError(f"{key}={value} is neither a file nor a preset. The presets are {', '.join(presets)}.")
    return presets[name]


def _parse(named: str, path: Path) -> Any:
    try:
        if path.stat().st_size > _LARGEST:
            raise UserError(f"{named} is over the limit of {_LARGEST >> 20} MiB. Check the path.")
        document = yaml.load(path.read_bytes(), _Loader)
    except (OSError, ValueError, yaml.YAMLError, RecursionError) as error:
        unseen = ", and look there for a tab or a no-break space" if isinstance(error, ScannerError) else ""
        raise UserError(f"Cannot read {named} as YAML: {' '.join(str(error).split())}. Correct it{unseen}.") from error
    if document is None:
        raise UserError(f"{named} is empty. Check the path.")
    return document
