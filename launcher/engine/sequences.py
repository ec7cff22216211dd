"""A request while it runs: what it wants from the model at each position, and the output row that it becomes."""

import hashlib
import math
from typing import Any

from launcher.rows.prompts import Tokenized
from launcher.settings import Sampling
from launcher.text.stream import TextStream
from launcher.text.tokenizer import Tokenizer
from parallel.step import Choice, Draw


def derive(*parts: int) -> int:
    """A 63-bit seed that differs whenever one of `parts` does."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little") >> 1


class Sequence:
    """The part that the scheduler sees. By itself it is a row that cannot be run."""

    def __init__(self, id: Any, prompt_ids: list[int], error: str | None = None) -> None:
        self.id, self.prompt_ids, self.error = id, prompt_ids, error
        self.finished = True
        self.tokens: list[int] = []  # those known so far that the model has to read
        self.asked = 0  # positions before this need no logits, or have been asked for theirs
        self.computed = 0  # tokens in the cache, or on their way there
        self.pages: list[int] = []
        self.logprobs: list[float] = []

    def wanted(self, position: int) -> int | Draw:
        raise NotImplementedError

    def accept(self, choice: Choice) -> None:
        """Take the answer to the oldest `wanted` that has none yet."""
        if math.isfinite(choice.logprob):
            self.logprobs.append(choice.logprob)
        else:
            self.finished = True
            self.error = "The model's logits are not finite. Try dtype=float32; if that fails too, the file is damaged."

    def row(self) -> dict[str, Any]:
        return Tokenized(self.id, self.prompt_ids, self.error).row(**self._results())

    def _results(self) -> dict[str, Any]:
        return {}


class Scoring(Sequence):
    def __init__(self, id: Any, prompt_ids: list[int]) -> None:
        super().__init__(id, prompt_ids)
        self.tokens = prompt_ids[:-1]
        self.finished = not self.tokens

    def wanted(self, position: int) -> int:
        return self.prompt_ids[position + 1]

    def accept(self, choice: Choice) -> None:
        super().accept(choice)
        self.finished |= len(self.logprobs) == len(self.tokens)

    def _results(self) -> dict[str, Any]:
        # The cap keeps the result a finite number, which is all that JSON has.
        perplexity = math.exp(min(709, -sum(self.logprobs) / len(self.logprobs))) if self.logprobs else None
        return {"logprobs": self.logprobs, "perplexity": perplexity}


class Generation(Sequence):
    def __init__(
        self, id: Any, prompt_ids: list[int], sampling: Sampling, seed: int, tokenizer: Tokenizer, context: int
    ) -> None:
        super().__init__(id, prompt_ids)
        self.finished, self.tokens, self.asked = False, list(prompt_ids), len(prompt_ids) - 1
        self.pieces: list[str] = []  # of the text, as they become safe to show
        self.finish_reason: str | None = None
        self._sampling, self._seed = sampling, seed
        self._longest = min(context, len(prompt_ids) + sampling.max_tokens)
        self._end_ids = frozenset() if sampling.ignore_eos else tokenizer.end_ids
        self._text = TextStream(tokenizer, sampling.stop)

    def wanted(self, position: int) -> Draw:
        sampling = self._sampling
        return Draw(derive(self._seed, position), sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p)

    def accept(self, choice: Choice) -> None:
        super().accept(choice)
        if self.error is not None:
            return
        self.tokens.append(choice.token)
        ended = choice.token in self._end_ids
        if not ended:
            self.pieces.append(self._text.push(choice.token))
        if ended or self._text.stopped or len(self.tokens) == self._longest:
            self.pieces.append(self._text.finish())
            self.finished, self.finish_reason = True, "stop" if ended or self._text.stopped else "length"

    def _results(self) -> dict[str, Any]:
        return {
            "token_ids": self.tokens[len(self.prompt_ids) :],
            "text": "".join(self.pieces),
            "logprobs": self.logprobs,
            "finish_reason": self.finish_reason,
        }
