"""One input row: checked, and turned into tokens. A bad row carries its error and does not stop the others."""

import json
import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, StrictInt, ValidationError, field_validator

from models.errors import BadModelFile, UserError

if TYPE_CHECKING:  # --help imports this file, and needs no tokenizer
    from launcher.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_ROLES = {"system", "developer", "user", "assistant", "tool"}


class _Message(BaseModel):
    model_config = ConfigDict(extra="allow")
    role: str
    content: str = ""  # a tool call has none

    @field_validator("content", mode="before")
    @classmethod
    def _join_parts(cls, content: Any) -> Any:
        """OpenAI's other spellings: null beside a tool call, or a list of text parts."""
        if isinstance(content, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
            return "".join(part["text"] for part in content)
        return "" if content is None else content


class _Row(BaseModel):
    prompt: str | None = None
    messages: list[_Message] | None = None
    prompt_ids: list[StrictInt] | None = None

    @field_validator("prompt_ids", mode="before")
    @classmethod
    def _from_array(cls, ids: Any) -> Any:
        return ids.tolist() if hasattr(ids, "tolist") else ids


@dataclass(frozen=True)
class Prompt:
    id: Any
    text: str | None = None
    templated: bool = False  # `text` is a user's turn, where the file has a chat template
    messages: list[dict[str, Any]] | None = None
    ids: list[int] | None = None
    error: str | None = None

    @classmethod
    def from_row(cls, row: Any, index: int) -> Self:
        if not isinstance(row, dict):
            return cls(index, error='A row must be an object, such as {"prompt": "Hello"}.')
        id = index if row.get("id") is None else row["id"]
        try:
            json.dumps(id, allow_nan=False)
        except (TypeError, ValueError):
            return cls(index, error=f"The id {id!r} cannot be written as JSON. Make it a text.")
        try:
            given = _Row.model_validate(row).model_dump()
        except ValidationError as failure:
            error = failure.errors()[0]
            return cls(id, error=f"{'.'.join(map(str, error['loc']))} is not valid. {error['msg']}.")
        if sum(value is not None for value in given.values()) != 1:
            return cls(id, error="A row must have exactly one of prompt, messages and prompt_ids.")
        if given["messages"] == []:
            return cls(id, error="messages is empty. Give at least one.")
        if any(not {"content", "tool_calls"} & set(message) for message in row.get("messages") or []):
            return cls(id, error="A message has no content. Give it one.")
        return cls(id, given["prompt"], messages=given["messages"], ids=given["prompt_ids"])

    def encode(self, tokenizer: "Tokenizer") -> list[int]:
        if self.messages is not None:
            return tokenizer.encode_chat(self.messages)
        if self.text is None:
            return self.ids or []
        if self.templated and tokenizer.has_chat_template:
            return tokenizer.encode_chat([{"role": "user", "content": self.text}])
        return tokenizer.encode(self.text)


def prompts_from(rows: Iterable[Any]) -> Iterator[Prompt]:
    """A row may be a `Prompt` already. Each kind of oddity is told once."""
    told: set[str] = set()
    for index, row in enumerate(rows):
        prompt = row if isinstance(row, Prompt) else Prompt.from_row(row, index)
        oddities = {
            "Row %r has the field %r. Extra fields are ignored.": (
                [key for key in row if key != "id" and key not in _Row.model_fields] if isinstance(row, dict) else []
            ),
            "Row %r has the unusual role %r, which goes to the chat template as it is.": [
                message["role"] for message in prompt.messages or [] if message["role"] not in _ROLES
            ],
        }
        for warning, found in oddities.items():
            if found and warning not in told:
                told.add(warning)
                log.warning(warning, prompt.id, found[0])
        yield prompt


class Tokenized(NamedTuple):
    id: Any
    prompt_ids: list[int]
    error: str | None

    def row(self, **results: Any) -> dict[str, Any]:
        """The output row, which has either the results or the error."""
        return {"id": self.id, "prompt_ids": self.prompt_ids, **({"error": self.error} if self.error else results)}


def tokenized(prompts: Iterable[Prompt], tokenizer: "Tokenizer", vocabulary: int) -> Iterator[Tokenized]:
    for prompt in prompts:
        try:
            ids, error = prompt.encode(tokenizer), prompt.error
        except BadModelFile:
            raise
        except UserError as failure:
            ids, error = [], str(failure)
        if (bad := next((token for token in ids if not 0 <= token < vocabulary), None)) is not None:
            error = f"The token id {bad} is out of range. This model's are 0 to {vocabulary - 1}."
        yield Tokenized(prompt.id, ids, error)
