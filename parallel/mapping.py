"""Each rank's place in data, pipeline and tensor parallelism. A stage's ranks are neighbours, to share a host."""

from dataclasses import dataclass

from models.weights.slices import Shard


@dataclass(frozen=True)
class Mapping:
    pp_partition: tuple[int, ...]  # layers a stage
    tp_size: int = 1
    moe_ep_size: int | None = None  # None leaves it to each layer's block sizes
    dp_size: int = 1  # replicas, each a whole pipeline
    shares: tuple[int, ...] = ()  # each rank's part of its stage, in proportion; none means even shards

    @property
    def pp_size(self) -> int:
        return len(self.pp_partition)

    @property
    def replica_size(self) -> int:
        return self.pp_size * self.tp_size

    @property
    def world_size(self) -> int:
        return self.dp_size * self.replica_size

    @property
    def tp_groups(self) -> list[range]:
        """The ranks of each stage, replica by replica."""
        return [range(first, first + self.tp_size) for first in range(0, self.world_size, self.tp_size)]

    def replica(self, rank: int) -> int:
        return rank // self.replica_size

    def ranks(self, replica: int) -> range:
        return range(replica * self.replica_size, (replica + 1) * self.replica_size)

    def reporter(self, replica: int) -> int:
        """The rank that sends a replica's sampled tokens back to the scheduler."""
        return self.ranks(replica).stop - self.tp_size

    def stage(self, rank: int) -> int:
        return rank % self.replica_size // self.tp_size

    def shard(self, rank: int) -> Shard:
        index = rank % self.tp_size
        shares = self.shares[rank - index : rank - index + self.tp_size]
        return Shard(index, self.tp_size, self.moe_ep_size, shares if len(set(shares)) > 1 else ())

    def layers(self, rank: int) -> range:
        first = sum(self.pp_partition[: self.stage(rank)])
        return range(first, first + self.pp_partition[self.stage(rank)])

    def previous(self, rank: int) -> int | None:
        """The rank that this one receives hidden states from."""
        return rank - self.tp_size if self.stage(rank) > 0 else None

    def next(self, rank: int) -> int | None:
        return rank + self.tp_size if self.stage(rank) + 1 < self.pp_size else None
