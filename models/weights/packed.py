"""A weight as its GGUF blocks."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as QuantType
from torch import Tensor

BAND = 32  # rows that the CPU kernels may read together, on any instruction set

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

    panels: Tensor  # of the shape of `data`, with its rows interleaved within each BAND

    def __getitem__(self, index: Index) -> Packed:
        parts = index if isinstance(index, tuple) else (index,)
        rows = parts[-1] if index is not None and len(parts) == self.data.dim() - 1 else slice(None)
        if isinstance(index, Tensor) or not isinstance(rows, slice) or (rows.start or 0) % BAND or rows.step:
            return super().__getitem__(index)
        return Repacked(self.data[index], self.type, self.panels[index])
