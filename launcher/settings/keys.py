"""Declaring a key: its default, its limits and its line in `--help`."""

from collections.abc import Sequence
from dataclasses import field
from typing import Any


def key(default: Any, description: str, **limits: Any) -> Any:
    metadata = {"description": description, **limits}
    if isinstance(default, list | dict):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)


def one_of(*choices: str, description: str = "") -> Any:
    return key(choices[0], description or in_words(choices), pattern=f"^({'|'.join(choices)})$")


def in_words(choices: Sequence[str]) -> str:
    return ", ".join(choices[:-1]) + f" or {choices[-1]}"
