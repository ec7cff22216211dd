"""A rank's data paths, between stages and within one. Messages have no tags, so only their order pairs them."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from parallel.machine.cores import polite_threads
from parallel.machine.stopwatch import Stopwatch
from parallel.mapping import Mapping
from parallel.messages.collectives import Collectives, CpuCollectives
from parallel.messages.world import PATIENCE, talking_to, wait
from parallel.starting.place import Place


class Links:
    """Every rank must build its links at the same point, because making a group involves them all."""

    def __init__(self, mapping: Mapping, place: Place, device: torch.device, stopwatch: Stopwatch) -> None:
        rank = place.rank
        self.previous, self.next = mapping.previous(rank), mapping.next(rank)
        self.tp_size, self.device = mapping.tp_size, device
        self._mapping, self._rank = mapping, rank
        self._copies = None
        self._pipe = self._group(range(mapping.world_size)) if mapping.pp_size > 1 else None
        self._stage = list(map(self._group, mapping.tp_groups))[rank // self.tp_size] if self.tp_size > 1 else None
        self._inbound = torch.get_device_module(device).Stream()
        self._collectives: Collectives | None = None
        if self._stage is not None and device.type == "cpu":
            hosts = [place.hosts[peer] for peer in mapping.tp_groups[rank // self.tp_size]]
            self._collectives = CpuCollectives(self._stage, stopwatch, hosts)
        elif self._stage is not None:
            self._collectives = Collectives(self._stage, stopwatch)

        # NCCL connects, and takes its memory, at first use. That must precede sizing the cache and any capture.
        self.all_gather(torch.zeros(1, device=device))
        if self.previous is not None:
            self.receive(1, 1)
        if self.next is not None:
            wait([self.post(torch.zeros(1, 1, device=device))])

    @property
    def unshared(self) -> str | None:
        return None if self._collectives is None else self._collectives.unshared

    def open_for_training(self) -> None:
        mapping = self._mapping
        if mapping.dp_size > 1:
            ranks = range(mapping.world_size)
            copies = ([rank for rank in ranks if mapping.stage(rank) == stage] for stage in range(mapping.pp_size))
            self._copies = list(map(self._group, copies))[mapping.stage(self._rank)]

    def _group(self, ranks: Sequence[int]) -> Any:
        with talking_to("another rank"):
            if self.device.type == "cpu":
                with polite_threads():
                    return dist.new_group(list(ranks), PATIENCE, "gloo")
            # Registering a graph's buffers makes ranks wait for each other inside a capture, which one may have left.
            os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")
            # NCCL keeps its own timeout, since a rank waits on it only within a step.
            return dist.new_group(list(ranks), backend="nccl")

    def close(self, orderly: bool) -> None:
        if self._collectives is not None:
            self._collectives.close()
        for group in (self._pipe, self._stage, self._copies):
            if group is not None and orderly:
                dist.destroy_process_group(group)
            elif group is not None and self.device.type == "cuda":
                group.abort()  # destroying would wait for transfers that may never end

    def summing(self, x: Tensor) -> Callable[[], None]:
        """The action that sums `x` in place over a stage of several ranks."""
        assert self._collectives is not None
        return self._collectives.summing(x)

    def sum_copies(self, x: Tensor) -> None:
        """In place, over the ranks of this stage in all the replicas."""
        if (group := self._copies or self._stage) is not None and x.numel():
            with talking_to("a rank with the same layers"):
                dist.all_reduce(x, group=group)

    def all_gather(self, x: Tensor) -> Tensor:
        return x[None] if self._collectives is None else self._collectives.gather(x)

    def receive(self, tokens: int, width: int, backward: bool = False) -> Tensor:
        peer = self.next if backward else self.previous
        # NCCL starts a transfer after all that is queued on the current stream: here nothing, not the previous step.
        with talking_to(f"rank {peer}"):
            with torch.get_device_module(self.device).stream(self._inbound):
                hidden = torch.empty(tokens, width, device=self.device)
                work = dist.irecv(hidden, peer, group=self._pipe)
            assert work is not None
            work.wait()
        if hidden.is_cuda:
            hidden.record_stream(torch.cuda.current_stream())
        return hidden

    def post(self, hidden: Tensor, backward: bool = False) -> dist.Work:
        """Start sending. The next step does not wait for it."""
        peer = self.previous if backward else self.next
        with talking_to(f"rank {peer}"):
            work = dist.isend(hidden, peer, group=self._pipe)
        assert work is not None
        return work
