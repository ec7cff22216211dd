"""A sequence while it runs: what it wants from the model at each position, and the output row that it becomes."""

import hashlib
import math
import sys
import threading
from array import array
from collections.abc import Callable, Hashable
from itertools import takewhile
from typing import Any, Literal, NamedTuple

import numpy as np

from launcher.batch.prompts import Tokenized
from launcher.engine.adapters import BASE, Adapter
from launcher.engine.grammar import Grammar
from launcher.settings import Sampling
from launcher.text.stream import TextStream
from launcher.text.tokenizer import Tokenizer
from models.state.paged import PAGE
from parallel.worker.step import NEVER, SAMPLE, Likeliest, SamplingParams, pack_mask

Pooling = Literal["last", "mean", "first"]

_MOST_VALUES = 1 << 23  # of the log-probabilities that one step brings back


def derive(*parts: int) -> int:
    """A 63-bit seed that differs whenever one of `parts` does."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little") >> 1


class Sequence:
    """The part that the scheduler sees. A plain one has failed before scheduling, and only carries its error."""

    has_answer = False  # a later prompt may carry on from its own
    has_mask = False  # rank 0 must know each token before it can schedule the next
    decodes_until = 0  # if it reads the tokens that it samples, the position past the last such
    most_rows = sys.maxsize  # of results in one step

    def __init__(self, id: Any, prompt_ids: list[int], error: str | None = None, adapter: Adapter = BASE) -> None:
        self.id, self.prompt_ids, self.error, self.adapter = id, prompt_ids, error, adapter
        self.prompt_end = len(adapter.lead) + len(prompt_ids)
        self.finished = True
        self.tokens: list[int] = []  # those known so far that the model has to read, the adapter's lead first
        self.next_result = 0  # the position whose result it needs next; it then needs one at each that follows
        # The scheduler's:
        self.request: Hashable = None
        self.streaming = False  # someone waits for each of its tokens
        self.slot = -1
        self.draft: list[int] = []  # a guess at the next tokens, while a step checks it
        self.proposal: list[int] = []  # the prediction block's, after the latest token
        self.expanded_end: int | None = None  # see `ChunkingPolicy`
        self.was_preempted = False
        self.cached_tokens = 0  # of the prompt, which it did not have to compute
        self._digests: list[bytes] = []

    @property
    def is_running(self) -> bool:
        return self.slot >= 0

    @property
    def settled(self) -> int:
        """How many of `tokens` will never change."""
        return len(self.tokens)

    def page_name(self, index: int) -> bytes:
        """A digest of the adapter and the tokens up to a page's end. No one can find two prefixes with the same."""
        digests, end = self._digests, self.expanded_end
        while len(digests) <= index:
            before = digests[-1] if digests else self.adapter.index.to_bytes(32)
            own = array("q", self.tokens[len(digests) * PAGE : (len(digests) + 1) * PAGE])
            digests.append(hashlib.sha256(before + own.tobytes()).digest())
        # What a page holds also depends on where, before it, latent attention changed its form.
        return digests[index] if end is None or index * PAGE < end else digests[index] + end.to_bytes(8)

    def params(self) -> SamplingParams:
        return SamplingParams()

    def given(self, position: int) -> int:
        """The token to score after `position`: the prompt's next, while there is one."""
        return self.prompt_ids[position + 1 - len(self.adapter.lead)] if position + 1 < self.prompt_end else SAMPLE

    def mask(self, position: int) -> str:
        """The tokens allowed after `position`. Past the end of `tokens`, it takes `draft` to be right."""
        return ""

    def usable(self, draft: list[int]) -> list[int]:
        """The start of `draft` that is worth checking."""
        return []

    def accept(self, token: int, logprob: float, detail: Any) -> None:
        """Take the result at `next_result`. `detail` is the likeliest tokens or the vector, if it asked for them."""
        raise NotImplementedError

    def fail(self, error: str) -> None:
        self.error, self.finished = error, True

    def row(self) -> dict[str, Any]:
        return Tokenized(self.id, self.prompt_ids, self.error).row(**self._results())

    def _results(self) -> dict[str, Any]:
        return {}


