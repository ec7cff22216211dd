"""One rank's work for one model: load its slice, then take part in each step. Rank 0 has one too."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from models.adapters.contents import Contents
from models.batch import Layout
from models.families.base import Family
from models.ladder import Ladder
from models.ops.interface import RecordingFailed
from models.runner import Runner
from models.state.paged import PAGE
from parallel.comm.calls import remote
from parallel.comm.links import Links
from parallel.comm.world import Outbox
from parallel.job import Job
from parallel.machine import ceilings, hardware
from parallel.machine.stopwatch import Stopwatch
from parallel.place import Place
from parallel.worker.last_stage import LastStage
from parallel.worker.loading import LoadedStage
from parallel.worker.proposer import Proposer
from parallel.worker.queued import QueuedOutput
from parallel.worker.recording import ladder_for
from parallel.worker.slots import RequestSlots
from parallel.worker.step import Step, StepOutput


class Readiness(NamedTuple):
    most_pages: int  # that there is memory for
    fallbacks: list[str]
    records: bool  # whether its kernels can replay a step
    records_prompts: bool  # and one with prompt tokens
    warning: str | None  # that its all-reduces take a slower way


class Worker:
    """Every worker is made, then told to `connect`, to `start`, to `run` steps and to `stop`, all in the same order."""

    def __init__(
        self,
        job: Job,
        family: Family,
        place: Place,
        adapters: list[Contents],
        check_files: Callable[[], None] = lambda: None,
    ) -> None:
        """`check_files` raises if the weights have changed. It comes before any result of a step leaves this rank."""
        self.job, self.family, self.place, self._check_files = job, family, place, check_files
        self.model = LoadedStage(job, family, place, adapters)
        self.stopwatch = Stopwatch(self.model.device)
        self._sending = Outbox(job.mapping.pp_size)  # of hidden states
        self._slots: RequestSlots | None = None
        self._links: Links | None = None
        self._runner: Runner | None = None
        self._proposer: Proposer | None = None
        self._queued: QueuedOutput | None = None  # of the latest step
        self._extensions: dict[type, object] = {}

    @property
    def links(self) -> Links:
        assert self._links is not None
        return self._links

    @property
    def runner(self) -> Runner:
        assert self._runner is not None
        return self._runner

    def receiver(self, owner: type) -> object:
        """Of a call. Another class, such as the trainer, is made from the worker when it is first called."""
        if owner is Worker:
            return self
        if owner not in self._extensions:
            self._extensions[owner] = owner(self)
        return self._extensions[owner]

    @remote
    def connect(self) -> Readiness:
        model = self.model
        with model.memory_for("its links to other ranks", "Raise mapping.pp_size or mapping.tp_size"):
            self._links = Links(self.job, self.place, model.device, model.stage.width, self.stopwatch)
        pages = model.most_pages()
        return Readiness(pages, model.fallbacks, model.records, model.records_prompts, self.links.warning)

    @remote
    def start(self, pages: int, record: bool, prompts: bool) -> None:
        """What to `record` must be the same on all ranks, since recording pads the batches that they exchange."""
        ladder = ladder_for(self.job, self.model.stage, self.model.kernels, pages, prompts) if record else Ladder()
        with self.model.memory_for(f"a cache of {pages * PAGE} tokens", "Lower engine.cache_tokens"):
            self._runner = self.model.runner(pages, self.all_reduce, ladder)
            self._slots = RequestSlots(self.runner.tables, samples=self.model.stage.head is not None)
            if self.model.stage.predictor is not None:
                collectives = self.all_reduce, self._all_gather
                self._proposer = Proposer(self.model, self.runner, self._slots, *collectives, self.job.step_tokens)

    @remote
    def record(self, prompts: bool) -> str | None:
        """Gives the cause if a capture failed."""
        remedy = "Lower engine.max_seqs or engine.cache_tokens"
        try:
            if self.model.kernels.records_ahead:
                with self.model.memory_for("its CUDA graphs", remedy), torch.inference_mode():
                    self.runner.record_ahead(prompts)
        except RecordingFailed as error:
            return str(error)
        return None

    @remote
    def stop_recording(self) -> None:
        self.runner.stop_recording()

    @remote
    def release(self) -> None:
        """Give up the cache and the recordings, until the next `start`."""
        if self._runner is not None:
            self._runner.stop_recording()
        self._runner = self._slots = self._proposer = self._queued = None

    @remote
    def check_files(self) -> None:
        self._check_files()

    @remote
    def figures(self) -> dict[str, Any]:
        return {**self.model.figures(), "compute_s": self.stopwatch.seconds()}

    @remote
    def ceilings(self) -> dict[str, Any]:
        model = self.model
        assert model.rates is not None
        names = {"device": hardware.describe(model.device), "dtype": str(model.dtype).removeprefix("torch.")}
        return ceilings.least_seconds(model.stage, model.rates) | model.rates._asdict() | names

    def stop(self, orderly: bool = True) -> None:
        """Unless it is `orderly`, other ranks may be gone or in the middle of a step, and nothing waits for them."""
        self.release()  # NCCL cannot let go of a communicator while a graph holds it
        self._extensions.clear()
        if orderly:
            self._sending.flush()
        if self._links is not None:
            self._links.close(orderly)
            self._links = None
        self.model.close()

    @property
    def has_sampled(self) -> bool:
        """Whether all of the latest step is queued on the device, so that its action only waits for the output."""
        return self._queued is not None

    def can_run_ahead(self, step: Step) -> bool:
        """Whether it can take `step` before the latest one's action is called, with its pending tokens left in."""
        return self.has_sampled and self._slots is not None and not self._slots.needs_pending(step)

    @torch.inference_mode()
    def run(self, step: Step) -> Callable[[], StepOutput] | None:
        """The last stage gives the action that samples, to be called before the next step. The others pass it on.

        On a GPU this only queues the work, and so the host is free until that action.
        """
        model, links, slots = self.model, self.links, self._slots
        assert slots is not None
        fill_in = self._queued.filling_in(step) if step.waits_for and self._queued else None
        self._queued = None
        with model.memory_for(f"a step of {step.n_tokens} tokens"):
            if self._proposer is not None:
                with self.stopwatch.running():
                    self._proposer.before(step)
            layout = slots.apply(step)
            hidden = None if links.previous is None else links.receive(step.n_tokens, model.stage.width)
            with self.stopwatch.running():
                if model.stage.head is not None:
                    rows, adapters = slots.rows(step), slots.adapters[step.token_slots()[step.rows]]
                    ready = LastStage(model.stage, model.kernels, self._all_gather, model.draws, rows, adapters)
                    ready.forward(self.runner, layout, hidden, step.rows, fill_in)
                    if (offers := ready.offers()) is None:
                        return partial(self._sample, ready, step, layout)
                    self._queued = QueuedOutput(step, offers)
                    return partial(self._wait, self._queued)
                hidden = self.runner.run(layout, hidden, None)
        self._check_files()
        self._sending.keep(links.post(hidden))
        return None

    def all_reduce(self, x: Tensor) -> None:
        if self._links is None or self.job.mapping.tp_size == 1:
            return
        add_up = self._links.summing(x, may_round=x.shape[-1] == self.model.stage.summed_width)
        if self._links.is_staged:  # which a CUDA graph cannot hold
            self.model.kernels.unrecorded(lambda: add_up() or torch.empty(0), (0,))
        else:
            self.model.kernels.on_host(add_up)

    @torch.inference_mode()
    def _sample(self, ready: LastStage, step: Step, layout: Layout) -> StepOutput:
        with self.model.memory_for(f"a step of {step.n_tokens} tokens"), self.stopwatch.running():
            output = ready.output()
            if self._proposer is not None:
                self._proposer.propose(step, layout, ready.all_states(), output)
        self._check_files()
        return output

    def _wait(self, queued: QueuedOutput) -> StepOutput:
        output = queued.wait()
        self._check_files()
        return output

    def _all_gather(self, own: Tensor) -> Tensor:
        if self.job.mapping.tp_size > 1:
            self._check_files()
        return self.links.all_gather(own)
