"""The paged KV cache. A page is vLLM's block. Its type is a float type, or `torch.int8` for bytes with scales."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from models.state.groups import StateGroup

PAGE = 16  # tokens
BLOCK = 32  # values of an 8-bit cache that share a scale


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


@dataclass(frozen=True)
class Int8Pages:
    """Stands in for a tensor of floats. A value is its byte times the scale of its block, as in GGUF's Q8_0."""

    data: Tensor  # int8, [..., size]
    scales: Tensor  # float16, [..., blocks]; a row's last block may be short
    block: int  # a power of two

    dtype = torch.int8

    @property
    def shape(self) -> torch.Size:
        return self.data.shape

    @property
    def device(self) -> torch.device:
        return self.data.device

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, index: Any) -> "Int8Pages":
        """Whole rows, or `[..., start:stop]` for whole blocks of every row."""
        if not (isinstance(index, tuple) and index[0] is ...):
            return Int8Pages(self.data[index], self.scales[index], self.block)
        start, stop, _ = index[1].indices(self.shape[-1])
        assert start % self.block == 0 and (stop % self.block == 0 or stop == self.shape[-1])
        return Int8Pages(self.data[index], self.scales[..., start // self.block : -(-stop // self.block)], self.block)

    def __setitem__(self, rows: Any, x: Tensor) -> None:
        """Round floats into whole rows. A NaN or an infinity makes its block's scale, and so the block, not finite."""
        size = x.shape[-1]
        blocks = torch.nn.functional.pad(x, (0, -size % self.block)).unflatten(-1, (self.scales.shape[-1], self.block))
        scales = blocks.abs().amax(-1, keepdim=True) / 127
        self.data[rows] = (blocks * (1 / scales.clamp(min=1e-30))).round().flatten(-2)[..., :size].to(torch.int8)
        self.scales[rows] = scales[..., 0].half()

    def float(self) -> Tensor:
        return self.scales.float().repeat_interleave(self.block, -1)[..., : self.shape[-1]] * self.data

    def zero_(self) -> None:
        self.data.zero_()
        self.scales.zero_()


Pages = Tensor | Int8Pages


def parts_of(pages: Pages) -> tuple[Tensor, Tensor | None, int]:
    """Pages as a kernel takes them: the data, and its scales and block size if it has any."""
    return (pages, None, 0) if isinstance(pages, Tensor) else (pages.data, pages.scales, pages.block)


@dataclass(frozen=True)
class LayerCache:
    """One layer's KV cache. Both are [pages, heads, PAGE, size], with any strides but the last.

    Slots that were never written may hold NaN.
    """

    keys: Pages
    values: Pages

    def __iter__(self) -> Iterator[Pages]:
        return iter((self.keys, self.values))


class BorrowedCache(LayerCache):
    """The cache of an earlier layer with the same keys and values. Only that layer writes it."""


@dataclass(frozen=True)
class CacheShape:
    heads: int
    key_size: int
    value_size: int
    values_in_keys: bool = False  # latent attention: a value is the start of its key
    transient: bool = False  # it lasts for one operation, so rounding it to 8 bits would save nothing
    window: int | None = None

    @property
    def group(self) -> StateGroup:
        return StateGroup(window=self.window)

    def unit_bytes(self, dtype: torch.dtype) -> int:
        return PAGE * self.bytes_per_token(dtype)

    def bytes_per_token(self, dtype: torch.dtype) -> int:
        sizes = (self.key_size,) if self.values_in_keys else (self.key_size, self.value_size)
        scales = sum(map(self._blocks, sizes)) if dtype == torch.int8 else 0
        return self.heads * (sum(sizes) * dtype.itemsize + scales * torch.float16.itemsize)

    def allocate(self, pages: int, dtype: torch.dtype, device: torch.device, page: int = PAGE) -> LayerCache:
        def empty(size: int, dtype: torch.dtype) -> Tensor:
            # Left unwritten, so that on a CPU a page costs memory only once it is used.
            return torch.empty(pages, self.heads, page, size, dtype=dtype, device=device)

        def rows(size: int) -> Pages:
            if dtype != torch.int8:
                return empty(size, dtype)
            if self.transient:
                return empty(size, torch.float16)
            return Int8Pages(empty(size, dtype), empty(self._blocks(size), torch.float16), self._block)

        keys = rows(self.key_size)
        return LayerCache(keys, keys[..., : self.value_size] if self.values_in_keys else rows(self.value_size))

    @property
    def _block(self) -> int:
        """A latent is stored apart from the rest of its key, so a block must end where it does."""
        return math.gcd(BLOCK, self.value_size) if self.values_in_keys else BLOCK

    def _blocks(self, size: int) -> int:
        return -(-size // self._block)
