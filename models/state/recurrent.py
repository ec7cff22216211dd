"""State that has one size however long the sequence is."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from models.huge_pages import map_memory
from models.state.groups import RECURRENT

_WORTH_HUGE_PAGES = 16 << 20  # bytes. Each checkpoint touches megabytes of a new slot, in the middle of a decode step


@dataclass(frozen=True)
class RecurrentShape:
    """Always float32, since every token would add its rounding to all that follow."""

    shapes: tuple[tuple[int, ...], ...]  # of a slot's tensors

    group = RECURRENT

    def unit_bytes(self, dtype: torch.dtype) -> int:
        return sum(map(math.prod, self.shapes)) * torch.float32.itemsize

    def allocate(self, slots: int, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, ...]:
        """Each is [slots, *shape]. Slots never written may hold NaN."""
        return tuple(_empty((slots, *shape), device) for shape in self.shapes)


def _empty(shape: tuple[int, ...], device: torch.device) -> Tensor:
    size = math.prod(shape) * torch.float32.itemsize
    if device.type != "cpu" or size < _WORTH_HUGE_PAGES:
        return torch.empty(shape, device=device)
    return torch.from_numpy(map_memory(size, "recurrent state")).view(torch.float32).view(shape)
