"""Declaring a key: its default, its limits, its line in `--help`, and how the command line takes its value."""

from collections.abc import Sequence
from dataclasses import field
from enum import Enum, auto
from typing import Any


class Form(Enum):
    """What a key's value is. A key with no form follows Hydra's grammar, which refuses many texts and paths."""

    TEXT = auto()
    TEXTS = auto()  # a list, or one text in its place
    PATH = auto()  # to read
    OUTPUT = auto()  # a path to write
    PRESET_OR_FILE = auto()  # the key is also the name of a folder of conf/


def key(default: Any, description: str, form: Form | None = None, **limits: Any) -> Any:
    """`limits` are arguments of pydantic's `Field`."""
    metadata = {"description": description, "form": form, **limits}
    if isinstance(default, list | dict):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)


def one_of(*choices: str, description: str = "") -> Any:
    return key(choices[0], description or in_words(choices), pattern=f"^({'|'.join(choices)})$")


def in_words(choices: Sequence[str]) -> str:
    return ", ".join(choices[:-1]) + f" or {choices[-1]}"
