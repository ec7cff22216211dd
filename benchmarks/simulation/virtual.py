"""Stands in for `Executor` on a virtual clock. The stages' time is estimated; Python's is spent, and measured."""

import gc
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from sends import Sends

from launcher.engine.drivers import Driver
from launcher.engine.scheduler import Scheduler, StepDone
from models.page_tables import PageTables
from models.state.paged import pages_for
from parallel.planner.costs import Work, stage_costs
from parallel.planner.plans import Plan
from parallel.worker.relay import listeners
from parallel.worker.slots import RequestSlots
from parallel.worker.step import Step, StepOutput

StageTimes = Callable[[Work], list[float]]


def work_of(step: Step) -> Work:
    counts, before = step.counts.astype(float), step.positions
    pairs = counts @ (before + (counts + 1) / 2)
    return Work(step.n_tokens, len(counts), len(step.rows), float((before + counts).sum()), float(pairs))


class _Replica:
    def __init__(self, plan: Plan, index: int, scheduler: Scheduler) -> None:
        mapping, cache = plan.mapping, scheduler.cache
        sizes = [pool.count for pool in cache.pools[: len(cache.pools) - cache.is_recurrent]]
        tables = PageTables(sizes, cache.slots, pages_for(plan.job().context), torch.device("cpu"))
        self.slots = RequestSlots(tables, samples=True)
        self.told = {rank: listeners(mapping, rank, index) for rank in {0, *mapping.ranks(index)}}
        self.stages = mapping.tp_groups[index * mapping.pp_size :][: mapping.pp_size]
        self.free = [0.0] * mapping.pp_size  # when each stage has done its latest step
        self.outputs: deque[tuple[float, bytes]] = deque()  # and when each reaches rank 0
        self.returns = 0.0  # when the latest `submit` does, on the thread that drives this replica


class VirtualExecutor:
    """`now` is rank 0's clock. All CPU time of this thread advances it, but for the simulation's own.

    A stage's ranks move as one. Their host takes the next step while a GPU runs the last, except in the last stage,
    which waits for its tokens. A CPU does one thing at a time.
    """

    exchange = nullcontext

    def __init__(
        self,
        plan: Plan,
        schedulers: list[Scheduler],
        vocabulary: int,
        sends: Sends,
        scale: float = 1,
        times: StageTimes | None = None,
    ) -> None:
        """Measured times count `scale` times. `times` replaces the planner's estimates of the stages' compute."""
        self._scale, self._sends = scale, sends.scaled(scale)
        self._mapping, self._costs = plan.mapping, stage_costs(plan.mapping, plan.hardware, plan.largest)
        self._times = times or (lambda work: [cost.compute(work) for cost in self._costs])
        self._on_cpu = plan.hardware[0].budget.device is None
        self._latency = plan.hardware[0].link_to(plan.hardware[-1]).latency / 1e6
        self._vocabulary, self._pick = vocabulary, np.random.default_rng(0)
        self._replicas = [_Replica(plan, *each) for each in enumerate(schedulers)]
        self.now = self.own = self.sending = 0.0  # the last is a part of rank 0's own work
        self.busy = [0.0] * plan.mapping.pp_size  # on average over the replicas
        self.steps = 0
        self._mark = time.thread_time()

    def submit(self, step: Step, replica: int) -> None:
        with self.paused():
            own, work = self._replicas[replica], work_of(step)
            message, encoding = self._timed(step.encode)
            received, decoding = self._timed(Step.decode, message)
            batching = self._timed(lambda: own.slots.apply(received).pack())[1]
            sampling, sends = self._timed(own.slots.rows, received)[1], partial(self._sends.seconds, len(message))

            heard, arrived = {0: max(self.now, own.returns)}, 0.0
            self._spend(encoding + (0 if replica else batching))
            self._spend(sends(len(own.told[0])), sending=True)
            if replica:
                heard[own.stages[0].start] = own.returns = heard[0] + encoding + sends(1)
            if step.waits_for:  # the first rank fills in the pending tokens
                sampled, reply = own.outputs[-step.waits_for]
                first = own.stages[0].start
                heard[first] = max(heard[first], sampled + self._sends.seconds(len(reply))) + encoding
            for stage, seconds in enumerate(self._times(work)):
                is_last = stage == len(own.free) - 1
                start = max(arrived, own.free[stage])
                for rank in own.stages[stage]:
                    clock = max(heard[rank], (self._on_cpu or is_last) * own.free[stage]) + decoding
                    for count, other in enumerate(own.told[rank], 1):
                        heard[other] = clock + sends(count) + self._latency
                    clock += sends(len(own.told[rank])) + batching + is_last * sampling
                    start = max(start, clock)
                    if rank == 0:
                        own.returns = start + seconds if self._on_cpu else clock
                own.free[stage] = start + seconds
                arrived = own.free[stage] + self._costs[stage].handover(work)
                self.busy[stage] += seconds / self._mapping.dp_size
            self._answer(len(step.rows), replica)
            self.steps += 1

    def _answer(self, rows: int, replica: int) -> None:
        """Its tokens follow Zipf's law, as those of a text do."""
        own, reporter = self._replicas[replica], self._mapping.reporter(replica)
        tokens = (self._vocabulary ** self._pick.random(rows) - 1).astype(np.int32)
        reply, encoding = self._timed(StepOutput(tokens, -self._pick.random(rows)).encode)
        receivers = {0, own.stages[0].start} - {reporter}
        own.free[-1] += encoding + self._sends.seconds(len(reply), len(receivers))
        own.outputs.append((own.free[-1] + self._latency * bool(receivers), reply))

    def next_output_at(self, replica: int) -> float:
        own = self._replicas[replica]
        return max(own.returns, own.outputs[0][0])

    def collect(self, replica: int) -> StepOutput:
        with self.paused():
            self.now = max(self.now, self.next_output_at(replica))
            _, reply = self._replicas[replica].outputs.popleft()
            if self._mapping.reporter(replica):  # receiving costs about what sending does
                self._spend(self._sends.seconds(len(reply)), sending=True)
        return StepOutput.decode(reply)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Brings the clock up to date, and stops it."""
        self._spend(self._scale * (time.thread_time() - self._mark))
        gc.disable()  # a collection of rank 0's heap is its own work, and no other worker's
        yield
        self._mark = time.thread_time()
        gc.enable()

    def _spend(self, seconds: float, sending: bool = False) -> None:
        self.now += seconds
        self.own += seconds
        self.sending += seconds * sending

    def _timed(self, function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
        start = time.thread_time()
        return function(*arguments), self._scale * (time.thread_time() - start)


class VirtualDriver(Driver):
    """In place of a thread for each replica: the one whose output comes first goes on."""

    def advance(self, submits: bool) -> list[StepDone]:
        if submits:
            self._admit()
            for core in self.cores:
                core.submit(self._waiting)
        due = (core for core in self.cores if core.scheduler.in_flight)
        return min(due, key=lambda core: self._executor.next_output_at(core.replica)).collect(self._waiting)
