"""Sums and gathers over the ranks of a stage."""

import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from models.ops.cpu.all_reduce import SharedMemoryAllReduce, make_shared_file, shared_file
from models.ops.cpu.library import NotBuiltError, installed_library
from parallel.comm.world import talking_to, wait
from parallel.machine.stopwatch import Stopwatch

# Bytes from a host, in one round. Past that, a ring's many rounds of small parts are the quicker.
_MOST_SENT_WHOLE = 1 << 19


class Collectives:
    """Those of torch.distributed."""

    warning: str | None = None  # for the user, if a faster way has failed

    def __init__(self, group: Any, stopwatch: Stopwatch) -> None:
        self._group, self._stopwatch = group, stopwatch
        self._ranks, self._index = dist.get_process_group_ranks(group), dist.get_rank(group)
        self._name = f"one of the ranks {self._ranks[0]} to {self._ranks[-1]}"

    def summing(self, x: Tensor, may_round: bool = False) -> Callable[[], None]:
        """The action that sums `x` in place. All ranks get the same bits; if it `may_round`, perhaps only 16."""
        assert x.is_contiguous()  # gloo gives wrong sums for other views, without an error
        return partial(self._talk, self._sum, x)

    def gather(self, x: Tensor) -> Tensor:
        out = x.new_empty(len(self._ranks), *x.shape)
        self._talk(dist.all_gather, list(out), x.contiguous(), group=self._group)
        return out

    def close(self, orderly: bool = True) -> None:
        pass

    def _sum(self, x: Tensor) -> None:
        dist.all_reduce(x, group=self._group)

    def _talk(self, action: Callable[..., object], *arguments: Any, **options: Any) -> None:
        with talking_to(self._name), self._stopwatch.paused():
            action(*arguments, **options)


class StagedCollectives(Collectives):
    """Through the host's memory and gloo, for ranks that share a GPU, which NCCL refuses."""

    def gather(self, x: Tensor) -> Tensor:
        return super().gather(x.cpu()).to(x.device)

    def _sum(self, x: Tensor) -> None:
        super()._sum(staged := x.to("cpu", copy=True))
        x.copy_(staged)


class CpuCollectives(Collectives):
    """The ranks of a host sum in shared memory. The first of each then sends one message to each other host."""

    def __init__(self, group: Any, stopwatch: Stopwatch, hosts: Sequence[str]) -> None:
        """`hosts` has the host of each of the group's ranks."""
        super().__init__(group, stopwatch)
        self._on_host: SharedMemoryAllReduce | None = None
        self._firsts = sorted(set(map(hosts.index, hosts)))
        if len(self._firsts) < len(hosts) and not self._share_memory(hosts):
            self.close()
            self._firsts = list(range(len(hosts)))

    def _share_memory(self, hosts: Sequence[str]) -> bool:
        """Whether all could. Containers may have one host name and no memory in common."""
        first, count = hosts.index(hosts[self._index]), hosts.count(hosts[self._index])
        number = secrets.randbits(63)
        try:
            if first == self._index and count > 1:
                with self._noting_failure():
                    make_shared_file(number, count)
            theirs = int(super().gather(torch.tensor([number]))[first])
            if count > 1 and self.warning is None:
                with self._noting_failure():
                    self._on_host = SharedMemoryAllReduce(installed_library(), theirs, self._index - first, count)
            return bool(super().gather(torch.tensor([self.warning is None])).all())
        finally:
            with suppress(OSError):  # most ranks have made none
                shared_file(number).unlink()  # now, since a rank that is killed cannot

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, NotBuiltError) as error:
            self.warning = f"The ranks of a host talk through gloo, which is slower than shared memory: {error}"

    def summing(self, x: Tensor, may_round: bool = False) -> Callable[[], None]:
        if self._on_host is not None and len(self._firsts) == 1:
            return self._on_host.summing(x, self._stopwatch.pauses)
        return super().summing(x)

    def gather(self, x: Tensor) -> Tensor:
        out = x.new_zeros(len(self._ranks), *x.shape)
        out[self._index] = x
        self.summing(out.view(-1).view(torch.int32))()  # zeros change no bit of an integer
        return out

    def close(self, orderly: bool = True) -> None:
        if self._on_host is not None:
            self._on_host.close()
            self._on_host = None

    def _sum(self, x: Tensor) -> None:
        if len(self._firsts) > 2 and (len(self._firsts) - 1) * x.nbytes > _MOST_SENT_WHOLE:
            return super()._sum(x)
        on_host = (lambda: None) if self._on_host is None else self._on_host.summing(x)
        on_host()
        if self._index in self._firsts:
            self._sum_hosts(x)
        else:
            x.zero_()
        on_host()

    def _sum_hosts(self, x: Tensor) -> None:
        terms = {self._ranks[first]: torch.empty_like(x) for first in self._firsts}
        terms[own := self._ranks[self._index]].copy_(x)
        others = [rank for rank in terms if rank != own]
        works: list[Any] = [dist.irecv(terms[rank], rank, group=self._group) for rank in others]
        wait(works + [dist.isend(x, rank, group=self._group) for rank in others])
        x.zero_()
        for term in terms.values():  # in one order, so that all get the same bits
            x += term
