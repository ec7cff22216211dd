"""A worker's page tables (block tables), one for each request slot and paged group. A step sends only changes."""

from collections.abc import Sequence

import numpy as np
import torch

from models.batch import to_device

MOST_ENTRIES = 1 << 28


class PageTables:
    """One flat array, on the host and on the device. A further slot, for padding rows, has each group's last page."""

    def __init__(self, pages: Sequence[int], slots: int, length: int, device: torch.device) -> None:
        """`pages` has the size of each group's pool, and `length` is the most pages of one sequence."""
        self.pool_sizes, self.padding_slot, self.length = pages, slots, length
        self._group_starts = np.arange(len(pages), dtype=np.int32)[:, None] * (slots + 1) * length
        self.host = np.zeros(self.entries(len(pages), slots, length), np.int32)
        self.host[self._group_starts[:, 0] + slots * length] = np.array(pages) - 1
        self.device = torch.from_numpy(self.host).to(device)  # on a CPU, the same memory

    @staticmethod
    def entries(groups: int, slots: int, length: int) -> int:
        return groups * (slots + 1) * length

    def starts(self, slots: np.ndarray) -> np.ndarray:
        """Where these request slots' tables begin in the flat array: [groups, len(slots)]."""
        return self._group_starts + slots * self.length

    def write(self, changes: np.ndarray) -> None:
        """Each row is a group, a slot, an index into its table and a page. Of two for one entry, the later counts."""
        if not len(changes):
            return
        groups, slots, indices, pages = changes.T
        places = self._group_starts[groups, 0] + slots * self.length + indices
        self.host[places] = pages
        if not self.device.is_cpu:
            pairs = to_device(np.stack([places, self.host[places]]), self.device.device)
            self.device[pairs[0]] = pairs[1]
