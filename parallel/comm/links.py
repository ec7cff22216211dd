"""A rank's data paths, between stages and within one. Messages have no tags, so only their order pairs them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from parallel.comm import nccl, one_shot
from parallel.comm.collectives import Collectives, CpuCollectives, StagedCollectives
from parallel.comm.gpu_collectives import GpuCollectives
from parallel.comm.pipes import Pipes
from parallel.comm.world import PATIENCE, talking_to, wait
from parallel.job import Job
from parallel.machine import hardware
from parallel.machine.cores import polite_threads
from parallel.machine.stopwatch import Stopwatch
from parallel.place import Place

_PIPE_BYTES = 1 << 20  # the most that Linux gives by default


class Links:
    """Every rank must build its links at the same point, because making a group involves them all."""

    def __init__(self, job: Job, place: Place, device: torch.device, width: int, stopwatch: Stopwatch) -> None:
        mapping, rank = job.mapping, place.rank
        self.previous, self.next = mapping.previous(rank), mapping.next(rank)
        self.tp_size, self.device, self.is_staged = mapping.tp_size, device, job.share_gpus
        self._mapping, self._place = mapping, place
        self._wire = torch.device("cpu") if self.is_staged else device  # where the tensors that are sent lie
        self._copies = None
        self._peers = {peer: self._names([peer]) for peer in (self.previous, self.next) if peer is not None}
        self._pipeline = self._group(range(mapping.world_size)) if mapping.pp_size > 1 else None
        self._stage = list(map(self._group, mapping.tp_groups))[rank // self.tp_size] if self.tp_size > 1 else None
        self._inbound = torch.get_device_module(self._wire).Stream()
        self._collectives: Collectives | None = None
        members = mapping.tp_groups[rank // self.tp_size]
        if self._stage is not None and self.is_staged:
            self._collectives = StagedCollectives(self._stage, stopwatch)
        elif self._stage is not None and device.type == "cpu":
            self._collectives = CpuCollectives(self._stage, stopwatch, place.hosts[members.start : members.stop])
        elif self._stage is not None:
            self._collectives = self._on_gpus(job, members, stopwatch)
        self._pipes = Pipes(_PIPE_BYTES)
        if self._pipeline is not None and not self._has_nccl:
            routes = [(a, b) for a, b in ((self.previous, rank), (rank, self.next)) if a is not None and b is not None]
            with talking_to("another rank"):
                self._pipes.open(routes, rank, place.hosts, self._pipeline)
        self._connect(members, job.step_tokens if self._has_nccl else 1, width)

    @property
    def _has_nccl(self) -> bool:
        return self._wire.type == "cuda"

    def _on_gpus(self, job: Job, members: range, stopwatch: Stopwatch) -> GpuCollectives:
        dtype = hardware.dtypes(job.dtype, self.device)[0]
        with self._reaching(members):
            collectives = GpuCollectives(self._stage, stopwatch, self.device, dtype, job.all_reduce)
        failure = f"has not set up the one-shot all-reduce with {(peers := self._names(members))}"
        with nccl.deadline(one_shot.DEADLINE_S, failure, "Turn it off with all_reduce=nccl."), talking_to(peers):
            collectives.try_one_shot()
        return collectives

    def _connect(self, members: range, most_tokens: int, width: int) -> None:
        """NCCL connects, and takes its memory, at first use. That must precede sizing the KV cache and any capture."""
        for tokens in sorted({1, most_tokens}):  # it picks other algorithms and channels for a large message
            hidden = torch.zeros(tokens, width, device=self.device)
            if self._collectives is not None:
                with self._reaching(members):
                    for may_round in False, True:
                        self.summing(hidden, may_round)()
                    self.all_gather(hidden[0])
            for backward in False, True:  # gradients go the other way
                source, target = (self.next, self.previous) if backward else (self.previous, self.next)
                if source is not None:
                    with self._reaching([source]):
                        self.receive(tokens, width, backward)
                if target is not None:
                    with self._reaching([target]):
                        wait(self.post(hidden, backward))

    @contextmanager
    def _reaching(self, ranks: Sequence[int]) -> Iterator[None]:
        peers = self._names(ranks)
        deadline = nccl.deadline(nccl.DEADLINE_S, f"has not reached {peers} through NCCL", nccl.REMEDIES)
        with deadline if self._has_nccl else nullcontext(), talking_to(peers):
            yield
            torch.get_device_module(self._wire).synchronize()  # a transfer that hangs does so on the GPU

    def _names(self, ranks: Sequence[int]) -> str:
        return ", ".join(f"rank {rank} on {self._place.hosts[rank]}" for rank in ranks if rank != self._place.rank)

    @property
    def warning(self) -> str | None:
        return None if self._collectives is None else self._collectives.warning

    def open_for_training(self) -> None:
        mapping = self._mapping
        if mapping.dp_size > 1:
            ranks = range(mapping.world_size)
            copies = ([rank for rank in ranks if mapping.stage(rank) == stage] for stage in range(mapping.pp_size))
            self._copies = list(map(self._group, copies))[mapping.stage(self._place.rank)]
            with self._reaching(dist.get_process_group_ranks(self._copies)):
                self.sum_copies(torch.zeros(1, device=self.device))

    def _group(self, ranks: Sequence[int]) -> Any:
        with talking_to("another rank"):
            if not self._has_nccl:
                with polite_threads():
                    return dist.new_group(list(ranks), PATIENCE, "gloo")
            nccl.configure()
            # NCCL keeps its own timeout, since a rank waits on it only within a step.
            return dist.new_group(list(ranks), backend="nccl")

    def close(self, orderly: bool) -> None:
        self._pipes.close()
        if self._collectives is not None:
            self._collectives.close(orderly)
        for group in (self._pipeline, self._stage, self._copies):
            if group is not None and orderly:
                dist.destroy_process_group(group)
            elif group is not None and self._has_nccl:
                group.abort()  # destroying would wait for transfers that may never end

    def summing(self, x: Tensor, may_round: bool = False) -> Callable[[], None]:
        """The action that sums `x` in place over a stage of several ranks. Only hidden states `may_round`."""
        assert self._collectives is not None
        return self._collectives.summing(x, may_round)

    def sum_copies(self, x: Tensor) -> None:
        """In place, over the ranks of this stage in all the replicas."""
        if (group := self._copies or self._stage) is not None and x.numel():
            with talking_to("a rank with the same layers"):
                dist.all_reduce(total := x.to(self._wire), group=group)
            x.copy_(total)

    def all_gather(self, x: Tensor) -> Tensor:
        return x[None] if self._collectives is None else self._collectives.gather(x)

    def receive(self, tokens: int, width: int, backward: bool = False) -> Tensor:
        peer = self.next if backward else self.previous
        assert peer is not None
        if (data := self._pipes.receive(peer)) is not None:
            return torch.from_numpy(np.frombuffer(data, np.float32)).view(tokens, width).to(self.device)
        # NCCL starts a transfer after all that is queued on the current stream: here nothing, not the previous step.
        with talking_to(self._peers[peer]):
            with torch.get_device_module(self._wire).stream(self._inbound):
                hidden = torch.empty(tokens, width, device=self._wire)
                work = dist.irecv(hidden, peer, group=self._pipeline)
            assert work is not None
            work.wait()
        if hidden.is_cuda:
            hidden.record_stream(torch.cuda.current_stream())
        return hidden.to(self.device)

    def post(self, hidden: Tensor, backward: bool = False) -> list[dist.Work]:
        """Start sending. The next step does not wait for it."""
        peer, hidden = self.previous if backward else self.next, hidden.to(self._wire)
        assert peer is not None
        if hidden.is_cpu and self._pipes.send(peer, hidden.detach().view(-1).view(torch.uint8).numpy().data):
            return []
        with talking_to(self._peers[peer]):
            work = dist.isend(hidden, peer, group=self._pipeline)
        assert work is not None
        return [work]
