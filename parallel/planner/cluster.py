"""Hardware as the planner knows it: from a file in conf/cluster/, the user's own, or a survey of the ranks."""

from dataclasses import dataclass
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator, model_validator

from parallel.budget import MemoryBudget
from parallel.planner.figures import Bandwidth, Count, Latency, NetworkBandwidth, Pcie, Rate, Size
from parallel.planner.gpu_names import described
from parallel.planner.request import MemoryRequest

USABLE = 0.95  # of free memory; graphs, fragmentation and other programs take the rest
FOR_NCCL = 1 << 29
A_CORE = 10, 0.15  # GB/s and TFLOP/s that the CPU kernels get from one AVX2 core


class _Spec(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    @field_validator("*", mode="before")
    @classmethod
    def _is_no_switch(cls, value: Any) -> Any:
        if isinstance(value, bool):  # which would count as 1 or 0
            raise ValueError("this cannot be yes or no")
        return value


class Link(_Spec):
    bandwidth: Bandwidth
    latency: Latency


class NvLink(Link):
    """NVLink, or AMD's Infinity Fabric."""


class Network(Link):
    bandwidth: NetworkBandwidth


_MEMORY, _PCIE = Link(bandwidth=5, latency=5), Link(bandwidth=12, latency=15)
_ETHERNET = Network(bandwidth=1.25, latency=100)
_NVLINK_LATENCY = 5


class Card(_Spec):
    """A GPU, as an item of a cluster file's `cards`."""

    model: str = "GPU"
    count: Count = 1
    memory: Size
    bandwidth: Bandwidth = 1000
    tflops: Rate = 100
    pcie: Pcie = 32
    link: Bandwidth | None = None  # NVLink, or its like

    @model_validator(mode="before")
    @classmethod
    def _from_catalog(cls, given: Any, info: ValidationInfo) -> Any:
        """Fills in what the name implies. A survey, whose names come from the driver, passes no context."""
        given = {"model": given} if isinstance(given, str | int) else given
        return described(given, from_driver=not info.context) if isinstance(given, dict) else given


class Node(_Spec):
    count: Count = 1
    cards: list[Card] = []
    ranks: Count = 1  # where it has no cards
    memory: Size
    cores: int = Field(16, ge=1)
    bandwidth: Bandwidth = 80  # of its memory
    link: Link | None = None  # between its ranks

    @model_validator(mode="after")
    def _has_a_rank_for_each_card(self) -> Self:
        if self.cards and "ranks" in self.model_fields_set and self.ranks != len(self.devices):
            raise ValueError("ranks is for a node with no GPUs. Give the GPU a count, as in {model: h100, count: 8}")
        return self

    @property
    def devices(self) -> list[Card | None]:
        return [card for card in self.cards for _ in range(card.count)] or [None] * self.ranks

    @property
    def inner_link(self) -> Link:
        if self.link is not None or not self.cards:
            return self.link or _MEMORY
        slowest = min(card.link or 0 for card in self.cards)
        return NvLink(bandwidth=slowest, latency=_NVLINK_LATENCY) if slowest else _PCIE


@dataclass(frozen=True)
class Speed:
    bandwidth: float  # bytes a second
    rate: float  # operations a second


@dataclass(frozen=True)
class RankHardware:
    node: int
    cores: int
    budget: MemoryBudget
    name: str
    device: Speed
    host: Speed
    copy_rate: float  # bytes a second from the host to the device
    link: Link
    network: Link

    def link_to(self, other: "RankHardware") -> Link:
        return self.link if other.node == self.node else self.network


class Cluster(_Spec):
    nodes: list[Node] = Field(min_length=1)
    network: Network = _ETHERNET

    @model_validator(mode="after")
    def _is_one_job(self) -> Self:
        if len({bool(node.cards) for node in self.nodes}) > 1:
            raise ValueError("either all nodes have GPUs, or none has")
        if self.size > 4096:
            raise ValueError("a cluster has at most 4096 ranks")
        return self

    @property
    def size(self) -> int:
        return sum(node.count * (sum(card.count for card in node.cards) or node.ranks) for node in self.nodes)

    @property
    def device(self) -> str:
        return "cuda" if self.nodes[0].cards else "cpu"

    def hardware(
        self,
        ranks: int,
        given: MemoryRequest,
        process_bytes: int,
        threads: int | None = None,
        draft_bytes: int = 0,
    ) -> list[RankHardware]:
        """The hardware of the first `ranks` ranks. `process_bytes` is what a rank takes before it has a model.

        `draft_bytes` is for a draft model that rank 0 has yet to load.
        """
        hardware: list[RankHardware] = []
        for index, node in enumerate(kind for kind in self.nodes for _ in range(kind.count)):
            devices = node.devices[: ranks - len(hardware)]
            for card in devices:
                cores, draft = max(1, node.cores // len(devices)), 0 if hardware else draft_bytes
                cores = min(cores, threads or cores)
                host = Speed(1e9 * min(cores * A_CORE[0], node.bandwidth / len(devices)), 1e12 * cores * A_CORE[1])
                ram = int(USABLE * node.memory) // len(devices)
                if card is None:
                    budget = MemoryBudget(ram, process_bytes + draft)
                    rest = f"{cores} core(s)", host, host, host.bandwidth
                else:
                    free = int(USABLE * (card.memory - draft)) - FOR_NCCL * (ranks > 1)
                    budget = MemoryBudget(ram, process_bytes, max(0, free))
                    device = Speed(1e9 * card.bandwidth, 1e12 * card.tflops)
                    rest = card.model, device, host, min(1e9 * card.pcie, host.bandwidth)
                budget = budget.within(*given.of(len(hardware), ranks))
                hardware.append(RankHardware(index, cores, budget, *rest, node.inner_link, self.network))
        return hardware
