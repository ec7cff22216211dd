"""Rank 0's handle on all the ranks: `submit` steps, and `collect` each replica's results in the same order."""

import logging
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, Concatenate

from models.adapters.contents import Contents
from models.errors import UserError
from models.families.base import Family
from parallel.comm.calls import Arguments, Call, Result
from parallel.comm.world import Outbox, World
from parallel.job import Job
from parallel.machine import hardware
from parallel.planner import survey
from parallel.worker.own_files import require_parts
from parallel.worker.process import WorkerProcess
from parallel.worker.relay import END_OF_STEPS, StepsInFlight, listeners, most_in_flight, step_routes
from parallel.worker.step import Step, StepOutput
from parallel.worker.worker import Worker

log = logging.getLogger(__name__)


def survey_ranks(world: World, device: str, threads: int | None, share_gpus: bool) -> list[dict[str, Any]]:
    call = Call.of(WorkerProcess.survey, device, threads, share_gpus)
    return world.ask(call, lambda: survey.describe(world.place, *call.arguments))


class _Replica:
    def __init__(self, job: Job, index: int) -> None:
        self.steps, self.outbox = StepsInFlight(job.max_seqs), Outbox(most_in_flight(job.mapping) + 1)
        self.listeners = listeners(job.mapping, 0, index)
        self.is_listening = False  # its ranks wait for steps, and not for calls
        self.figures_wanted = False


