"""Hardware as the planner knows it: from a file in conf/cluster/, the user's own, or a survey of the ranks."""

import re
from dataclasses import dataclass
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from parallel.planner.request import MemoryRequest, Size
from parallel.planner.room import Room

Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Count = Annotated[int, Field(ge=1, le=1024)]

# The GiB that are free to a process, and from the datasheets GB/s, dense 16-bit TFLOP/s and GB/s of PCIe.
_CARDS = {
    "3090": (23, 936, 71, 32),
    "4090": (23, 1008, 165, 32),
    "a100": (78, 2039, 312, 32),
    "h100": (78, 3350, 989, 64),
    "h200": (139, 4800, 989, 64),
}
_FREE = 0.975  # of the size in a card's name
_USABLE = 0.95  # of free memory; graphs, fragmentation and other programs take the rest
_FOR_NCCL = 1 << 29
_A_CORE = 10, 0.15  # GB/s and TFLOP/s that the CPU kernels get from one AVX2 core


class _Spec(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)


class Link(_Spec):
    bandwidth: Positive  # GB/s
    latency: Positive  # microseconds


_MEMORY, _PCIE, _ETHERNET = (Link(bandwidth=b, latency=us) for b, us in ((5, 5), (12, 15), (1.25, 100)))


class Card(_Spec):
    model: str = "card"
    count: Count = 1
    memory: Size
    bandwidth: Positive = 1000
    tflops: Positive = 100
    pcie: Positive = 32

    @model_validator(mode="before")
    @classmethod
    def _from_catalog(cls, given: Any) -> Any:
        given = {"model": given} if isinstance(given, str | int) else given
        if not isinstance(given, dict):
            return given
        model = str(given.get("model")).lower()
        if stated := re.search(r"(\d+) ?gi?b?\b", model):  # as in A100-40GB
            given = {"memory": int(_FREE * int(stated[1])) << 30} | given
        for name, (gib, bandwidth, tflops, pcie) in _CARDS.items():
            if re.search(rf"{name}(?!\d)", model):
                return {"memory": gib << 30, "bandwidth": bandwidth, "tflops": tflops, "pcie": pcie} | given
        if "memory" not in given:
            raise ValueError(f"give its memory, since it is none of {', '.join(_CARDS)}")
        return given


class Node(_Spec):
    count: Count = 1
    cards: list[Card] = []
    ranks: Count = 1  # where it has no cards
    memory: Size
    cores: int = Field(16, ge=1)
    bandwidth: Positive = 80  # of its memory
    link: Link | None = None  # between its ranks

    @property
    def devices(self) -> list[Card | None]:
        return [card for card in self.cards for _ in range(card.count)] or [None] * self.ranks


@dataclass(frozen=True)
class Speed:
    bandwidth: float  # bytes a second
    rate: float  # operations a second


@dataclass(frozen=True)
class Seat:
    """One rank's hardware."""

    node: int
    name: str
    room: Room
    device: Speed
    host: Speed
    copy_rate: float  # bytes a second from the host to the device
    link: Link
    network: Link

    def link_to(self, other: "Seat") -> Link:
        return self.link if other.node == self.node else self.network


class Cluster(_Spec):
    nodes: list[Node] = Field(min_length=1)
    network: Link = _ETHERNET

    @model_validator(mode="after")
    def _is_one_job(self) -> Self:
        if len({bool(node.cards) for node in self.nodes}) > 1:
            raise ValueError("either all nodes have cards, or none has")
        if self.size > 4096:
            raise ValueError("a cluster has at most 4096 ranks")
        return self

    @property
    def size(self) -> int:
        return sum(node.count * (sum(card.count for card in node.cards) or node.ranks) for node in self.nodes)

    @property
    def device(self) -> str:
        return "cuda" if self.nodes[0].cards else "cpu"

    def seats(self, ranks: int, budgets: MemoryRequest, process_bytes: int) -> list[Seat]:
        """The first `ranks` of them. `process_bytes` is what a rank takes before it has a model."""
        seats: list[Seat] = []
        for index, node in enumerate(kind for kind in self.nodes for _ in range(kind.count)):
            devices = node.devices[: ranks - len(seats)]
            for card in devices:
                cores = max(1, node.cores // len(devices))
                host = Speed(1e9 * min(cores * _A_CORE[0], node.bandwidth / len(devices)), 1e12 * cores * _A_CORE[1])
                free = None if card is None else max(0, int(_USABLE * card.memory) - _FOR_NCCL * (ranks > 1))
                room = Room(int(_USABLE * node.memory) // len(devices), process_bytes, free)
                room = room.within(*budgets.of(len(seats), ranks))
                if card is None:
                    rest = f"{cores} core(s)", room, host, host, host.bandwidth, node.link or _MEMORY
                else:
                    device = Speed(1e9 * card.bandwidth, 1e12 * card.tflops)
                    rest = card.model, room, device, host, min(1e9 * card.pcie, host.bandwidth), node.link or _PCIE
                seats.append(Seat(index, *rest, self.network))
        return seats
