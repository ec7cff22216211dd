"""How the rows of one input become prompts: by their own fields, or through the `prompt=` template."""

import logging
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from functools import cache
from typing import Any

from launcher.batch.prompts import PROMPT_FIELDS, Prompt
from launcher.batch.records import Cells, Columns, Unreadable, column, with_own_fields
from launcher.batch.row_template import RowTemplate
from launcher.text.messages import ROLES
from models.errors import UserError

log = logging.getLogger(__name__)

_MOST_WARNINGS = 50  # since each row may have fields of other names
_TEXT_SETTINGS = ("model", "grammar", "guided_grammar", "guided_regex", "suffix", "reasoning_effort")


class RowParser:
    def __init__(
        self,
        settings: Collection[str] = (),
        template: str | None = None,
        system: str | None = None,
        templated: bool = True,
    ) -> None:
        """`settings` are the fields that the task lets a row set. `templated` puts a text through the chat template."""
        self._settings, self._system, self._templated = settings, system, templated
        self._templates = [] if template is None else [RowTemplate(template), RowTemplate(system or "")]
        self._warned: set[str] = set()
        if template is not None and not self.columns.names:
            raise UserError(
                "Beside input=, prompt= is a template, and this one names no column. Give either prompt= or input=, "
                "or name a column in single braces: prompt='Summarize: {text}'."
            )

    @property
    def columns(self) -> Columns:
        if not self._templates:
            remedy = "To make each row's message from its columns, add a template: prompt='Summarize: {COLUMN}'."
            return Columns(PROMPT_FIELDS, remedy, one_of=True, or_all_of=("custom_id", "body"))
        names = dict.fromkeys(name for template in self._templates for name in template.columns)
        return Columns(tuple(names), "Correct the template, or write braces that are text as {{ and }}.")

    def prompts(self, rows: Iterable[tuple[int, Any]]) -> Iterator[Prompt]:
        """From rows and their numbers in the input. Each warning is logged once, with the first row that causes it."""
        url = None
        for number, row in rows:
            warnings: list[str] = []
            prompt = replace(self._prompt(row, number, warnings), number=number)
            if url is not None and isinstance(row, Unreadable):  # its error takes the form of the rows around it
                prompt = replace(prompt, id=None, url=url)
            url = prompt.url
            for warning in warnings:
                if warning not in self._warned and len(self._warned) < _MOST_WARNINGS:
                    self._warned.add(warning)
                    log.warning("Row %r has %s.", prompt.id, warning)
            yield prompt

    def _prompt(self, row: Any, number: int, warnings: list[str]) -> Prompt:
        if isinstance(row, Unreadable):
            return Prompt(number, error=row.error)
        if isinstance(row, Prompt):
            return self._with_system(row, self._system, warnings)
        if not isinstance(row, dict):
            return Prompt.from_row(row, number)
        if self._templates:
            return self._filled(row, number, warnings)
        if "custom_id" in row and "body" in row:
            return self._from_openai(row, warnings)
        try:
            fields = self._fields(row)
        except UserError as error:
            return Prompt(number, error=str(error), input=row)
        prompt = Prompt.from_row(fields, number)
        known = [key for key in fields if key in self._settings and not _is_result(key, fields[key])]
        settings = {key: fields[key] for key in known if fields[key] is not None}
        unused = [key for key in fields if key not in ("id", *PROMPT_FIELDS, *known)]
        warnings += (f"the field {key!r}, which is only copied to the output" for key in unused)
        warnings += _odd_roles(fields.get("messages") or fields.get("prompt"), prompt)
        prompt = replace(prompt, settings=settings, input=dict(row) if unused or "model" in settings else None)
        return self._with_system(prompt, self._system, warnings)

    def _fields(self, row: dict[str, Any]) -> dict[str, Any]:
        if isinstance(row, Cells):
            return row.typed(*_typed_fields(tuple(self._settings)))
        return with_own_fields(row, PROMPT_FIELDS, json_fields=("messages", "prompt_ids"))

    def _filled(self, row: dict[str, Any], number: int, warnings: list[str]) -> Prompt:
        id = row.get(column("id", tuple(row)) or "id")
        try:
            text, system = (template.fill(row) for template in self._templates)
        except UserError as error:
            return Prompt(number if id in (None, "") else id, error=str(error), input=row)
        if not "".join(cell for template in self._templates for cell in template.cells(row).values()).strip():
            warnings.append("only empty cells for the template, as a row of totals or units has. It is run as it is")
        if not row.keys().isdisjoint(PROMPT_FIELDS):
            warnings += (f"{key}, which is no setting beside prompt=" for key in row if key in self._settings)
        prompt = Prompt.from_row({"id": None if id == "" else id, "prompt": text}, number)
        return self._with_system(replace(prompt, templated=self._templated, input=row), system or None, warnings)

    def _from_openai(self, row: dict[str, Any], warnings: list[str]) -> Prompt:
        """A line of OpenAI's Batch API, whose body is checked as the server would check it."""
        row = with_own_fields(row, (), json_fields=("body",))
        body = row["body"] if isinstance(row["body"], dict) else {}
        url = str(row.get("url") or ("/v1/completions" if "prompt" in body else "/v1/chat/completions"))
        url = url if url.startswith("/v1/") or not url.startswith("/") else f"/v1{url}"  # as Azure writes it
        error = None if body else "The body must be an object, as in a request."
        if not self._settings:
            error = "A row of OpenAI's Batch format is for task=generate. Give prompt, messages or prompt_ids."
        if self._system is not None:
            warnings.append("a request of its own, to which system= is not added")
        return Prompt(row["custom_id"], error=error, settings=body, url=url)

    def _with_system(self, prompt: Prompt, system: str | None, warnings: list[str]) -> Prompt:
        if system is None or prompt.error is not None:
            return prompt
        if prompt.ids is not None:
            return replace(prompt, error="system= cannot be added to prompt_ids. Give messages, or leave it out.")
        messages = prompt.messages or [{"role": "user", "content": prompt.text}]
        if messages[0]["role"] in ("system", "developer"):
            warnings.append("a system message of its own, which takes the place of system=")
            return prompt
        return replace(prompt, text=None, messages=[{"role": "system", "content": system}, *messages])


def _is_result(key: str, value: Any) -> bool:
    """Whether a field is a result rather than a setting, in an output row that is given as input."""
    return key in ("logprobs", "top_logprobs") and isinstance(value, list)


@cache
def _typed_fields(settings: tuple[str, ...]) -> tuple[list[str], list[str]]:
    """The columns of a table that are read as text, and as JSON."""
    texts = ["id", "prompt", *(name for name in settings if name in _TEXT_SETTINGS)]
    return texts, [name for name in (*PROMPT_FIELDS, *settings) if name not in texts]


def _odd_roles(written: Any, prompt: Prompt) -> Iterator[str]:
    for given, message in zip(written, prompt.messages, strict=False) if prompt.messages else ():
        if message["role"] not in ROLES:
            yield f"the unusual role {message['role']!r}, which goes to the chat template as it is"
        elif message["role"] != given["role"]:
            yield f"the role {given['role']!r}, which is read as {message['role']!r}"
