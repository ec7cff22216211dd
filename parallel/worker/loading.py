"""What one rank holds of a model: its device, its kernels and its loaded stage."""

import math
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from models.adapters.contents import Contents
from models.adapters.loading import attach
from models.families.base import Family
from models.ladder import Ladder
from models.layers.base import AllReduce
from models.offload.kernels import Offloading
from models.offload.loading import load_weights
from models.offload.weight import Offloaded
from models.ops.calls import Call
from models.ops.interface import Kernels
from models.ops.reference.kernels import ReferenceKernels
from models.ops.select import check_kernels, select_kernels
from models.page_tables import MOST_ENTRIES, PageTables
from models.runner import Runner
from models.state.paged import pages_for
from models.tracing import trace
from parallel.job import Job
from parallel.machine import ceilings, hardware, memory
from parallel.machine.cores import pinned
from parallel.place import Place
from parallel.planner.footprint import Footprint
from parallel.planner.mappings import plan_stage
from parallel.pools import pool_sizes
from parallel.worker.profile_run import profile_run
from parallel.worker.recording import reads_chunks
from parallel.worker.sampler import calls_to_draw, draws_with_head


class LoadedStage:
    def __init__(self, job: Job, family: Family, place: Place, adapters: list[Contents]) -> None:
        """Load. This involves no other rank, so that any of them can fail here without holding up the rest."""
        self._job, self._rank, self.memory_for = job, place.rank, partial(memory.needed_for, job.device)
        self.device = hardware.bind(job.device, job.threads, place, job.share_gpus)
        self._sharers = hardware.sharers(self.device, place, job.share_gpus)
        self.dtype, floats = hardware.dtypes(job.dtype, self.device)
        self.cache_dtype = job.cache_dtype(floats)
        self.stage, self.draws = plan_stage(family, job.mapping, place.rank), draws_with_head(job)
        self._footprint = footprint = Footprint(job, self.stage, job.budgets[place.rank])

        weights = f"its {footprint.weight_bytes / 2**30:.1f} GiB of weights"
        with self.memory_for(weights, "Lower memory.device"), ExitStack() as stack:
            if self.device.type == "cpu":
                stack.enter_context(pinned(place, torch.get_num_threads()))
            self.rates = ceilings.measure(self.device, self.dtype) if job.measure else None
            self.stage.to(self.device).eval()  # for the user's operators, which may have tensors of their own
            if adapters:
                attach(self.stage, adapters, self.device)
            self.kernels = select_kernels(job.kernels, self.device, self.dtype)
            stack.callback(self.kernels.close)
            self.records = not isinstance(self.kernels, ReferenceKernels)
            private = not footprint.budget.device_is_host
            repack = self.kernels.repack if footprint.repacks and memory.address_space_left() == math.inf else None
            sources, self._streamer = load_weights(self.stage, footprint.residency, self.device, private, repack)
            if self._streamer is not None:
                stack.callback(self._streamer.close)
            calls = trace(self.stage, self.cache_dtype, self.device)
            if self.draws and self.stage.head is not None:
                calls += calls_to_draw(self.stage.head, self.device)
            self.fallbacks = check_kernels(self.kernels, job.kernels, self.device, self.dtype, calls)
            if self._streamer is not None:
                self.kernels = Offloading(self.kernels, self._host_kernels(calls), self.device, sources, self._streamer)
            # A graph that is cut keeps what passes each cut, which for prompts would be too much.
            is_cut = job.most_recorded is not None or job.share_gpus or bool(self.fallbacks)
            self.records_prompts = self.kernels.records_ahead and not is_cut
            if self.records_prompts:
                self.records_prompts = not reads_chunks(self.stage, self.kernels, self.cache_dtype, self.device)
            self.close = stack.pop_all().close
        if job.most_recorded is not None:
            self.kernels.recorded_sizes = [size for size in self.kernels.recorded_sizes if size <= job.most_recorded]

    def _host_kernels(self, calls: list[Call]) -> Kernels:
        if self.device.type == "cpu":
            return self.kernels
        calls = [call for call in calls if isinstance(call.weight, Offloaded) or call.operation == "swiglu"]
        host = "reference" if self._job.kernels == "reference" else "auto", torch.device("cpu"), torch.float32
        kernels = select_kernels(*host)
        self.fallbacks += [f"{label} on the host" for label in check_kernels(kernels, *host, calls)]
        return kernels

    def most_pages(self) -> int:
        """The size of the KV cache that fits. Whatever else takes memory on the GPU must exist by now.

        The CUDA graphs for prefill take their memory out of it, or are given up.
        """
        size = self._footprint.cache_bytes
        if self.device.type == "cuda":
            with self.memory_for(f"a step of {self._job.max_batch_tokens} tokens"):
                left = memory.vram_left(self._worst_step, self._footprint.wanted_cache_bytes, self._sharers)
            size = min(size, left)
        else:  # the other half is for threads, the kernels' pools and libraries that load later
            size = int(min(size, (memory.address_space_left() - self._footprint.step_bytes) / 2))
        if self._streamer is not None:
            self._streamer.streamed_bytes = 0
        a_page = PageTables.entries(self._paged_groups, self._job.max_seqs, 1)
        longest = min(pages_for(self._job.context), self._footprint.pages_in(size))
        if self.device.type == "cuda":  # a CPU touches only the entries that it uses
            size -= torch.int32.itemsize * a_page * longest
        if self.records_prompts:
            graphs = self._footprint.prompt_graph_bytes(size)
            self.records_prompts, size = graphs is not None, size - (graphs or 0)
        pages = self._footprint.pages_in(size)
        return pages if a_page * longest <= MOST_ENTRIES else min(pages, MOST_ENTRIES // a_page)

    def _worst_step(self) -> None:
        graphs = torch.empty(self._footprint.head_graph_bytes, dtype=torch.uint8, device=self.device)  # to come
        profile_run(self._job, self.stage, self.kernels, self.cache_dtype, self.device)
        del graphs

    @property
    def _paged_groups(self) -> int:
        return sum(not group.recurrent for group in self.stage.state_groups)

    def runner(self, pages: int, all_reduce: AllReduce, ladder: Ladder) -> Runner:
        """With a new cache, which has `pages` in its first group."""
        job = self._job
        sizes = [size + 1 for size in pool_sizes(job, self.stage.state_groups, pages)]
        cache = self.stage.allocate_cache(sizes, self.cache_dtype, self.device)
        tables = PageTables(sizes[: self._paged_groups], job.max_seqs, min(pages, pages_for(job.context)), self.device)
        return Runner(self.stage, cache, tables, sizes[-1], self.kernels, all_reduce, ladder, self.draws)

    def figures(self) -> dict[str, Any]:
        streamed = 0 if self._streamer is None else self._streamer.streamed_bytes
        return {**self._footprint.figures(self._rank), "peak_rss_bytes": memory.peak_rss(), "streamed_bytes": streamed}
