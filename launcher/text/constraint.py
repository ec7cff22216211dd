"""Structured output and tool choice: what a caller allows an answer to be."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from models.errors import UserError


class BadField(UserError):
    """`field` is the argument or request field at fault, under its name in OpenAI's API."""

    def __init__(self, message: str, field: str) -> None:
        super().__init__(message)
        self.field = field


@dataclass(frozen=True)
class Constraint:
    """At most one of `schema`, `regex`, `choice` and `grammar` is given. It binds the content, not the reasoning."""

    tool_choice: Literal["none", "auto", "required"] = "auto"
    tool_names: Sequence[str] | None = None  # the tools that may be called, if not all
    parallel_tool_calls: bool = True
    schema: dict[str, Any] | None = None
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None  # GBNF or Lark
