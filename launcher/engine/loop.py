"""Keeps the pipeline full of the scheduler's steps, and times them."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator

from launcher.engine.scheduler import Scheduled, Scheduler
from launcher.engine.sequences import Generation, Sequence
from parallel.pipeline import Pipeline

_MOST_HELD = 1 << 14  # rows, with those that are finished and wait for an earlier one


class Loop:
    def __init__(self, pipeline: Pipeline, scheduler: Scheduler) -> None:
        self._pipeline, self._scheduler = pipeline, scheduler
        self._under_way: deque[Scheduled] = deque()
        self.totals = {"prefill_tokens": 0, "prefill_s": 0.0, "decode_tokens": 0, "decode_s": 0.0}

    def finish_in_order(
        self, sequences: Iterable[Sequence], would_wait: Callable[[], bool] = bool
    ) -> Iterator[Sequence]:
        """Takes from `sequences` only as there is room, so that there may be any number of them.

        While `would_wait` says that the next is not there yet, it works on those that it has.
        """
        started: deque[Sequence] = deque()
        try:
            for sequence in sequences:
                started.append(sequence)
                self._scheduler.add(sequence)
                while started and (started[0].finished or self._is_full(len(started)) or would_wait()):
                    yield from self._advance(started)
            while started:
                yield from self._advance(started)
        finally:
            for sequence in started:
                self._scheduler.remove(sequence)

    def _is_full(self, held: int) -> bool:
        return held >= _MOST_HELD or not self._scheduler.wants_more

    def _advance(self, started: deque[Sequence]) -> Iterator[Sequence]:
        if started[0].finished:
            yield started.popleft()
        else:
            self._step()

    def stream(self, generation: Generation) -> Iterator[str]:
        self._scheduler.add(generation)
        shown = 0
        try:
            while not generation.finished or shown < len(generation.pieces):
                if shown == len(generation.pieces):
                    self._step()
                text, shown = "".join(generation.pieces[shown:]), len(generation.pieces)
                if text:
                    yield text
        finally:
            self._scheduler.remove(generation)

    def settle(self) -> None:
        """Wait for the steps under way, which sequences that were given up can leave behind."""
        while self._under_way:
            self._collect(time.perf_counter())

    def _step(self) -> None:
        start = time.perf_counter()
        while len(self._under_way) < self._pipeline.depth and (scheduled := self._scheduler.schedule()):
            self._pipeline.submit(scheduled.step)
            self._under_way.append(scheduled)
        self._collect(start)

    def _collect(self, start: float) -> None:
        scheduled = self._under_way.popleft()
        self._scheduler.complete(scheduled, self._pipeline.collect())
        phase = "prefill" if scheduled.is_prefill else "decode"
        self.totals[f"{phase}_tokens"] += scheduled.step.n_tokens
        self.totals[f"{phase}_s"] += time.perf_counter() - start
