"""A model loaded on its ranks, from a `Config`. The tasks and the Python API both run on this."""

import secrets
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from launcher.engine.loading import Loaded
from launcher.engine.loop import Loop
from launcher.engine.scheduler import Scheduler
from launcher.engine.sequences import Generation, Scoring, Sequence, derive
from launcher.rows.prompts import Prompt, Tokenized, tokenized
from launcher.settings import Config, Sampling
from models.errors import UserError


class Runtime:
    def __init__(self, config: Config) -> None:
        start = time.perf_counter()
        self.loaded = loaded = Loaded(config)
        self.pipeline, self.mapping, self.close = loaded.pipeline, loaded.job.mapping, loaded.close
        self.tokenizer, self.vocabulary, self.context = loaded.tokenizer, loaded.family.vocabulary, loaded.context
        limits = config.engine
        scheduler = Scheduler(loaded.pages, limits.max_batch_tokens, limits.max_seqs, self.pipeline.depth)
        self.loop = Loop(self.pipeline, scheduler)
        self._load_s = time.perf_counter() - start

    def tokenized(self, prompts: Iterable[Prompt]) -> Iterator[Tokenized]:
        return tokenized(prompts, self.tokenizer, self.vocabulary)

    def generations(self, prompts: Iterable[Prompt], sampling: Sampling) -> Iterator[Sequence]:
        seed = secrets.randbits(63) if sampling.seed is None else sampling.seed
        for index, (id, ids, error) in enumerate(self.tokenized(prompts)):
            if error := error or self._misfit(ids, room=1):
                yield Sequence(id, ids, error)
            else:
                # The zeros stand for the sample's index among n and a rollout's iteration.
                yield Generation(id, ids, sampling, derive(seed, index, 0, 0), self.tokenizer, self.context)

    def scorings(self, prompts: Iterable[Prompt]) -> Iterator[Sequence]:
        for id, ids, error in self.tokenized(prompts):
            error = error or self._misfit(ids, room=0)
            yield Sequence(id, ids, error) if error else Scoring(id, ids)

    def _misfit(self, ids: list[int], room: int) -> str | None:
        if not ids:
            return "The prompt is empty. Give at least one token."
        if len(ids) + room > self.context:
            return (
                f"The prompt has {len(ids)} tokens, too many for the context of {self.context}"
                f"{' and an answer' if room else ''}. Shorten it, or {self.loaded.more_context}."
            )
        return None

    def rows(self, sequences: Iterable[Sequence], would_wait: Callable[[], bool] = bool) -> Iterator[dict[str, Any]]:
        return (sequence.row() for sequence in self.loop.finish_in_order(sequences, would_wait))

    def stream(self, prompt: Prompt, sampling: Sampling) -> Iterator[str]:
        [generation] = self.generations([prompt], sampling)
        if isinstance(generation, Generation):
            yield from self.loop.stream(generation)
        if generation.error is not None:
            raise UserError(generation.error)

    def report(self) -> dict[str, Any]:
        self.loop.settle()
        ranks, fallbacks = self.pipeline.call("figures"), self.pipeline.fallbacks
        return {"load_s": self._load_s, **self.loop.totals, "ranks": ranks, "fallbacks": fallbacks}
