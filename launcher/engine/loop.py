"""Feeds the replicas' engine cores from one queue, and times their steps."""

import time
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass

from launcher.engine.cache.manager import CacheManager
from launcher.engine.chunking import ChunkingPolicy
from launcher.engine.core import EngineCore
from launcher.engine.draft_policy import DraftPolicy
from launcher.engine.drivers import Driver
from launcher.engine.scheduler import Scheduler
from launcher.engine.sequences import Generation, Sequence
from launcher.engine.speculation import Drafter, Speculator
from launcher.engine.waiting import WaitingQueue
from launcher.settings import Limits
from models.changes import Watch
from models.families.base import Family
from models.state.paged import pages_for
from parallel.planner.plans import Plan
from parallel.pools import pool_sizes, request_slots
from parallel.worker.executor import Executor

_MOST_HELD = 1 << 14  # rows, with those that are finished and wait for an earlier one
_IDLE_ON_CPU = 8192  # tokens of idle prefixes that memory is taken for


@dataclass(frozen=True)
class Counts:
    pages: int
    pages_used: int  # by sequences; idle prefixes give way, and are not counted
    running: int
    waiting: int
    # Tokens, since the start:
    cached_tokens: int
    drafted: int
    accepted: int


class Loop:
    """For one thread at a time, apart from `counts`. Sequences change only during `step`."""

    def __init__(
        self, executor: Executor, schedulers: list[Scheduler], watch: Watch | None = None, driver: type[Driver] = Driver
    ) -> None:
        """There is a scheduler for each replica. No step counts once a file of `watch` has changed."""
        self._executor, self._schedulers, self.watch = executor, schedulers, watch or Watch()
        self._queue = WaitingQueue(schedulers)
        cores = [EngineCore(replica, scheduler, executor) for replica, scheduler in enumerate(schedulers)]
        self.driver = driver(cores, self._queue.admit, self.watch)
        self._slots = sum(scheduler.cache.slots for scheduler in schedulers)
        self._drafted = self._accepted = 0
        self.totals = {"prefill_tokens": 0, "prefill_s": 0.0, "decode_tokens": 0, "decode_s": 0.0}

    @property
    def busy(self) -> bool:
        return any(core.has_work for core in self.driver.cores) or bool(self._queue)

    def counts(self) -> Counts:
        schedulers = self._schedulers
        return Counts(
            pages=sum(s.cache.pools[0].count for s in schedulers),
            pages_used=sum(s.cache.pools[0].used for s in schedulers),
            running=sum(len(s.running) for s in schedulers),
            waiting=len(self._queue),
            cached_tokens=sum(s.cached_tokens for s in schedulers),
            drafted=self._drafted,
            accepted=self._accepted,
        )

    def add(self, sequence: Sequence, streaming: bool = True, request: Hashable = None) -> None:
        """Long prompts make way for one that is `streaming`. Each `request` gets an even share of slots and steps."""
        sequence.streaming, sequence.request = streaming, request
        if not sequence.finished:
            self._queue.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Its pages are free at once."""
        if sequence.finished:
            return
        sequence.finished = True
        self._queue.remove(sequence)
        for scheduler in self._schedulers:
            scheduler.remove(sequence)

    def roll_back(self, sequence: Sequence, position: int) -> None:
        for scheduler in self._schedulers:
            scheduler.roll_back(sequence, position)

    def step(self) -> list[Sequence]:
        """Gives the sequences that advanced; finished ones have left."""
        try:
            return self._advance(submits=True)
        except BaseException:  # such as Ctrl-C, after which one rank by itself can be used again
            self._abandon()
            raise

    def settle(self) -> None:
        """Wait for the steps in flight, which sequences that have ended can leave behind."""
        while any(scheduler.in_flight for scheduler in self._schedulers):
            self._advance(submits=False)

    def idle(self) -> None:
        """Now and then, while it is not `busy`: what steps would otherwise see to."""
        self.watch.check()
        if self._executor.figures_wanted:
            self._executor.figures()

    def forget_prefixes(self) -> None:
        """For when the weights have changed. Sequences that are running compute their tokens again."""
        for scheduler in self._schedulers:
            scheduler.forget_prefixes()

    def finish_in_order(
        self,
        sequences: Iterable[Sequence],
        would_wait: Callable[[], bool] | None = None,
        after_step: Callable[[dict[int, Sequence]], None] | None = None,
    ) -> Iterator[Sequence]:
        """Takes from `sequences` only as there is room, so that there may be any number of them.

        While `would_wait` says that the next is not there yet, it works on those that it has. `after_step` gets
        those that a step has finished, by their place in `sequences`, before their turn comes.
        """
        held: OrderedDict[Sequence, int] = OrderedDict()

        def advance() -> Iterator[Sequence]:
            if next(iter(held)).finished:
                yield held.popitem(last=False)[0]
            else:
                finished = {held[s]: s for s in self.step() if s.finished and s in held}
                if after_step is not None:
                    after_step(finished)

        def has_enough() -> bool:
            return len(held) >= _MOST_HELD or len(self._queue) >= self._slots or bool(would_wait and would_wait())

        try:
            for place, sequence in enumerate(sequences):
                held[sequence] = place
                self.add(sequence, streaming=False)
                while held and (next(iter(held)).finished or has_enough()):
                    yield from advance()
            while held:
                yield from advance()
        finally:
            for sequence in held:
                self.remove(sequence)

    def stream(self, generation: Generation) -> Iterator[str]:
        self.add(generation)
        shown = 0
        try:
            while not generation.finished or shown < len(generation.pieces):
                if shown == len(generation.pieces):
                    self.step()
                text, shown = "".join(generation.pieces[shown:]), len(generation.pieces)
                if text:
                    yield text
        finally:
            self.remove(generation)

    def _advance(self, submits: bool) -> list[Sequence]:
        start = time.perf_counter()
        events = self.driver.advance(submits)
        seconds, advanced = time.perf_counter() - start, []
        tokens = sum(event.tokens for event in events)  # replicas step at the same time, and share it by their tokens
        for event in events:
            phase = "prefill" if event.is_prefill else "decode"
            self.totals[f"{phase}_tokens"] += event.tokens
            self.totals[f"{phase}_s"] += seconds * event.tokens / tokens
            self._drafted += event.drafted
            self._accepted += event.accepted
            advanced += event.advanced
        return advanced if len(events) < 2 else list(dict.fromkeys(advanced))

    def _abandon(self) -> None:
        """After a step that was cut short, no page can be trusted to hold what it was meant to."""
        interrupted = [sequence for scheduler in self._schedulers for sequence in scheduler.running]
        self.forget_prefixes()
        self.driver.after_failure()
        for sequence in interrupted:
            self._queue.remove(sequence)
            sequence.fail("The step that it was part of was interrupted. Run it again.")


def schedulers_for(
    plan: Plan,
    family: Family,
    limits: Limits,
    pages: int,
    drafter: Drafter | None = None,
    serving: bool = False,
    looks_ahead: bool = True,
) -> list[Scheduler]:
    job, groups, on_cpu = plan.job(), family.state_groups, plan.hardware[0].budget.device is None
    sizes, slots = pool_sizes(job, groups, pages), min(limits.max_seqs, request_slots(job, groups, pages))
    # A GPU's cache is paid for whether it is used or not, and a size that the user gave is meant to be used.
    most_idle = pages_for(_IDLE_ON_CPU) if on_cpu and limits.cache_tokens is None else pages
    policy = ChunkingPolicy(plan.mapping.pp_size, plan.estimate.overhead, on_cpu, family.latent_attention, serving)
    draft_policies: list[DraftPolicy] = []

    def speculator() -> Speculator | None:
        if drafter is None:
            return None
        if not (draft_policies and drafter.needs_lockstep):  # replicas that step together share their costs
            draft_policies.append(DraftPolicy(limits.draft_tokens, policy.overhead, drafter.is_autoregressive))
        return Speculator(drafter, draft_policies[-1])

    def scheduler(replica: int) -> Scheduler:
        cache = CacheManager(groups, sizes, slots, most_idle, limits.prefix_cache)
        # A CPU that computes replica 0's first stage has no time to spare beside it.
        return Scheduler(cache, limits, policy, speculator(), looks_ahead and (replica > 0 or not on_cpu))

    return list(map(scheduler, range(plan.mapping.dp_size)))
