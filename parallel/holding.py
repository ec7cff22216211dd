"""What one rank holds of a model: its device, its kernels and its loaded stage."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from models.adapters.loading import load_adapters
from models.cache import PAGE
from models.errors import UserError, is_out_of_memory
from models.families.base import Family
from models.kernels.select import select_kernels
from models.stage import weight_bytes, weights_of
from models.weights.loader import Loader
from parallel import hardware, memory
from parallel.job import Job
from parallel.place import Place
from parallel.plan import plan_stage
from parallel.rehearsal import rehearse


class Holding:
    def __init__(self, job: Job, family: Family, place: Place) -> None:
        """Load. This involves no other rank, so that any of them can fail here without holding up the rest."""
        self._job, self._rank = job, place.rank
        with self.memory_for("starting", "Stop what else is using the card"):
            self.device = hardware.bind(job.device, job.threads, place)
        self.dtype, self.cache_dtype = hardware.dtypes(job.dtype, self.device)
        if job.cache_type == "int8":
            self.cache_dtype = torch.int8
        self.stage = plan_stage(family, job.mapping, place.rank)
        self._size, self._host_share = weight_bytes(self.stage), memory.host_share(place)

        remedy = "Raise mapping.pp_size or mapping.tp_size"
        with self.memory_for(f"its {self._size / 2**30:.1f} GiB of weights", remedy):
            load_adapters(self.stage, family, job.adapters, self.device)
            needs = self.stage.needs()
            self.kernels, self.fallbacks = select_kernels(job.kernels, self.device, self.dtype, self.cache_dtype, needs)
            loader = Loader(self.device, resident=self._size < 0.8 * self._host_share)
            for weight in weights_of(self.stage):
                loader.load(weight)

    @contextmanager
    def memory_for(self, what: str, remedy: str = "Lower engine.max_batch_tokens or engine.context") -> Iterator[None]:
        try:
            yield
        except (RuntimeError, MemoryError, OSError) as error:
            if not is_out_of_memory(error):
                raise
            raise UserError(f"There is no memory on {self._job.device} for {what}. {remedy}.") from error

    def most_pages(self) -> int:
        """The cache that there is room for. Whatever else takes memory on a card must exist by now."""
        if self.device.type == "cuda":
            with self.memory_for(f"a step of {self._job.max_batch_tokens} tokens"):
                left = memory.left_on_card(
                    lambda: rehearse(self._job, self.stage, self.kernels, self.cache_dtype, self.device)
                )
        else:
            left = memory.left_on_host(self._host_share, self._size)
        return max(0, left // max(1, PAGE * self.stage.kv_bytes_per_token(self.cache_dtype)) - 1)

    def figures(self) -> dict[str, Any]:
        return {
            "rank": self._rank,
            "layers": list(self.stage.layers),
            "weight_bytes": self._size,
            "device_weight_bytes": self._size,
            "kv_bytes_per_token": self.stage.kv_bytes_per_token(self.cache_dtype),
            "peak_rss_bytes": memory.peak_rss(),
            "streamed_bytes": 0,  # every weight is resident
        }

    def close(self) -> None:
        """Let go of what garbage collection would not."""
