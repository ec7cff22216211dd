"""Copies from the mapped file to a GPU through two pinned slots, so that one fills while the other is on its way."""

from collections import deque

import torch
from torch import Tensor

SLOT_BYTES = 32 << 20


class Staging:
    def __init__(self, device: torch.device, slot_bytes: int = SLOT_BYTES) -> None:
        event, pinned = torch.get_device_module(device).Event, device.type == "cuda"
        self._slot_bytes = slot_bytes
        self._slots = deque((torch.empty(slot_bytes, dtype=torch.uint8, pin_memory=pinned), event()) for _ in range(2))

    def copy(self, destination: Tensor, source: Tensor) -> None:
        """`destination` is contiguous. Later work on the current stream sees the whole copy."""
        if source.numel() <= self._slot_bytes:
            self._slots.rotate()
            slot, emptied = self._slots[0]
            emptied.synchronize()
            destination.copy_(slot[: source.numel()].view(source.shape).copy_(source), non_blocking=True)
            emptied.record()
        elif len(source) == 1:
            self.copy(destination[0], source[0])
        else:
            count = max(1, self._slot_bytes // source[0].numel())
            for pair in zip(destination.split(count), source.split(count), strict=True):
                self.copy(*pair)
