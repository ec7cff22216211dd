"""A paged cache of single vectors: one for each token, or one for each block of tokens.

A block's entry lies in the page of its last token. It depends on no later token, so pages can be shared by prefix, and
a rejected draft is simply overwritten.
"""

from dataclasses import dataclass

import torch

from models.state.groups import StateGroup
from models.state.paged import PAGE, CacheShape, Pages


def entries_a_page(every: int) -> int:
    """At least 1. A block that is longer than a page uses that entry in only one of its pages."""
    return -(-PAGE // every)


@dataclass(frozen=True)
class EntryShape:
    size: int
    every: int = 1  # tokens of a block
    window: int | None = None
    exact: bool = False  # float32, whatever the KV cache's type

    @property
    def group(self) -> StateGroup:
        return StateGroup(window=self.window)

    def entry_bytes(self, dtype: torch.dtype) -> int:
        return self._as_keys.bytes_per_token(torch.float32 if self.exact else dtype)

    def unit_bytes(self, dtype: torch.dtype) -> int:
        return entries_a_page(self.every) * self.entry_bytes(dtype)

    def allocate(self, pages: int, dtype: torch.dtype, device: torch.device) -> tuple[Pages]:
        """[pages, 1, entries a page, size]."""
        dtype = torch.float32 if self.exact else dtype
        return (self._as_keys.allocate(pages, dtype, device, entries_a_page(self.every)).keys,)

    @property
    def _as_keys(self) -> CacheShape:
        return CacheShape(1, self.size, self.size, values_in_keys=True)
