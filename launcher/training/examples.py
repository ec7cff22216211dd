"""From rows to tokens, with the places that the loss is taken on."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from pydantic import TypeAdapter, ValidationError

from launcher.batch.prompts import Prompt
from launcher.engine.runtime import Runtime
from launcher.text.dialect import Dialect, Turn
from launcher.text.messages import ROLES
from launcher.training.forms import form_of
from models.errors import BadModelFile, UserError
from parallel.training.messages import Example

log = logging.getLogger(__name__)

_TOOL_ROLES = ("function", "ipython", "observation")
_ANSWER_ROLES = ("model", "gpt", "bot", "chatbot", "ai")  # other names for the assistant, which a template may know
_WEIGHT = TypeAdapter(bool)
_ROWS_NAMED = 5


class Encoder:
    def __init__(self, runtime: Runtime, max_length: int) -> None:
        self._runtime, self._tokenizer, family = runtime, runtime.tokenizer, runtime.family
        self._longest = min(max_length, family.context)
        eos = family.header.metadata.get("tokenizer.ggml.eos_token_id", int, None)
        self._end = [] if eos is None else [eos]
        self._dialect = Dialect(self._tokenizer)
        self._warned: set[str] = set()

    def encode(self, rows: Iterable[Any]) -> list[list[Example]]:
        """The examples of each row. A row has none if nothing to learn is left within the length."""
        encoded, cut = [], 0
        forms: dict[str, list[int]] = defaultdict(list)
        warnings: dict[str, list[int]] = defaultdict(list)
        for number, given in enumerate(rows, 1):
            notes: set[str] = set()
            try:
                form, row = form_of(given, notes)
                examples = self._examples(form, row, notes)
            except BadModelFile:
                raise
            except UserError as error:
                raise UserError(f"Row {number}: {error}") from None
            cut += any(len(example.tokens) > self._longest for example in examples)
            kept = (
                Example(e.tokens[: self._longest], [t for t in e.targets if 0 < t < self._longest]) for e in examples
            )
            encoded.append([example for example in kept if example.targets])
            if not encoded[-1]:
                notes.add(f"Left out, with no token to learn among the first {self._longest}.")
            forms[form].append(number)
            for note in sorted(notes):
                warnings[note].append(number)
        for prompt, answer in (("prompt", "completion"), ("prompt_ids", "token_ids")):
            if prompt in forms and answer in forms:
                warning = f"The {prompt} itself is learned, for want of the {answer} that other rows have."
                warnings[warning] = forms[prompt]
        if any(encoded):  # else the caller refuses them all
            self._warn(warnings)
        if cut:
            log.warning("%d row(s) are cut to %d tokens. finetune.max_length sets that.", cut, self._longest)
        return encoded

    def _warn(self, warnings: dict[str, list[int]]) -> None:
        for warning, numbers in warnings.items():
            if warning not in self._warned:
                self._warned.add(warning)
                more = f" and {len(numbers) - _ROWS_NAMED} more" * (len(numbers) > _ROWS_NAMED)
                named = ", ".join(map(str, numbers[:_ROWS_NAMED]))
                log.warning("Row%s %s%s: %s", "s" * (len(numbers) > 1), named, more, warning)

    def _examples(self, form: str, row: dict[str, Any], notes: set[str]) -> list[Example]:
        """`notes` gains what the user should hear about the row."""
        match form:
            case "token_ids":
                if "prompt_ids" not in row:
                    raise UserError("It has token_ids but no prompt_ids. Give both, as task=generate writes them.")
                return [_continued(self._ids(row["prompt_ids"]), self._ids(row["token_ids"]))]
            case "prompt_ids":
                return [_continued([], self._ids(row[form]))]
            case "messages":
                return self._turns(*self._conversation(row[form], notes), row["tools"])
        for key, value in row.items():
            if not isinstance(value, str):
                raise UserError(f"Its {key} is not a string. Make it one, or use messages.")
            if not value.strip():
                notes.add(f"The {key} is empty.")
        prompt = row["prompt"] if form == "completion" else ""
        tokens = self._tokenizer.encode_rendered(prompt + row[form])
        tokens += self._end if tokens[-1:] != self._end else []
        start = _common_length(self._tokenizer.encode_rendered(prompt), tokens)
        return [Example(tokens, list(range(start, len(tokens))))]

    def _ids(self, ids: Any) -> list[int]:
        [(_, tokens, error)] = self._runtime.tokenized([_checked({"prompt_ids": ids})])
        if error is not None:
            raise UserError(error)
        return tokens

    def _conversation(self, given: Any, notes: set[str]) -> tuple[list[Turn], list[int]]:
        """The messages, and the places of the answers to learn."""
        messages, answers = _checked({"messages": given}).messages or [], []
        for index, (message, written) in enumerate(zip(messages, given, strict=True)):
            role, weight, calls = message["role"], _weight(message.pop("weight", None)), message.get("tool_calls", [])
            if role not in (*ROLES, *_TOOL_ROLES) and (role.lower() in _ANSWER_ROLES or not self._dialect.names(role)):
                raise UserError(f"It has the role {role!r}, which may or may not be learned. Use {', '.join(ROLES)}.")
            if role != "assistant":
                if weight:
                    notes.add(f"The weight of a {role} message is ignored. Only the assistant's answers are learned.")
            elif weight is False:
                continue
            elif not index:
                notes.add("The assistant's first message answers nothing, and is not learned.")
            elif written.get("content") is None and not calls:
                raise UserError('An answer has no content. Give it one, or "weight": 0.')
            elif len(calls) > 1 and self._dialect.tools and self._dialect.tools.between is None:
                raise UserError("An answer has several tool_calls, and this model makes one a turn. Split it.")
            else:
                answers.append(index)
                if not (message["content"].strip() or calls):
                    notes.add("An answer is empty.")
        if not answers:
            raise UserError("Its messages have no answer of the assistant, which is what is learned. Add one.")
        if messages[-1]["role"] != "assistant":
            notes.add("The messages after the last answer are not learned.")
        return messages, answers

    def _turns(self, messages: list[Turn], answers: list[int], tools: Any) -> list[Example]:
        """Each answer up to its end token, after the prompt that it would be generated from.

        A conversation is one example, unless the template rewrites earlier turns, as by dropping their reasoning.
        """
        examples: list[Example] = []
        for index in answers:
            tokens = self._chat(messages[: index + 1], tools, add_generation_prompt=False)
            start = _common_length(self._chat(messages[:index], tools), tokens)
            ends = (at + 1 for at in range(start, len(tokens)) if tokens[at] in self._tokenizer.end_ids)
            tokens = tokens[: next(ends, None)]
            extends = examples and _common_length(examples[-1].tokens, tokens[:start]) == len(examples[-1].tokens)
            examples.append(Example(tokens, [*(examples.pop().targets if extends else []), *range(start, len(tokens))]))
            if len(tokens) > self._longest:
                break
        return examples

    def _chat(self, messages: list[Turn], tools: Any, **options: Any) -> list[int]:
        """The conversation's tokens, as the server would make them."""
        try:
            if tools and self._dialect.tools is None:
                raise UserError(
                    "It has tools, and this model's chat template has no known form for them. Leave them out."
                )
            return self._dialect.prompt(messages, tools or [], options)
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise UserError(f"Its tools cannot be read ({error!r}). Give them in OpenAI's form.") from None


def _weight(weight: Any) -> bool | None:
    """Whether a message is to be learned, if it says."""
    try:
        return None if weight is None else _WEIGHT.validate_python(weight)
    except ValidationError:
        raise UserError(f"A message has the weight {weight!r}. Use 1 to learn it, or 0 not to.") from None


def _checked(row: dict[str, Any]) -> Prompt:
    prompt = Prompt.from_row(row, 0)
    if prompt.error is not None:
        raise UserError(prompt.error)
    return prompt


def _continued(given: list[int], learned: list[int]) -> Example:
    return Example(given + learned, list(range(len(given), len(given) + len(learned))))


def _common_length(first: Sequence[int], second: Sequence[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((at for at, (one, other) in pairs if one != other), min(len(first), len(second)))


def by_token(rows: Iterable[list[Example]]) -> list[Example]:
    """Weights the examples so that the loss is the mean over all their target tokens."""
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
