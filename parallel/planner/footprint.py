"""How a rank divides its memory among weights, KV cache and a step. The planner prints it; the rank obeys it."""

import math
from bisect import bisect_right
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import torch

from models.adapters.loading import adapter_bytes
from models.ladder import MOST_PROMPT_TOKENS, doubling
from models.offload.placement import apply_rules
from models.offload.residency import Item, Part, Residency
from models.stage import Stage
from models.state.paged import pages_for
from parallel.budget import MemoryBudget
from parallel.job import Job
from parallel.machine import hardware
from parallel.planner.workspace import activation_bytes, logit_bytes
from parallel.pools import pool_bytes, request_slots

_CACHE_SHARE = 8  # once weights are offloaded anyway, the cache gets this part of the memory
_GRAPH_SHARE = 4  # the graphs of prompts may take this part of the cache
# Kernels and their checks. A GPU's figure is a guess at CUDA's libraries, Triton's compiler and the pinned slots.
_START_UP = {"cpu": 24 << 20, "cuda": 1 << 30}
_MOST_PAGES = 1 << 26  # a stage with no full attention would have room for any number
_JITTER = 4 << 20  # of a process's size from run to run


class Problem(NamedTuple):
    needed: int  # bytes
    words: str


class Footprint:
    """`stage` has no weights yet, and gets the job's rules applied to it."""

    def __init__(self, job: Job, stage: Stage, budget: MemoryBudget) -> None:
        self.job, self.stage, self.budget = job, stage, budget
        self._whole = Residency.of(stage, apply_rules(stage, job.rules).wishes if job.rules else {})
        self.weight_bytes = self._whole.device_bytes
        # With dtype=auto, a CPU's cache has the size of a GPU's.
        floats = hardware.dtypes(job.dtype, torch.device("cpu"))[1]
        self.cache_dtype = dtype = job.cache_dtype(floats)
        self.kv_bytes_per_token, self._unit_bytes = stage.kv_bytes_per_token(dtype), stage.state_bytes(dtype)

    @cached_property
    def step_bytes(self) -> int:
        """The largest step's working memory, and the adapters, which are attached after the rules are applied."""
        generating = activation_bytes(self.stage, self.job) + logit_bytes(self.stage, self.job)
        return max(generating + self.head_graph_bytes, self.budget.training) + adapter_bytes(self.stage)

    @property
    def head_graph_bytes(self) -> int:
        """The logits that the head's CUDA graphs keep."""
        if self.job.device != "cuda" or (head := self.stage.head) is None:
            return 0
        rows = doubling(min(self.job.max_seqs, self.job.max_batch_tokens), head.rows_at_once(torch.device("cuda")))
        return sum(rows) * len(head.ids) * torch.float32.itemsize

    def prompt_graph_bytes(self, for_cache: int) -> int | None:
        """The memory of the prefill CUDA graphs, out of the `for_cache` bytes, or None if the KV cache cannot spare it.

        They share a pool, which other steps cannot use, and a buffer each for their input and their result.
        """
        job = replace(self.job, max_batch_tokens=min(self.job.max_batch_tokens, MOST_PROMPT_TOKENS))
        size = activation_bytes(self.stage, job) + 2 * job.step_tokens * self.stage.width * torch.float32.itemsize
        return size if size <= min(for_cache - self.wanted_cache_bytes, for_cache // _GRAPH_SHARE) else None

    @cached_property
    def residency(self) -> Residency:
        budget, on_gpu = self.budget, self.budget.device is not None
        residency = self._placed(
            budget.device - self.step_bytes - self._reserved if budget.device is not None else math.inf
        )
        beside = 0 if on_gpu else self.step_bytes + self._reserved
        return residency.paged_past(budget.host - self._fixed_on_host(residency) - beside, budget.device_is_host)

    @cached_property
    def cache_bytes(self) -> int:
        """The most that the KV cache may take. On the host, half of what is spare is left to other programs."""
        spare = self.headroom_bytes - (self._reserved - self.wanted_cache_bytes)
        return self._reserved + max(0, spare // (2 if self.budget.device is None else 1))

    @property
    def repacks(self) -> bool:
        """Whether a CPU copies its weights into a quicker layout.

        The system cannot drop a copy as it does a file's pages, so half of the memory must stay free of them.
        """
        budget = self.budget
        is_spare = 2 * self.weight_bytes <= budget.host and not self.residency.offloaded
        return self.job.repack and budget.device_is_host and is_spare

    def pages_in(self, size: int) -> int:
        """How many pages of the first group fit in `size` bytes, with the other groups' pools that go with them."""
        return bisect_right(range(1, _MOST_PAGES + 1), size, key=self._pools)

    def sequences_of(self, tokens: int) -> int:
        """How many sequences of that length can run at once."""
        pages = self.pages_in(self.cache_bytes)
        slots = request_slots(self.job, self.stage.state_groups, pages)
        return min(slots, self.job.most_running or slots, pages // max(1, pages_for(tokens)))

    @property
    def wanted_cache_bytes(self) -> int:
        return min(self._reserved, self._cache(self.job.cache_tokens.wanted))

    @property
    def headroom_bytes(self) -> int:
        """What is left on the device beside weights, a step and the wanted cache."""
        budget = self.budget
        left = budget.host - self._on_host() if budget.device is None else budget.device - self.residency.device_bytes
        return left - self.step_bytes - self.wanted_cache_bytes

    @property
    def peak_rss_bytes(self) -> int:
        """An estimate, for generating after a full step of prompt, with the least cache that will do."""
        unread = sum(item.nbytes for item in self._kept(self.residency) if item.part == Part.EMBEDDING)
        working = self.step_bytes - logit_bytes(self.stage, self.job) + self._cache(self.job.cache_tokens.least)
        return self._on_host() - unread + (max(working, self.budget.training) if self.budget.device is None else 0)

    def figures(self, rank: int) -> dict[str, Any]:
        return {
            "rank": rank,
            "layers": list(self.stage.layers),
            "weight_bytes": self.weight_bytes,
            "device_weight_bytes": self.residency.device_bytes,
            "kv_bytes_per_token": self.kv_bytes_per_token,
            "state_bytes_per_sequence": self.stage.state_bytes_per_sequence(self.cache_dtype),
        }

    def problem(self) -> Problem | None:
        """Why it does not fit, with the smallest budget that would."""
        budget, least, tokens = self.budget, self._whole.least_on_device, self.job.cache_tokens.least
        working = self.step_bytes + self._cache(tokens)
        lower = (
            f"lower engine.max_batch_tokens or {self.job.cache_key} (now {tokens} tokens of cache), or use more ranks"
        )
        if budget.weights is not None and budget.weights < least:
            keys = "memory.weights" if budget.device is not None else "memory.weights (or on a CPU, memory.device)"
            return Problem(
                least, f"{keys} is too small for the norms and two slots of one row. It needs at least {_up(least)}."
            )
        if budget.device is not None and budget.device < least + working:
            return Problem(
                least + working,
                f"The device has {_down(budget.device)}, too little for the largest step even with every weight "
                f"offloaded. It needs memory.device={_up(least + working)} to be free. Or {lower}.",
            )
        if budget.host < (needed := self._on_host() + (working if budget.device is None else 0)):
            return Problem(
                needed,
                f"The host has {_down(budget.host)}, too little for the largest step even with the weights left in "
                f"their file. It needs memory.host={_up(needed + _JITTER)} to be free. Or {lower}.",
            )
        return None

    def _placed(self, on_device: float) -> Residency:
        cap = math.inf if self.budget.weights is None else self.budget.weights
        return self._whole.within(max(self._whole.least_on_device, min(cap, on_device)))

    @cached_property
    def _reserved(self) -> int:
        """The bytes set aside for the KV cache, before any weight gets a place."""
        least, fair, full = map(self._cache, self.job.cache_tokens)
        budget, unbounded = self.budget, self._placed(math.inf)
        if budget.device is not None:
            total, left = budget.device, budget.device - self.step_bytes
            most_weights, least_weights = unbounded.device_bytes, self._whole.least_on_device
        else:
            total, left = budget.host, budget.host - self.step_bytes - self._fixed_on_host(unbounded)
            most_weights, least_weights = (
                self._mapped(unbounded.paged_past(limit, budget.device_is_host)) for limit in (math.inf, 0)
            )
        if most_weights + fair <= left:
            return fair
        return max(least, min(full, total // _CACHE_SHARE, left - least_weights))

    def _cache(self, tokens: int) -> int:
        return self._pools(pages_for(tokens))

    def _pools(self, pages: int) -> int:
        return pool_bytes(self.job, self.stage.state_groups, pages, self._unit_bytes)

    def _on_host(self) -> int:
        return self._fixed_on_host(self.residency) + self._mapped(self.residency)

    def _fixed_on_host(self, residency: Residency) -> int:
        """The process, and a device that is only a buffer in it."""
        buffer = residency.vectors + 2 * residency.slot if self.budget.device_is_host else residency.device_bytes
        return self.budget.process + _START_UP[self.job.device] + (buffer if self.job.device == "cpu" else 0)

    def _mapped(self, residency: Residency) -> int:
        window = min(residency.offloaded_bytes(paged=True), residency.window_bytes())
        return sum(item.nbytes for item in self._kept(residency)) + window

    def _kept(self, residency: Residency) -> list[Item]:
        """The weights that stay in the host's memory."""
        offloaded, resident_too = residency.offloaded, self.budget.device_is_host
        return [item for item in residency.items if (not offloaded[item].paged if item in offloaded else resident_too)]


def _up(size: int) -> str:
    return f"{-(-size // 2**20)}MiB" if size > 16 << 20 else f"{-(-size // 2**10)}KiB"


def _down(size: int) -> str:
    return f"{size >> 20}MiB" if size > 16 << 20 else f"{size >> 10}KiB" if size >> 10 else f"{size} bytes"
