"""One rank's work for one model: load its slice, then take part in each step. Rank 0 and its followers share it."""

import time
from collections import deque
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from models.batch import Batch
from models.cache import PAGE
from models.errors import UserError
from models.families.base import Family
from models.kernels.select import select_kernels
from models.runner import Runner
from models.stage import weight_bytes, weights_of
from models.weights.loader import Loader
from parallel import hardware
from parallel.links import Links
from parallel.mapping import Mapping
from parallel.place import Place
from parallel.plan import plan_stage
from parallel.sampler import choose
from parallel.step import Choice, Step
from parallel.world import wait

_MOST_LOGITS = 1 << 22  # values at a time: scoring a long chunk would otherwise take more memory than the weights
_SPANS_KEPT = 1024


@dataclass(frozen=True)
class Job:
    """What every rank needs to know in order to load."""

    model: str  # as the user gave it
    path: Path  # where rank 0 found it
    overrides: dict[str, Any]
    mapping: Mapping
    device: str
    threads: int | None
    dtype: str
    kernels: str


class Rank:
    def __init__(self, job: Job, family: Family, place: Place) -> None:
        """Load. This involves no other rank, so that any of them can fail here without holding up the rest."""
        self.place, self.mapping = place, job.mapping
        self.device = hardware.bind(job.device, job.threads, place)
        dtype, self.cache_dtype = hardware.dtypes(job.dtype, self.device)
        self.stage = plan_stage(family, job.mapping, place.rank)
        self.kernels, self.fallbacks = select_kernels(
            job.kernels, self.device, dtype, self.cache_dtype, self.stage.needs()
        )

        size, memory = weight_bytes(self.stage), hardware.host_memory(place)
        loader = Loader(self.device, resident=size < 0.8 * memory)
        try:
            for weight in weights_of(self.stage):
                loader.load(weight)
        except torch.OutOfMemoryError as error:
            raise UserError(
                f"Its {size / 2**30:.1f} GiB of weights do not fit on {self.device}. "
                "Raise mapping.pp_size or mapping.tp_size, or use device=cpu."
            ) from error
        page_bytes = PAGE * self.stage.kv_bytes_per_token(self.cache_dtype)
        self.most_pages = hardware.cache_memory(self.device, memory, size) // max(1, page_bytes)

        self.compute_s = 0.0
        self.spans: deque[tuple[float, float]] = deque(maxlen=_SPANS_KEPT)  # when the latest steps were computed
        self._sending: deque[list[dist.Work]] = deque()

    def start(self, pages: int) -> None:
        """Once every rank has loaded, and all at the same point."""
        self.links = Links(self.mapping, self.place.rank, self.device)
        cache = self.stage.allocate_cache(pages, self.cache_dtype, self.device)
        self._runner = Runner(self.stage, cache, self.kernels, self._all_reduce)
        self._started = time.perf_counter()

    def stop(self) -> None:
        while self._sending:
            wait(self._sending.popleft())
        self.links.close()

    def _all_reduce(self, x: Tensor) -> None:
        if self.mapping.tp_size > 1:
            links = self.links
            self.kernels.on_host(lambda: links.all_reduce(x))

    def keep(self, works: list[dist.Work]) -> None:
        """Hold sends until they must be over: a step has at most two lots, and at most pp_size steps are under way."""
        self._sending.append(works)
        if len(self._sending) > 2 * self.mapping.pp_size:
            wait(self._sending.popleft())

    @torch.inference_mode()
    def run(self, step: Step) -> list[Choice] | None:
        """The last stage gives the step's choices. The others pass it on."""
        links, last = self.links, self.stage.head is not None
        batch = Batch.of(step.chunks, self.device)
        hidden = None if links.previous is None else links.receive(batch.n_tokens, self.stage.width)

        start, waited = time.time(), links.wait_s
        hidden = self._runner(hidden, batch, step.rows if last else None)
        choices = self._choose(hidden, step) if last else None
        self.spans.append((start, time.time()))
        self.compute_s += self.spans[-1][1] - start - (links.wait_s - waited)

        if not last:
            self.keep([links.post(hidden)])
        return choices

    def _choose(self, hidden: Tensor, step: Step) -> list[Choice]:
        head = self.stage.head
        assert head is not None
        at_once = max(1, _MOST_LOGITS * self.mapping.tp_size // head.vocabulary)
        choices: list[Choice] = []
        for start in range(0, len(hidden), at_once):
            rows = slice(start, start + at_once)
            logits = head(hidden[rows], self.kernels)
            choices += choose(logits, head.ids, head.vocabulary, step.wanted[rows], self.links.all_gather)
        return choices

    def figures(self) -> dict[str, Any]:
        size = weight_bytes(self.stage)
        return {
            "rank": self.place.rank,
            "layers": list(self.stage.layers),
            "weight_bytes": size,
            "device_weight_bytes": size,
            "kv_bytes_per_token": self.stage.kv_bytes_per_token(self.cache_dtype),
            "peak_rss_bytes": hardware.peak_rss(),
            "streamed_bytes": 0,  # every weight is resident
            "compute_s": self.compute_s,
            "wait_s": time.perf_counter() - self._started - self.compute_s,
        }
