"""What the readers of the input formats share."""

import difflib
import re
import unicodedata
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from pydantic_core import from_json

from models.errors import UserError

LONGEST_ROW = 1 << 25  # characters
_COLUMNS_SHOWN = 20
_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")
_DECIMAL_COMMA = re.compile(r"-?(0,[0-9]+|[0-9],[0-9]{1,2})")  # but not 1,200


@dataclass(frozen=True)
class Unreadable:
    """Stands in for a row that could not be parsed. The rows around it are still good."""

    error: str


class Cells(dict[str, str]):
    """A row of a CSV or TSV file, in which numbers and lists are text too."""

    def typed(self, text_fields: Collection[str], json_fields: Collection[str]) -> dict[str, Any]:
        """The row as JSON would have it: these fields are renamed to our spelling and parsed, and null if empty."""
        keys = tuple(self)
        fields = {column(name, keys): name for name in (*text_fields, *json_fields)}
        row: dict[str, Any] = {}
        for key, cell in self.items():
            if (name := fields.get(key)) is None:
                row[key] = cell
            else:
                row[name] = None if not cell.strip() else (_text if name in text_fields else _value)(name, cell)
        return row


def with_own_fields(row: dict[str, Any], names: Collection[str], json_fields: Collection[str]) -> dict[str, Any]:
    """Mends a JSON or Parquet row from a spreadsheet: reads `Prompt` as `prompt`, and parses lists stored as text."""
    spelt = {column(name, tuple(row)): name for name in names} if row.keys().isdisjoint(names) else {}
    row = {spelt.get(key, key): value for key, value in row.items()}
    return row | {name: _value(name, row[name]) for name in json_fields if isinstance(row.get(name), str)}


def _text(name: str, cell: str) -> Any:
    """TRL's prompts and completions may be conversations."""
    if name not in ("prompt", "completion") or not _MESSAGES.match(cell):
        return cell
    if isinstance(messages := _value(name, cell), str):
        raise UserError(f"Its {name} holds messages that are not JSON. Write them with json.dumps, or save as Parquet.")
    return messages


def _value(name: str, cell: str) -> Any:
    """What is not JSON, or is ambiguous, stays text for the field's own check to refuse."""
    word = cell.strip()
    if name.endswith("tokens") and word.endswith(".000"):  # one, or a thousand
        return cell
    if _DECIMAL_COMMA.fullmatch(word):
        return float(word.replace(",", "."))
    try:
        return from_json(word.lower() if word in ("TRUE", "FALSE", "True", "False") else word, allow_inf_nan=False)
    except ValueError:
        return cell


@dataclass(frozen=True)
class Columns:
    """What the caller looks for in a row: all of `names`, or with `one_of` any of them."""

    names: tuple[str, ...]
    remedy: str
    one_of: bool = False
    or_all_of: tuple[str, ...] = ()  # which will do in their place
    or_text: bool = False  # a row may be a bare text

    def missing(self, found: Collection[str]) -> list[str]:
        keys = tuple(found)
        if self.or_all_of and all(name in keys for name in self.or_all_of):
            return []
        absent = [name for name in self.names if column(name, keys) is None]
        return [] if self.one_of and len(absent) < len(self.names) else absent

    def complaint(self, found: Collection[str]) -> str:
        missing = self.missing(found)
        close = [] if self.one_of else difflib.get_close_matches(missing[0], found, 1)
        has = f"Its columns are {_listed(found, ', ')}. " if found else ""
        guess = f"Did you mean {close[0]!r}? " if close else ""
        return f"has no column {_listed(missing, ' or ')}. {has}{guess}{self.remedy}"


def folded(name: str) -> str:
    """A column's name without differences of case, spacing, underscores or Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


@lru_cache(1024)
def column(name: str, keys: tuple[Any, ...]) -> str | None:
    """The key that `name` means: itself, or else the only one that is spelt alike."""
    alike = [key for key in keys if folded(str(key)) == folded(name)]
    return name if name in alike else alike[0] if len(alike) == 1 else None


def _listed(names: Iterable[str], between: str) -> str:
    shown = [repr(name[:40]) for name in names]
    return between.join(shown[:_COLUMNS_SHOWN] + ["..."] * (len(shown) > _COLUMNS_SHOWN))
