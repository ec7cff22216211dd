"""Declaring a key: its default, its limits and its line in `--help`."""

from dataclasses import field
from typing import Any


def key(default: Any, description: str, **limits: Any) -> Any:
    return field(default=default, metadata={"description": description, **limits})


def one_of(*choices: str) -> Any:
    return key(choices[0], ", ".join(choices[:-1]) + f" or {choices[-1]}", pattern=f"^({'|'.join(choices)})$")
