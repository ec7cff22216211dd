"""The adapter's values and AdamW's moments.

A rank holds those of its stage's layers whole, on the host, and cuts its shard from them for each step. They are a
small fraction of the weights, they leave a GPU's memory to the cache, and no mapping shows in what is saved.
"""

import zlib
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from models.adapters.contents import Factors
from parallel.comm.world import talking_to
from parallel.mapping import Mapping
from parallel.training.messages import Pair, unflatten

_BETAS, _EPSILON = (0.9, 0.999), 1e-8


class State:
    """`tensor` is [3, values]: the values, and the running means of their gradients and of the gradients' squares."""

    def __init__(self, layout: Sequence[Pair], mapping: Mapping, rank: int) -> None:
        self._mapping, self._rank = mapping, rank
        self.layout = [pair for pair in layout if pair.layer in mapping.layers(rank)]
        firsts = range(0, mapping.replica_size, mapping.tp_size)
        self._sizes = {first: sum(p.size for p in layout if p.layer in mapping.layers(first)) for first in firsts}
        self.tensor = torch.zeros(3, sum(pair.size for pair in self.layout))

    def start(self, given: dict[str, Factors], seed: int) -> None:
        """Where nothing is `given`, A is random as in peft, by its name alone, and B is zero."""
        for name, pair in unflatten(self.tensor[0], self.layout).items():
            if name in given:
                pair.a.copy_(given[name].a)
                pair.b.copy_(given[name].b)
            else:
                generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
                bound = pair.a.shape[1] ** -0.5
                pair.a.uniform_(-bound, bound, generator=generator)

    def update(self, grad: Tensor, step: int, learning_rate: float, weight_decay: float) -> None:
        """`step` counts from 1. `grad` is used up."""
        values, mean, square = self.tensor
        mean.lerp_(grad, 1 - _BETAS[0])
        square.mul_(_BETAS[1]).addcmul_(grad, grad, value=1 - _BETAS[1])
        spread = torch.div(square, 1 - _BETAS[1] ** step, out=grad).sqrt_().add_(_EPSILON)
        values.mul_(1 - learning_rate * weight_decay)
        values.addcdiv_(mean, spread, value=-learning_rate / (1 - _BETAS[0] ** step))

    def gather(self, own: Tensor) -> Tensor | None:
        """Rank 0 gets all the stages' parts of something that is laid out like `tensor`."""
        with talking_to("another rank"):
            if self._rank:
                if self._sizes.get(self._rank):
                    dist.send(own.contiguous(), 0)
                return None
            parts = {first: own.new_empty(*own.shape[:-1], size) for first, size in self._sizes.items() if first}
            for first, part in parts.items():
                if part.numel():
                    dist.recv(part, first)
        return torch.cat([own, *parts.values()], -1)

    def scatter(self, whole: Tensor | None) -> None:
        """Take `tensor` from the whole, which only rank 0 has."""
        with talking_to("another rank"):
            if whole is None:
                if self.tensor.numel():
                    dist.recv(self.tensor, 0)
                return
            parts = whole.split(list(self._sizes.values()), 1)
            self.tensor.copy_(parts[0])
            for rank in range(1, self._mapping.world_size):
                if (part := parts[self._mapping.stage(rank)]).numel():
                    dist.send(part.contiguous(), rank)
