"""A model loaded on its ranks, from a `Config`. The tasks and the Python API both run on this."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from typing import Any

from launcher.batch.prompts import Prompt, Tokenized, tokenized
from launcher.engine.adapters import BASE, Adapter
from launcher.engine.draft_model import DraftModel
from launcher.engine.drivers import Driver, ThreadedDriver
from launcher.engine.grammar import Grammar, Grammars
from launcher.engine.loading import LoadedModel
from launcher.engine.lookup import Lookup
from launcher.engine.loop import Loop, schedulers_for
from launcher.engine.sequences import Embedding, Generation, Pooling, ReasoningBudget, Scoring, Sequence, derive
from launcher.engine.speculation import Drafter, Mtp
from launcher.settings import Config, Sampling
from models.changes import Watch
from models.errors import UserError


class Runtime(LoadedModel):
    def __init__(self, config: Config) -> None:
        start = time.perf_counter()
        with ExitStack() as stack:
            watch = Watch()
            drafter = _drafter(config, watch, stack)
            after_ranks = stack.enter_context(ExitStack())
            super().__init__(config, watch)
            stack.callback(self.close)
            self.loop = _loop(config, self, drafter)
            after_ranks.callback(self.loop.driver.join)
            stack.callback(self.loop.driver.stop)
            self.close = stack.pop_all().close
        self.mapping, self.vocabulary = self.job.mapping, self.family.vocabulary
        self.adapter = next(iter(self.adapters.values()), BASE)  # unless a call names another
        self.grammars = Grammars(self.tokenizer, self.vocabulary)
        self._load_s = time.perf_counter() - start

    def tokenized(self, prompts: Iterable[Prompt]) -> Iterator[Tokenized]:
        return tokenized(prompts, self.tokenizer, self.vocabulary, self.context)

    def generation(
        self,
        id: Any,
        ids: list[int],
        sampling: Sampling,
        seed: int,
        *,
        adapter: Adapter = BASE,
        top_logprobs: int = 0,
        score_prompt: bool = False,
        grammar: Grammar | None = None,
        budget: ReasoningBudget | None = None,
    ) -> Generation:
        """For any thread. `seed` is the sequence's own, from `derive`."""
        self._check_tokens(sampling)
        if error := self._length_error(ids, adapter, new_tokens=min(1, sampling.max_tokens)):
            raise UserError(error)
        if self.family.pooling:
            self.tokenizer.warn_once("Warning: this model is made to embed or rerank, so its text may be nonsense.")
        options = adapter, top_logprobs, score_prompt, grammar, budget
        return Generation(id, ids, sampling, seed, self.tokenizer, self.context, *options)

    def generations(
        self,
        prompts: Iterable[Prompt],
        sampling: Sampling,
        *,
        adapter: Adapter | None = None,
        first_index: int = 0,
        samples: int = 1,
        iteration: int = 0,
    ) -> Iterator[Sequence]:
        """`samples` in a row for each prompt. `first_index` is the first prompt's place in its batch."""
        self._check_tokens(sampling)
        adapter, seed = adapter or self.adapter, sampling.pick_seed()
        for index, (id, ids, error) in enumerate(self.tokenized(prompts), first_index):
            error = error or self._length_error(ids, adapter, new_tokens=1)
            for sample in range(samples):
                own = derive(seed, index, sample, iteration)
                yield Sequence(id, ids, error) if error else self.generation(id, ids, sampling, own, adapter=adapter)

    def scorings(self, prompts: Iterable[Prompt], *, adapter: Adapter | None = None) -> Iterator[Sequence]:
        adapter = adapter or self.adapter
        for id, ids, error in self.tokenized(prompts):
            error = error or self._length_error(ids, adapter, new_tokens=0)
            yield Sequence(id, ids, error) if error else Scoring(id, ids, adapter)

    def embedding(self, id: Any, ids: list[int], pooling: Pooling, *, adapter: Adapter = BASE) -> Embedding:
        """For any thread."""
        if error := self._length_error(ids, adapter, new_tokens=0):
            raise UserError(error)
        return Embedding(id, ids, pooling, adapter)

    def embeddings(self, prompts: Iterable[Prompt], pooling: Pooling) -> Iterator[Sequence]:
        for id, ids, error in self.tokenized(prompts):
            error = error or self._length_error(ids, self.adapter, new_tokens=0)
            yield Sequence(id, ids, error) if error else Embedding(id, ids, pooling, self.adapter)

    def _check_tokens(self, sampling: Sampling) -> None:
        for key in ("logit_bias", "stop_token_ids"):
            for token in getattr(sampling, key):
                if not 0 <= token < self.vocabulary:
                    raise UserError(f"sampling.{key} names token {token}. Use ids from 0 to {self.vocabulary - 1}.")

    def _length_error(self, ids: list[int], adapter: Adapter, new_tokens: int) -> str | None:
        if not ids:
            return "The prompt is empty. Give at least one token."
        if len(adapter.lead) + len(ids) + new_tokens > self.context:
            tuned = f" after the adapter's {len(adapter.lead)}" if adapter.lead else ""
            return (
                f"The prompt has {len(ids)} tokens{tuned}, too many for the context of {self.context}"
                f"{' and an answer' if new_tokens else ''}. Shorten it, or {self.more_context}."
            )
        return None

    def rows(
        self,
        sequences: Iterable[Sequence],
        would_wait: Callable[[], bool] | None = None,
        after_step: Callable[[dict[int, Sequence]], None] | None = None,
    ) -> Iterator[dict[str, Any]]:
        return (sequence.row() for sequence in self.loop.finish_in_order(sequences, would_wait, after_step))

    def report(self) -> dict[str, Any]:
        self.loop.settle()
        ranks, fallbacks = self.executor.figures(), self.executor.fallbacks
        return {"load_s": self._load_s, **self.loop.totals, "ranks": ranks, "fallbacks": fallbacks}


def _loop(config: Config, loaded: LoadedModel, drafter: Drafter | None) -> Loop:
    schedulers = schedulers_for(
        loaded.plan, loaded.family, config.engine, loaded.pages, drafter, config.task == "serve"
    )
    is_threaded = len(schedulers) > 1 and not (drafter and drafter.needs_lockstep)
    return Loop(loaded.executor, schedulers, loaded.watch, ThreadedDriver if is_threaded else Driver)


def _drafter(config: Config, watch: Watch, stack: ExitStack) -> Drafter | None:
    match config.engine.draft:
        case None:
            return None
        case "ngram":
            return Lookup()
        case "mtp":
            return Mtp()
        case model:
            return stack.enter_context(closing(DraftModel(config, model, watch)))
