"""KV cache groups. Layers with the same kind of state form one, whose pages or slots are allocated together."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Protocol

import torch


@dataclass(frozen=True)
class StateGroup:
    """Pages of keys and values, or else a slot of fixed size for each sequence."""

    recurrent: bool = False
    window: int | None = None  # a token sees itself and the window - 1 before it


FULL, RECURRENT = StateGroup(), StateGroup(recurrent=True)


def in_order(groups: Iterable[StateGroup]) -> list[StateGroup]:
    """`FULL` is always first, even with no layers. The windows follow, and `RECURRENT` is last."""
    return sorted({FULL, *groups}, key=lambda group: (group.recurrent, group.window or 0))


class StateShape(Protocol):
    """What a layer keeps on one rank. A unit is a page or a slot, and `dtype` is the KV cache's."""

    @property
    def group(self) -> StateGroup: ...

    def unit_bytes(self, dtype: torch.dtype) -> int: ...

    def allocate(self, units: int, dtype: torch.dtype, device: torch.device, /) -> Iterable[Any]: ...
