"""A rank's data paths: NCCL on CUDA, gloo on CPU. Messages have no tags, so only their order pairs them."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from parallel.mapping import Mapping
from parallel.world import PATIENCE, talking_to


class Links:
    """Every rank must build its links at the same point, because making a group involves them all."""

    def __init__(self, mapping: Mapping, rank: int, device: torch.device) -> None:
        def group(ranks: range) -> Any:
            backend = "nccl" if device.type == "cuda" else "gloo"
            with talking_to("another rank"):
                return dist.new_group(list(ranks), PATIENCE, backend)

        self.previous, self.next = mapping.previous(rank), mapping.next(rank)
        self.tp_size, self.device = mapping.tp_size, device
        self.wait_s = 0.0  # spent in these calls
        self._pipe = group(range(mapping.world_size)) if mapping.pp_size > 1 else None
        self._stage = [group(ranks) for ranks in mapping.tp_groups][mapping.stage(rank)] if self.tp_size > 1 else None

    def close(self) -> None:
        for group in (self._pipe, self._stage):
            if group is not None:
                dist.destroy_process_group(group)

    @contextmanager
    def _waiting_for(self, peer: str) -> Iterator[None]:
        start = time.perf_counter()
        with talking_to(peer):
            yield
        self.wait_s += time.perf_counter() - start

    def all_reduce(self, x: Tensor) -> None:
        assert x.is_contiguous()  # gloo gives wrong sums for other views, without an error
        with self._waiting_for("a rank of this stage"):
            dist.all_reduce(x, group=self._stage)

    def all_gather(self, x: Tensor) -> Tensor:
        if self.tp_size == 1:
            return x[None]
        out = x.new_empty(self.tp_size, *x.shape)
        with self._waiting_for("a rank of this stage"):
            dist.all_gather(list(out), x.contiguous(), group=self._stage)
        return out

    def receive(self, tokens: int, width: int) -> Tensor:
        hidden = torch.empty(tokens, width, device=self.device)
        with self._waiting_for(f"rank {self.previous}"):
            dist.recv(hidden, self.previous, group=self._pipe)
        return hidden

    def post(self, hidden: Tensor) -> dist.Work:
        with talking_to(f"rank {self.next}"):
            work = dist.isend(hidden, self.next, group=self._pipe)
        assert work is not None
        return work
