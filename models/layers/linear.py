"""Projections by a packed weight, with any bias, scale and LoRA adapter."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor, nn

from models.layers.base import Layer, is_plain
from models.layers.side_path import SidePath, Target
from models.ops.fusions import matmuls
from models.ops.interface import Kernels
from models.ops.rowwise import add
from models.ops.scaling import scale
from models.weights.packed import Packed
from models.weights.slices import Catalog, Matrix


class Fused(NamedTuple):
    """A tensor in which a file may hold several projections, one after another."""

    name: str
    rows: int
    start: int  # of this projection's rows
    is_original: bool = False  # transformers fuses them too, so adapters are trained for the whole


class Linear(Layer):
    """A projection, or some of its rows or columns. A cut of columns gives a partial sum, to be all-reduced."""

    def __init__(
        self,
        catalog: Catalog,
        name: str,
        shape: tuple[int, int],
        rows: range | None = None,
        columns: range | None = None,
        fused: Fused | None = None,
    ) -> None:
        super().__init__()
        ranges = tuple(range(size) if span is None else span for span, size in zip((rows, columns), shape, strict=True))
        places = [Target(name, shape, ranges)]
        if fused is not None and (fused.is_original or f"{fused.name}.weight" in catalog):
            shifted = range(fused.start + ranges[0].start, fused.start + ranges[0].stop)
            places.insert(0, Target(fused.name, (fused.rows, shape[1]), (shifted, ranges[1])))

        def stored(suffix: str) -> Target:
            return next((place for place in places if place.name + suffix in catalog), places[-1])

        weight, bias = stored(".weight"), stored(".bias")
        self.weight = Matrix(catalog.slice(f"{weight.name}.weight", weight.shape, *weight.ranges), "matmul")
        # NVFP4 files scale a whole tensor. Gemma 4 has this name for a vector that is something else.
        is_scaled = f"{weight.name}.scale" in catalog and max(catalog.info(f"{weight.name}.scale").shape) == 1
        self.scale = catalog.vector(f"{weight.name}.scale", (1,)) if is_scaled else None
        # Of the terms of a sum, only the first has the bias.
        has_bias = columns is None or catalog.shard.index == 0
        self.bias = catalog.optional_vector(f"{bias.name}.bias", bias.shape[:1], bias.ranges[0]) if has_bias else None
        targets = places if fused is not None and fused.is_original else reversed(places)
        self.lora = SidePath(*(Target(catalog.prefix + each.name, each.shape, each.ranges) for each in targets))

    def forward(self, x: Tensor, kernels: Kernels) -> Tensor:
        bias = None if self.bias is None else self.bias.values
        if self.scale is None:
            out = kernels.matmul(x, self.weight.packed, bias)
        else:
            out = scale(kernels, kernels.matmul(x, self.weight.packed), 1.0, self.scale.values)
            out = out if bias is None else add(kernels, out, bias.expand(out.shape))
        return self.lora.matmul(out, x, kernels) if self.lora else out


def fusible(layers: Sequence[nn.Module]) -> tuple[list[Packed], list[Tensor | None]] | None:
    """Their weights and biases, unless one is more than its product: scaled, adapted, or a user's operator."""
    plain = [layer for layer in layers if is_plain(layer, Linear) and layer.scale is None and not layer.lora]
    if len(plain) < len(layers):
        return None
    return [each.weight.packed for each in plain], [None if each.bias is None else each.bias.values for each in plain]


def project(x: Tensor, kernels: Kernels, *layers: nn.Module | None) -> Sequence[Tensor]:
    """Applies each layer that is not None to `x`, in one kernel where they can be fused."""
    present = [layer for layer in layers if layer is not None]
    if len(present) > 1 and (parts := fusible(present)):
        return matmuls(kernels, x, *parts)
    return [layer(x, kernels) for layer in present]
