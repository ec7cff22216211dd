"""Which rank does what. Ranks of one stage are neighbours, so that a tensor-parallel group stays on one host."""

from dataclasses import dataclass

from models.weights.slices import Shard


@dataclass(frozen=True)
class Mapping:
    pp_partition: tuple[int, ...]  # layers a stage
    tp_size: int = 1
    moe_ep_size: int | None = None  # None leaves it to each layer's block sizes

    @property
    def pp_size(self) -> int:
        return len(self.pp_partition)

    @property
    def world_size(self) -> int:
        return self.pp_size * self.tp_size

    @property
    def tp_groups(self) -> list[range]:
        """The ranks of each stage."""
        return [range(first, first + self.tp_size) for first in range(0, self.world_size, self.tp_size)]

    @property
    def reporter(self) -> int:
        """The rank that sends sampled tokens back to the scheduler."""
        return self.tp_groups[-1][0]

    def stage(self, rank: int) -> int:
        return rank // self.tp_size

    def shard(self, rank: int) -> Shard:
        return Shard(rank % self.tp_size, self.tp_size, self.moe_ep_size)

    def layers(self, rank: int) -> range:
        first = sum(self.pp_partition[: self.stage(rank)])
        return range(first, first + self.pp_partition[self.stage(rank)])

    def previous(self, rank: int) -> int | None:
        """The rank that this one receives hidden states from."""
        return rank - self.tp_size if rank >= self.tp_size else None

    def next(self, rank: int) -> int | None:
        return rank + self.tp_size if rank + self.tp_size < self.world_size else None
