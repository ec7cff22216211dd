"""A weight as its GGUF blocks."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as QuantType
from torch import Tensor

ROW_ALIGNMENT = 32  # rows that the CPU kernels may read together, on any instruction set

Index = int | slice | Tensor | tuple[int | slice, ...] | None


@dataclass(frozen=True)
class Packed:
    """A matrix [rows, columns], or a stack of them, one for each expert or head.

    `data` is uint8 [..., rows, bytes a row]. It may be a view of a mapped file: only its last stride is sure to be 1.
    """

    data: Tensor
    type: QuantType

    @property
    def shape(self) -> tuple[int, ...]:
        block, size = GGML_QUANT_SIZES[self.type]
        return (*self.data.shape[:-1], self.data.shape[-1] // size * block)

    def __getitem__(self, index: Index) -> "Packed":
        """Select among the leading dimensions; rows stay whole."""
        return Packed(self.data[index], self.type)

    def part(self, index: Index) -> "Packed":
        """As indexing, but for probing a kernel: of an offloaded weight, this is its plain data on the host."""
        return Packed(self.data[index], self.type)

    def to(self, device: torch.device) -> "Packed":
        return self if self.data.device == device else Packed(self.data.to(device), self.type)

    def pieces(self) -> Iterator[tuple[tuple[slice, ...], "Packed"]]:
        """The weight in parts that a kernel can read, each with its place in the leading dimensions.

        One that is offloaded has several, which may be on the host, and each is valid until the next is asked for.
        """
        yield tuple(slice(0, size) for size in self.data.shape[:-1]), self


@dataclass(frozen=True)
class Repacked(Packed):
    """A weight with a copy that is rearranged for one instruction set's CPU kernels, which read only that.

    `data` stays a view of the file, for any other reader. Its pages take no memory until they are read.
    """

    panels: Tensor  # of the shape of `data`, with its rows interleaved

    def __getitem__(self, index: Index) -> Packed:
        """It stays repacked for whole matrices, and for rows from the start of a band on."""
        *leading, rows, _ = self.data.shape
        parts = () if index is None else index if isinstance(index, tuple) else (index,)
        stays = len(parts) <= len(leading) + 1 and all(isinstance(part, int | slice) for part in parts)
        if stays and len(parts) > len(leading):
            cut = parts[-1]
            stays = isinstance(cut, slice) and cut.indices(rows)[0] % ROW_ALIGNMENT == 0 and cut.step in (None, 1)
        return Repacked(self.data[index], self.type, self.panels[index]) if stays else super().__getitem__(index)

    def part(self, index: Index) -> Packed:
        return self[index]