class Executor:
    """`load`, `start`, then any number of steps. `close` must follow, however far that got."""

    def __init__(self, world: World, job: Job) -> None:
        self._world, self._job = world, job
        self.fallbacks: list[str] = []
        self._records = self._records_prompts = False
        self._worker: Worker | None = None
        self._replicas = [_Replica(job, replica) for replica in range(job.mapping.dp_size)]
        self._figures: list[dict[str, Any]] = []  # each rank's latest
        self._started = 0.0

    def load(self, family: Family, adapters: list[Contents]) -> int:
        """Gives the most cache pages that every rank has room for."""

        def load_own() -> None:
            require_parts(family, self._job.mapping, 0)
            self._worker = Worker(self._job, family, self._world.place, adapters)

        self._warn_of_split_stages()
        self._world.ask(Call.of(WorkerProcess.load, self._job), load_own)
        opening = Call.of(World.open_pipes, step_routes(self._job.mapping))
        self._world.ask(opening, partial(opening.on, self._world))
        replies = self.call(Worker.connect)
        self.fallbacks = sorted({name for reply in replies for name in reply.fallbacks})
        # NCCL wants a collective captured on all of its ranks or on none.
        self._records = all(reply.records for reply in replies)
        self._records_prompts = all(reply.records_prompts for reply in replies)
        if self.fallbacks:
            log.warning("These run on the slow reference kernels: %s.", ", ".join(self.fallbacks))
        if warning := next(filter(None, (reply.warning for reply in replies)), None):
            log.warning("%s", warning)
        return min(reply.most_pages for reply in replies)

    def _warn_of_split_stages(self) -> None:
        hosts = self._world.place.hosts
        for ranks in self._job.mapping.tp_groups:
            if len(spanned := dict.fromkeys(hosts[ranks.start : ranks.stop])) > 1:
                log.warning(
                    "The tensor-parallel ranks %d to %d span the hosts %s, so every layer waits for the network. "
                    "A mapping.tp_size that divides each host's number of ranks avoids that.",
                    *(ranks[0], ranks[-1], ", ".join(spanned)),
                )
                return

    def start(self, pages: int) -> None:
        self.call(Worker.start, pages, self._records, self._records_prompts)
        if cause := self._record(self._records_prompts):
            if self._job.kernels != "auto":
                raise UserError(f"Capturing a CUDA graph failed: {cause}. Use kernels=auto, which runs without.")
            if self._records_prompts and not self._record(prompts=False):
                slower, lost = "Prompts", "CUDA graphs of prompts"
            else:
                slower, lost = "Decoding", "CUDA graphs"
                self.call(Worker.stop_recording)
            log.warning("%s will be slower, because capturing a CUDA graph failed: %s.", slower, cause)
            self._records_prompts = False
            self.fallbacks.append(lost)
        self._started = self._started or time.perf_counter()
        self.figures()

    def _record(self, prompts: bool) -> str | None:
        return next(filter(None, self.call(Worker.record, prompts)), None)

    def call(
        self,
        method: Callable[Concatenate[Any, Arguments], Result],
        *arguments: Arguments.args,
        **named: Arguments.kwargs,
    ) -> list[Result]:
        """A `remote` method of `Worker`, or of a class that extends one, on every rank. Only between steps."""
        assert self._worker is not None and not any(replica.steps for replica in self._replicas)
        self._end_steps()
        call = Call.of(method, *arguments, **named)
        return self._world.ask(call, partial(call.on, self._worker.receiver(call.owner)))

    def find_damage(self, places: int) -> list[list[str]]:
        """For each rank, in the files that only it may have."""
        return self._world.ask(Call.of(WorkerProcess.find_damage, places), list)

    def exchange(self) -> AbstractContextManager[None]:
        """Around whatever waits for other ranks, on one thread: the one that drives replica 0."""
        return self._world.exchange()

    @property
    def in_step(self) -> bool:
        return self._world.in_step

    def submit(self, step: Step, replica: int = 0) -> None:
        """This rank is replica 0's first stage: there, it returns once it has computed the step, or queued it.

        Other replicas may each be driven by a thread of their own.
        """
        world, own, mapping = self._world, self._replicas[replica], self._job.mapping
        assert self._worker is not None
        if not own.is_listening:
            world.tell(Call.of(WorkerProcess.follow_steps), filter(None, mapping.ranks(replica)))
            own.is_listening = True
        step.wants_figures, own.figures_wanted = own.figures_wanted, False
        if replica == 0 and not self._worker.can_run_ahead(step):
            own.steps.fill_in(step, everything=mapping.pp_size == 1)
        if own.listeners:
            own.outbox.keep(world.post_bytes(step.encode(), own.listeners))
        sample = None if replica else self._worker.run(step)
        own.steps.add(step, partial(self._output, replica, sample, step.wants_figures))

    def collect(self, replica: int = 0) -> StepOutput:
        return self._replicas[replica].steps.pop()

    def abandon(self, replica: int) -> int:
        """After a failure. Gives how many steps must still be collected: a rank that is alone drops its own."""
        if not self._world.other_ranks:
            self._replicas[replica] = _Replica(self._job, replica)
        return len(self._replicas[replica].steps)

    def _output(self, replica: int, sample: Callable[[], StepOutput] | None, with_figures: bool) -> StepOutput:
        world, mapping = self._world, self._job.mapping
        output = sample() if sample else StepOutput.decode(world.receive_bytes(mapping.reporter(replica)))
        for rank in mapping.ranks(replica) if with_figures else ():
            assert self._worker is not None
            self._figures[rank] = world.receive(rank) if rank else self._worker.figures()
        return output

    def figures(self) -> list[dict[str, Any]]:
        """Between steps."""
        self._figures = self.call(Worker.figures)
        for replica in self._replicas:
            replica.figures_wanted = False
        return self._with_waits()

    def latest_figures(self) -> list[dict[str, Any]]:
        """For any thread, and it never waits. Asking has each replica's next step bring newer ones."""
        for replica in self._replicas:
            replica.figures_wanted = True
        return self._with_waits()

    @property
    def figures_wanted(self) -> bool:
        return any(replica.figures_wanted for replica in self._replicas)

    def _with_waits(self) -> list[dict[str, Any]]:
        seconds = time.perf_counter() - self._started
        return [figures | {"wait_s": max(0.0, seconds - figures["compute_s"])} for figures in self._figures]

    def close(self) -> None:
        try:
            if self._world.in_step:
                with self._world.exchange():
                    for replica in self._replicas:
                        while replica.steps and self._world.other_ranks:
                            replica.steps.pop()
                self._end_steps()
                with self._world.exchange():
                    self._world.tell(Call.of(WorkerProcess.stop), self._world.other_ranks)
                    self._stop(orderly=True)
        finally:
            self._stop(orderly=False)
            self.abandon(0)  # a step that was never sampled holds on to the stage
            hardware.release()

    def _end_steps(self) -> None:
        with self._world.exchange():
            for replica in self._replicas:
                if replica.is_listening:
                    replica.outbox.keep(self._world.post_bytes(END_OF_STEPS, replica.listeners))
                    replica.outbox.flush()
                    replica.is_listening = False

    def _stop(self, orderly: bool) -> None:
        if self._worker is not None:
            self._worker.stop(orderly)
            self._worker = None