class Scoring(Sequence):
    def __init__(
        self,
        id: Any,
        prompt_ids: list[int],
        adapter: Adapter = BASE,
        first: int = 1,
        on_logprobs: Callable[[int, np.ndarray], object] | None = None,
    ) -> None:
        """It scores the tokens from index `first` on. `on_logprobs` gets each index, and its whole distribution."""
        super().__init__(id, prompt_ids, adapter=adapter)
        self.tokens, self.next_result = [*adapter.lead, *prompt_ids[:-1]], len(adapter.lead) + first - 1
        self.finished = len(prompt_ids) <= first
        self.logprobs: list[float] = []
        self._first, self._on_logprobs = first, on_logprobs
        if on_logprobs is not None:
            self.most_rows = 1  # until the first result tells their size

    def params(self) -> SamplingParams:
        return SamplingParams(vector=None if self._on_logprobs is None else "logprobs")

    def accept(self, token: int, logprob: float, detail: Any) -> None:
        if self._on_logprobs is not None:
            self.most_rows = max(1, _MOST_VALUES // len(detail))
            self._on_logprobs(self._first + len(self.logprobs), detail)
        self.logprobs.append(logprob)
        self.next_result += 1
        self.finished = self.next_result == len(self.tokens)

    def _results(self) -> dict[str, Any]:
        # The cap keeps the result a finite number, which is all that JSON has.
        perplexity = math.exp(min(709, -sum(self.logprobs) / len(self.logprobs))) if self.logprobs else None
        return {"logprobs": self.logprobs, "perplexity": perplexity}


class Embedding(Sequence):
    """Its result is the prompt's hidden states after the final norm, pooled."""

    def __init__(self, id: Any, prompt_ids: list[int], pooling: Pooling, adapter: Adapter = BASE) -> None:
        super().__init__(id, prompt_ids, adapter=adapter)
        # Attention is causal, so the first token's state depends on no other.
        self.tokens, self.finished = [*adapter.lead, *(prompt_ids[:1] if pooling == "first" else prompt_ids)], False
        self.next_result = len(adapter.lead) if pooling == "mean" else len(self.tokens) - 1
        self.pooled = np.zeros(0, np.float32)
        self._count, self._sum = len(self.tokens) - self.next_result, np.zeros(1)

    def params(self) -> SamplingParams:
        return SamplingParams(vector="hidden")

    def accept(self, token: int, logprob: float, detail: Any) -> None:
        self._sum = self._sum + detail
        self.next_result += 1
        if self.next_result == len(self.tokens):
            self.pooled, self.finished = (self._sum / self._count).astype(np.float32), True

    def _results(self) -> dict[str, Any]:
        return {"embedding": unit_length(self.pooled).tolist()}


def unit_length(vector: np.ndarray) -> np.ndarray:
    return (vector / (np.linalg.norm(vector.astype(np.float64)) or 1)).astype(np.float32)


class ReasoningBudget(NamedTuple):
    tokens: int
    ending: Callable[[list[int]], list[int]]  # from an answer of that many tokens, those that it must go on with


class Generation(Sequence):
    has_answer = True

    def __init__(
        self,
        id: Any,
        prompt_ids: list[int],
        sampling: Sampling,
        seed: int,
        tokenizer: Tokenizer,
        context: int,
        adapter: Adapter = BASE,
        top_logprobs: int = 0,
        score_prompt: bool = False,
        grammar: Grammar | None = None,
        budget: ReasoningBudget | None = None,
    ) -> None:
        super().__init__(id, prompt_ids, adapter=adapter)
        # These, and `pieces`, have one entry for each new token; `top_logprobs` only if any are asked for.
        self.token_ids: list[int] = []
        self.logprobs: list[float] = []
        self.top_logprobs: list[Likeliest] = []
        # And these for each token of the prompt but the first, if it is scored.
        self.prompt_logprobs: list[float] = []
        self.prompt_top_logprobs: list[Likeliest] = []
        self.finish_reason: str | None = None
        self.dead_end = False  # the error is its grammar's, and not the model's

        self._sampling, self._seed, self._listed = sampling, seed, top_logprobs
        self._tokens_left = min(context - self.prompt_end, sampling.max_tokens)
        self._unscored = len(prompt_ids) - 1 if score_prompt else 0
        model_ends = frozenset() if sampling.ignore_eos and grammar is None else tokenizer.end_ids
        self._end_ids = model_ends.union(sampling.stop_token_ids) if sampling.stop_token_ids else model_ends
        self._text = _Text(TextStream(tokenizer, sampling.stop), self._end_ids, sampling.min_tokens)
        self._grammar, self._budget = None if grammar is None else grammar.copy(), budget
        self._forced: list[int] = []  # the tokens that must come next
        self.has_mask = grammar is not None or budget is not None
        self._has_stop_strings, self._suppressed = bool(sampling.stop), tokenizer.suppressed_ids

        self.tokens = [*adapter.lead, *(prompt_ids if self._tokens_left else prompt_ids[:-1])]
        self.finished, self.next_result = False, self.prompt_end - 1 - self._unscored
        self.decodes_until = self.prompt_end + self._tokens_left - 1
        if not (self._tokens_left or self._unscored):
            self._end("length")

    @property
    def pieces(self) -> list[str]:
        """The text that each token made safe to show. Whoever asks, on any thread, does the detokenizing."""
        return self._text.pieces(self.token_ids, is_complete=self.finish_reason is not None)

    @property
    def stop_string(self) -> str | None:
        return self._text.stream.stop_string

    def params(self) -> SamplingParams:
        sampling = self._sampling
        return SamplingParams(
            *(self._seed, sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p, self._listed),
            repetition_penalty=sampling.repetition_penalty,
            presence_penalty=sampling.presence_penalty,
            frequency_penalty=sampling.frequency_penalty,
            logit_bias=[*sampling.logit_bias.items(), *((token, NEVER) for token in self._suppressed)],
            held_back=sorted(self._end_ids) if sampling.min_tokens else (),
            min_tokens=sampling.min_tokens,
            prompt_start=len(self.adapter.lead),
            prompt_end=self.prompt_end,
        )

    def mask(self, position: int) -> str:
        if self._forced:
            return pack_mask((1 << self._forced[0]).to_bytes(self._forced[0] // 8 + 1, "little"))
        if self._grammar is None or position + 1 < self.prompt_end:
            return ""
        return self._grammar.mask_after(self.draft[: position + 1 - len(self.tokens)])

    def usable(self, draft: list[int]) -> list[int]:
        free = (
            self._tokens_left
            if self._budget is None
            else min(self._tokens_left, self._budget.tokens - len(self.token_ids))
        )
        if self._forced or free < 1:
            return []
        draft = list(takewhile(lambda token: token not in self._end_ids, draft[: free - 1]))
        return draft if self._grammar is None else self._grammar.allowed_start(draft)

    def accept(self, token: int, logprob: float, detail: Any) -> None:
        self.next_result += 1
        if self._unscored:
            self._unscored -= 1
            self.prompt_logprobs.append(logprob)
            self.prompt_top_logprobs.append(detail or [])
        elif self._grammar is not None and (error := self._grammar.advance(token)):
            self.dead_end = True
            return self.fail(error)
        else:
            self._tokens_left -= 1
            self.tokens.append(token)
            self.token_ids.append(token)
            self.logprobs.append(logprob)
            if self._listed:
                self.top_logprobs.append(detail)
            if token in self._end_ids or (self._grammar is not None and self._grammar.is_over):
                return self._end("stop")
            if self._has_stop_strings and self._has_stopped(is_complete=not self._tokens_left):
                return self._end("stop")
            self._keep_to_budget()
        if not (self._tokens_left or self._unscored):
            self._end("length")

    def _keep_to_budget(self) -> None:
        del self._forced[:1]
        if self._budget is not None and len(self.token_ids) >= self._budget.tokens:
            ending = self._budget.ending(self.token_ids)
            if self._grammar is None or self._grammar.allowed_start(ending) == ending:  # not within a character
                self._forced, self._budget = ending, None

    def _has_stopped(self, is_complete: bool) -> bool:
        self._text.pieces(self.token_ids, is_complete)
        return self._text.stream.stopped

    def _end(self, reason: str) -> None:
        self.finish_reason, self.finished = reason, True

    def _results(self) -> dict[str, Any]:
        return {
            "token_ids": self.token_ids,
            "text": "".join(self.pieces),
            "logprobs": self.logprobs,
            "finish_reason": self.finish_reason,
        }


class _Text:
    """Detokenizes only when asked, and so outside the step unless there are stop strings."""

    def __init__(self, stream: TextStream, silent: frozenset[int], min_tokens: int) -> None:
        self.stream, self._silent, self._min_tokens = stream, silent, min_tokens
        self._pieces: list[str] = []
        self._is_flushed, self._lock = False, threading.Lock()

    def pieces(self, tokens: list[int], is_complete: bool) -> list[str]:
        with self._lock:
            pieces = self._pieces
            for token in tokens[len(pieces) :]:
                pieces.append(self.stream.push(token, token not in self._silent, len(pieces) >= self._min_tokens))
            if is_complete and pieces and not self._is_flushed:
                pieces[-1], self._is_flushed = pieces[-1] + self.stream.finish(), True
            return pieces
