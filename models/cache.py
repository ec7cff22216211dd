"""The paged cache of keys and values."""

from dataclasses import dataclass

import torch
from torch import Tensor

PAGE = 16  # tokens


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


@dataclass(frozen=True)
class LayerCache:
    """Both are [pages, heads, PAGE, size] with any strides but the last. Slots never written may hold NaN."""

    keys: Tensor
    values: Tensor


@dataclass(frozen=True)
class CacheShape:
    heads: int
    key_size: int
    value_size: int
    values_in_keys: bool = False  # latent attention: a value is the start of its key

    @property
    def values_per_token(self) -> int:
        return self.heads * (self.key_size + (0 if self.values_in_keys else self.value_size))

    def allocate(self, pages: int, dtype: torch.dtype, device: torch.device) -> LayerCache:
        # Left unwritten, so that on a CPU a page costs memory only once it is used.
        keys = torch.empty(pages, self.heads, PAGE, self.key_size, dtype=dtype, device=device)
        if self.values_in_keys:
            return LayerCache(keys, keys[..., : self.value_size])
        return LayerCache(keys, keys.new_empty(pages, self.heads, PAGE, self.value_size))
