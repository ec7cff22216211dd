"""From rows to tokens, with the places that the loss is taken on."""

import copy
import json
import logging
from collections.abc import Iterable, Sequence
from typing import Any

from launcher.engine.runtime import Runtime
from launcher.rows.prompts import Prompt
from launcher.text.dialect import Dialect
from models.errors import BadModelFile, UserError
from parallel.training.messages import Example

log = logging.getLogger(__name__)

# The fields that go together. Data sets often repeat a part of a row as its prompt, so the fullest form comes first.
_FORMS = ("token_ids",), ("messages", "tools"), ("completion", "prompt"), ("text",), ("prompt",), ("prompt_ids",)
_REMEDY = 'Write {"text": "..."} or {"messages": [...]}.'


class Encoder:
    def __init__(self, runtime: Runtime, max_length: int) -> None:
        self._runtime, self._tokenizer, family = runtime, runtime.tokenizer, runtime.loaded.family
        self._longest = min(max_length, family.context)
        eos = family.header.metadata.get("tokenizer.ggml.eos_token_id", int, None)
        self._end = [] if eos is None else [eos]
        self._dialect, self._told = Dialect(self._tokenizer), False

    def encode(self, rows: Iterable[Any]) -> list[list[Example]]:
        """The examples of each row. A row has none if nothing to learn is left within the length."""
        encoded, cut = [], 0
        for number, row in enumerate(rows, 1):
            try:
                examples = self._examples(row)
            except BadModelFile:
                raise
            except UserError as error:
                raise UserError(f"Row {number}: {error}") from None
            cut += any(len(example.tokens) > self._longest for example in examples)
            kept = (
                Example(e.tokens[: self._longest], [t for t in e.targets if 0 < t < self._longest]) for e in examples
            )
            encoded.append([example for example in kept if example.targets])
        if cut:
            log.warning("%d row(s) are cut to %d tokens. finetune.max_length sets that.", cut, self._longest)
        return encoded

    def _examples(self, row: Any) -> list[Example]:
        row = {"text": row} if isinstance(row, str) else row
        if not isinstance(row, dict):
            raise UserError(f"It is not an object. {_REMEDY}")
        row = {key: value for key, value in row.items() if value is not None}  # a table's empty cells
        if "error" in row and "prompt_ids" in row:
            raise UserError(f"Its generation failed, so leave it out. {row['error']}")
        if not (form := next((keys for keys in _FORMS if keys[0] in row), None)):
            raise UserError(f"It has nothing to learn from. {_REMEDY}")
        if "token_ids" in row:  # a generation's output
            if "prompt_ids" not in row:
                raise UserError("It has token_ids but no prompt_ids. Give both, as task=generate writes them.")
            return [_continued(self._ids(row["prompt_ids"]), self._ids(row["token_ids"]))]
        if not self._told and (unused := [key for key in row if key not in (*form, "id")]):
            self._told = True
            log.warning("Rows are learned from their %s. Fields such as %r are ignored.", form[0], unused[0])
        row = {key: row[key] for key in form if key in row}
        if not isinstance(row.get("text", ""), str):
            raise UserError("Its text is not a string. Make it one, or use messages.")
        prompt = _checked({"prompt": row["text"]} if "text" in row else row)
        if prompt.messages is not None:
            return self._turns(prompt.messages, row.get("tools") or [])
        if prompt.text is None:
            return [_continued([], self._ids(prompt.ids))]
        if (completion := row.get("completion")) is None:
            return [_continued([], self._text(prompt.text))]
        if not isinstance(completion, str):
            raise UserError("Its completion is not a text. Make it one, or use messages.")
        tokens = self._text(prompt.text + completion)
        return [Example(tokens, list(range(_shared(self._tokenizer.encode(prompt.text), tokens), len(tokens))))]

    def _text(self, text: str) -> list[int]:
        tokens = self._tokenizer.encode(text)
        return tokens if tokens[-1:] == self._end else tokens + self._end

    def _ids(self, ids: Any) -> list[int]:
        [(_, tokens, error)] = self._runtime.tokenized([_checked({"prompt_ids": ids})])
        if error is not None:
            raise UserError(error)
        return tokens

    def _turns(self, messages: list[dict[str, Any]], tools: Any) -> list[Example]:
        """Each answer up to its end token, after the prompt that it would be generated from.

        A conversation is one example, unless the template rewrites earlier turns, as by dropping their reasoning.
        """
        examples: list[Example] = []
        for index, message in enumerate(messages):
            if message["role"] != "assistant" or not index or message.get("weight") == 0:
                continue
            tokens = self._chat(messages[: index + 1], tools, add_generation_prompt=False)
            start = _shared(self._chat(messages[:index], tools), tokens)
            ends = (at + 1 for at in range(start, len(tokens)) if tokens[at] in self._tokenizer.end_ids)
            tokens = tokens[: next(ends, None)]
            extends = examples and _shared(examples[-1].tokens, tokens[:start]) == len(examples[-1].tokens)
            examples.append(Example(tokens, [*(examples.pop().targets if extends else []), *range(start, len(tokens))]))
            if len(tokens) > self._longest:
                break
        if not examples:
            raise UserError("Its messages have no answer of the assistant, which is what is learned. Add one.")
        return examples

    def _chat(self, messages: list[dict[str, Any]], tools: Any, **options: Any) -> list[int]:
        """As the server would write it."""
        if tools and self._dialect.tools is None:
            raise UserError("It has tools, and this model's chat template has no known form for them. Leave them out.")
        try:
            tools = json.loads(tools) if isinstance(tools, str) else tools
            return self._dialect.prompt(list(map(_with_written_calls, messages)), tools, options)
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise UserError(
                f"Its tools or tool_calls cannot be read ({error!r}). Give them in OpenAI's form."
            ) from None


def _with_written_calls(message: dict[str, Any]) -> dict[str, Any]:
    """transformers has a call's arguments as an object, and OpenAI as its JSON."""
    calls = copy.deepcopy(message.get("tool_calls") or [])
    for function in (call["function"] for call in calls):
        if not isinstance(function["arguments"], str):
            function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
    return {key: value for key, value in (message | {"tool_calls": calls or None}).items() if value is not None}


def _checked(row: dict[str, Any]) -> Prompt:
    prompt = Prompt.from_row(row, 0)
    if prompt.error is not None:
        raise UserError(prompt.error)
    return prompt


def _continued(given: list[int], learned: list[int]) -> Example:
    return Example(given + learned, list(range(len(given), len(given) + len(learned))))


def _shared(first: Sequence[int], second: Sequence[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((at for at, (one, other) in pairs if one != other), min(len(first), len(second)))


def by_token(rows: Iterable[list[Example]]) -> list[Example]:
    """The loss is the mean over all their targets."""
    examples = [example for row in rows for example in row]
    count = sum(len(example.targets) for example in examples)
    return [example._replace(share=1 / count) for example in examples]


def by_answer(rows: Sequence[list[Example]], advantages: Sequence[float]) -> list[Example]:
    """As in GRPO: the mean over the rows of the mean over each one's targets."""
    return [
        example._replace(share=example.share / len(rows), advantage=advantage)
        for row, advantage in zip(rows, advantages, strict=True)
        for example in by_token([row])
    ]
