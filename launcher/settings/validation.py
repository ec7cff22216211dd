"""From plain values to settings, with errors that name the key."""

import difflib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import Field, fields, is_dataclass
from functools import cache
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from launcher.settings.config import Config
from launcher.settings.keys import Form, in_words
from models.errors import UserError

T = TypeVar("T")

# Building one takes longer than a short generation.
_adapter: Callable[[Any], TypeAdapter] = cache(TypeAdapter)


def leaves(settings: Any, prefix: str = "") -> Iterator[tuple[str, Any, Field[Any]]]:
    """The dotted name, value and declaration of each key."""
    for key in fields(settings):
        value = getattr(settings, key.name)
        if is_dataclass(value):
            yield from leaves(value, f"{prefix}{key.name}.")
        else:
            yield prefix + key.name, value, key


@cache
def keys_of(form: Form) -> tuple[str, ...]:
    return tuple(name for name, _, key in leaves(Config()) if key.metadata.get("form") is form)


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for key, value in tree.items():
        flat.update(flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value})
    return flat


def changed_keys(before: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, Any]:
    """Compares two runs' flat settings, before one resumes the other. Gives the earlier value of each that differs."""
    # An earlier release did not record the keys that it lacked, and behaved as their defaults do.
    defaults = {key: value for key, value, _ in leaves(Config())} | {"chat_template": None}  # recorded only if given
    earlier = {key: defaults.get(key) for key in now} | dict(before)
    return {key: value for key, value in earlier.items() if value != now.get(key)}


def unknown_key(key: str) -> UserError:
    names = [name for name, _, _ in leaves(Config()) if name != key]
    same_ending = [name for name in names if name.endswith("." + key.rpartition(".")[2])]
    close = same_ending or difflib.get_close_matches(key, names, 1)
    return UserError(f"Unknown key {key!r}. " + (f"Did you mean {close[0]}?" if close else "--help lists the keys."))


def validate(kind: type[T], values: Mapping[str, Any], prefix: str = "") -> T:
    try:
        return _adapter(kind).validate_python(values, extra="forbid")
    except ValidationError as failure:
        error = failure.errors()[0]
    key = prefix + ".".join(map(str, error["loc"]))
    if error["type"] == "unexpected_keyword_argument":
        raise unknown_key(key)
    if error["type"] == "string_pattern_mismatch":
        choices = in_words(error["ctx"]["pattern"].strip("^()$").split("|"))
        raise UserError(f"{key}={error['input']} is not known. Use {choices}.")
    raise UserError(f"{key}={error['input']!r} is not valid. {error['msg']}.")
