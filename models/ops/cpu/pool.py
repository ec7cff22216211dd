"""Memory for results, used again as soon as a tensor dies.

malloc hands large blocks back to the system, so each layer of a prefill would fault all of its pages in anew.
"""

import math
import weakref
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from models.huge_pages import give_back, map_memory

_REGION = 1 << 28  # bytes of address space at a time; only the pages in use cost memory
_ALIGNMENT = 64


@dataclass
class _Region:
    memory: np.ndarray
    # Start, stop and the array behind a tensor, which lives as long as any view of that tensor. In order of address.
    lent: list[tuple[int, int, weakref.ref[np.ndarray]]] = field(default_factory=list)

    @cached_property
    def addresses(self) -> range:
        return range(start := self.memory.ctypes.data, start + len(self.memory))

    def take(self, size: int) -> np.ndarray | None:
        """The first gap that is large enough."""
        self.lent = [loan for loan in self.lent if loan[2]() is not None]
        start, index = 0, 0
        while index < len(self.lent) and self.lent[index][0] - start < size:
            start, index = self.lent[index][1], index + 1
        if start + size > len(self.memory):
            return None
        array = self.memory[start : start + size]
        self.lent.insert(index, (start, start + size + -size % _ALIGNMENT, weakref.ref(array)))
        return array


class Pool:
    def __init__(self) -> None:
        self._regions: list[_Region] = []

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if not size:
            return torch.empty(shape, dtype=dtype)
        for region in self._regions:
            if (array := region.take(size)) is not None:
                return torch.from_numpy(array).view(dtype).view(shape)
        self._regions.append(_Region(map_memory(max(size, _REGION))))
        return self.empty(shape, dtype)

    def holds(self, tensor: Tensor) -> bool:
        address = tensor.data_ptr()
        return any(address in region.addresses for region in self._regions)

    def forget(self) -> None:
        """Lend all the memory again, even where tensors still live."""
        for region in self._regions:
            region.lent.clear()

    def close(self) -> None:
        """Frees the memory now. Reference cycles may keep its tensors until a full collection."""
        while self._regions:
            give_back(self._regions.pop().memory)
