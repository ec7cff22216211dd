"""One input row: checked, and turned into tokens. A bad row carries its error and does not stop the others."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from pydantic import BaseModel, StrictInt, ValidationError, field_validator

from launcher.text.messages import Message
from models.errors import BadModelFile, UserError

if TYPE_CHECKING:  # --help imports this file, and needs no tokenizer
    from launcher.text.dialect import Dialect
    from launcher.text.tokenizer import Tokenizer

PROMPT_FIELDS = ("prompt", "messages", "prompt_ids")


class _Row(BaseModel):
    prompt: str | None = None
    messages: list[Message] | None = None
    prompt_ids: list[StrictInt] | None = None

    @field_validator("prompt_ids", mode="before")
    @classmethod
    def _from_array(cls, ids: Any) -> Any:
        return ids.tolist() if hasattr(ids, "tolist") else ids


@dataclass(frozen=True)
class Prompt:
    """One input row. It has one of `text`, `messages`, `ids` and `url`, or else an `error`."""

    id: Any
    text: str | None = None
    templated: bool | None = None  # whether `text` is a user's turn; None for a row's own raw prompt
    messages: list[dict[str, Any]] | None = None
    ids: list[int] | None = None
    error: str | None = None
    number: int = 0  # its place in the whole input, which its seed comes from
    settings: dict[str, Any] = field(default_factory=dict)  # its own, as a request has them; not yet checked
    input: dict[str, Any] | None = None  # the columns that come back with its answer
    url: str | None = None  # in OpenAI's Batch format, where `id` is the custom_id and `settings` the whole body

    @classmethod
    def from_row(cls, row: Any, index: int) -> Self:
        if not isinstance(row, dict):
            return cls(index, error='A row must be an object, such as {"prompt": "Hello"}.')
        id = index if row.get("id") is None else row["id"]
        try:
            json.dumps(id, allow_nan=False)
        except (TypeError, ValueError):
            return cls(index, error=f"The id {id!r} cannot be written as JSON. Make it a text.")
        if _is_conversation(row.get("prompt")) and row.get("messages") is None:  # as TRL has it
            row = {**row, "prompt": None, "messages": row["prompt"]}
        try:
            given = _Row.model_validate(row)
        except ValidationError as failure:
            error = failure.errors()[0]
            problem = error["msg"].removeprefix("Value error, ")
            return cls(id, error=f"{'.'.join(map(str, error['loc']))} is not valid. {problem}.")
        if sum(value is not None for _, value in given) != 1:
            return cls(id, error="A row must have exactly one of prompt, messages and prompt_ids.")
        if given.messages == []:
            return cls(id, error="messages is empty. Give at least one.")
        messages = [message.for_template() for message in given.messages or []]
        return cls(id, given.prompt, messages=messages or None, ids=given.prompt_ids)

    def encode(self, tokenizer: "Tokenizer", dialect: "Dialect", context: int | None = None) -> list[int]:
        if (messages := self.conversation(tokenizer)) is not None:
            return dialect.prompt(messages, [], {}, context)
        return self.ids or [] if self.text is None else tokenizer.encode(self.text, context=context)

    def conversation(self, tokenizer: "Tokenizer") -> list[dict[str, Any]] | None:
        """The messages for the chat template, or None for raw text and token ids."""
        if self.text is not None and self.templated and tokenizer.has_chat_template:
            return [{"role": "user", "content": self.text}]
        return self.messages

    def output(self, row: dict[str, Any]) -> dict[str, Any]:
        """The output row, from its results or its error."""
        if self.url is None:
            return row if self.input is None else row | {"input": self.input}
        id = f"batch_req_{self.number}"
        if row.get("error") is not None:
            error = {"code": "invalid_request", "message": row["error"]}
            return {"id": id, "custom_id": self.id, "response": None, "error": error}
        response = {"status_code": 200, "request_id": id, "body": row}
        return {"id": id, "custom_id": self.id, "response": response, "error": None}

    def is_answered_by(self, row: dict[str, Any]) -> bool:
        if "custom_id" in row:
            return row["custom_id"] == self.id and "response" in row
        # Before the Batch format was known, such a row failed under its number.
        return row.get("id") == (self.id if self.url is None else self.number) and "prompt_ids" in row


def _is_conversation(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


class Tokenized(NamedTuple):
    id: Any
    prompt_ids: list[int]
    error: str | None

    def row(self, **results: Any) -> dict[str, Any]:
        """The output row, which has either the results or the error."""
        return {"id": self.id, "prompt_ids": self.prompt_ids, **({"error": self.error} if self.error else results)}


def tokenized(
    prompts: Iterable[Prompt], tokenizer: "Tokenizer", vocabulary: int, context: int | None = None
) -> Iterator[Tokenized]:
    from launcher.text.dialect import Dialect

    dialect = Dialect(tokenizer)
    for prompt in prompts:
        try:
            ids, error = prompt.encode(tokenizer, dialect, context), prompt.error
        except BadModelFile:
            raise
        except UserError as failure:
            ids, error = [], str(failure)
        if (bad := next((token for token in ids if not 0 <= token < vocabulary), None)) is not None:
            error = f"The token id {bad} is out of range. This model's are 0 to {vocabulary - 1}."
        yield Tokenized(prompt.id, ids, error)
