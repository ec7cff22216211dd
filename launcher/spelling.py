"""The way back from a key's value to what a user would type for it."""

import json
import re
from typing import Any

from hydra.core.override_parser.types import Quote, QuotedString

from launcher.arguments import protect


def as_argument(key: str, value: Any) -> str:
    if key == "sampling.stop":
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, str) and (re.fullmatch(r"[a-z][\w./:-]*", value) or _is_taken_as_typed(key)):
        return value
    return _spelt(value)


def _is_taken_as_typed(key: str) -> bool:
    return not protect([f"{key}=a"])[0].endswith("=a")


def _spelt(value: Any) -> str:
    """In Hydra's grammar, where a backslash is itself unless a quote follows."""
    if isinstance(value, str):
        return QuotedString(value, Quote.double).with_quotes()
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_spelt(item)}" for key, item in value.items()) + "}"
    return f"[{','.join(map(_spelt, value))}]" if isinstance(value, list) else json.dumps(value)
