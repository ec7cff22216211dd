"""A model loaded on its ranks, from a `Config`. The tasks and the Python API both run on this."""

import logging
import secrets
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from typing import Any

from launcher.engine.capacity import size_cache
from launcher.engine.loop import Loop
from launcher.engine.scheduler import Scheduler
from launcher.engine.sequences import Generation, Scoring, Sequence, derive
from launcher.rows.prompts import Prompt, Tokenized, tokenized
from launcher.settings import Config, Sampling, flatten
from launcher.text.tokenizer import Tokenizer
from models.errors import UserError
from models.families import family_of
from models.sources.locate import locate
from models.weights.parts import read_model
from parallel import hardware
from parallel.job import Job
from parallel.launch import expected_place, open_world
from parallel.pipeline import Pipeline
from parallel.plan import plan_mapping

log = logging.getLogger(__name__)


class Runtime:
    def __init__(self, config: Config) -> None:
        start = time.perf_counter()
        path, overrides = locate(config.model), flatten(config.metadata)
        header = read_model(path, overrides)
        family = family_of(header)
        self.tokenizer, self.vocabulary = Tokenizer(header.metadata), family.vocabulary

        place, device = expected_place(config.mapping.fewest_ranks), hardware.device_type(config.device, config.kernels)
        mapping = plan_mapping(family, config.mapping, place.size, place.local_size if device == "cuda" else 1)
        header.metadata.check_overrides()
        if place.size > 1:
            shape = f"pp_size={mapping.pp_size} tp_size={mapping.tp_size} pp_partition={list(mapping.pp_partition)}"
            log.info("%d ranks on %s: %s", place.size, device, shape)

        limits = config.engine
        job = Job(
            model=config.model,
            path=path.absolute(),
            overrides=overrides,
            mapping=mapping,
            device=device,
            threads=config.threads,
            dtype=config.dtype,
            kernels=config.kernels,
            max_batch_tokens=limits.max_batch_tokens,
            max_seqs=limits.max_seqs,
            context=limits.context or family.context,
        )
        with ExitStack() as stack:
            self.pipeline = Pipeline(stack.enter_context(open_world(place.size)), job)
            stack.callback(self.pipeline.close)
            pages, self.context, self._more_context = size_cache(limits, family.context, self.pipeline.load(family))
            self.pipeline.start(pages)
            self.close = stack.pop_all().close
        self.mapping = mapping
        self.loop = Loop(self.pipeline, Scheduler(pages, limits.max_batch_tokens, limits.max_seqs, self.pipeline.depth))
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
                f"{' and an answer' if room else ''}. Shorten it, or {self._more_context}."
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
