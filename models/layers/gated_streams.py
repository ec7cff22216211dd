"""Qwen's hyper-connections: the residual is several streams, which each sublayer reads through a gate for each value.

Every rank has all of these weights.
"""

from typing import Any

from torch import Tensor

from models.layers.base import Layer, Pass
from models.layers.block import Block, Sublayer
from models.layers.linear import Fused, Linear
from models.ops.interface import Kernels
from models.ops.rowwise import join_columns, norm, sigmoid_gate
from models.ops.scaling import scale
from models.ops.streams import add_to_streams, gated_mean
from models.weights.slices import Catalog


class StreamNorm(Layer):
    """RMSNorm of each stream, with a weight of its own: [T, n * E] -> [T, n, E]."""

    def __init__(self, catalog: Catalog, name: str, shape: tuple[int, int], eps: float) -> None:
        super().__init__()
        is_flat = len(catalog.info(f"{name}.weight").shape) == 1
        self.weight = catalog.vector(f"{name}.weight", (shape[0] * shape[1],) if is_flat else shape)
        self.shape, self.eps = shape, eps

    def forward(self, x: Tensor, kernels: Kernels) -> Tensor:
        return norm(kernels, x.unflatten(1, self.shape), self.weight.values.view(self.shape), None, self.eps, False)


class GatedRead(Layer):
    """[T, n * E] -> [T, E]. It stands where other models have a norm."""

    def __init__(self, catalog: Catalog, name: str, shape: tuple[int, int], rank: int, eps: float) -> None:
        super().__init__()
        self.norm, whole = StreamNorm(catalog, f"{name}_norm", shape, eps), shape[0] * shape[1]
        fused = Fused(f"{name}_down_inject", rank + shape[0], 0)
        self.down = Linear(catalog, f"{name}_down", (rank, whole), fused=fused)
        self.up = Linear(catalog, f"{name}_up", (whole, rank))

    def forward(self, x: Tensor, kernels: Kernels) -> Any:
        return self.read(self.norm(x, kernels), kernels)

    def read(self, streams: Tensor, kernels: Kernels) -> Tensor:
        low = scale(kernels, self.down(streams.flatten(1), kernels), 1 / streams.shape[1])[:, None]
        gates = self.up(sigmoid_gate(kernels, low, low)[:, 0], kernels)
        return gated_mean(kernels, streams, gates.view(streams.shape))


class GatedConnection(GatedRead):
    """It also gives the logits by which the sublayer's result is added to each stream."""

    def __init__(self, catalog: Catalog, name: str, shape: tuple[int, int], rank: int, eps: float) -> None:
        super().__init__(catalog, name, shape, rank, eps)
        fused = Fused(f"{name}_down_inject", rank + shape[0], rank)
        self.inject = Linear(catalog, f"{name}_inject", (shape[0], shape[0] * shape[1]), fused=fused)

    def forward(self, x: Tensor, kernels: Kernels) -> tuple[Tensor, Tensor]:
        streams = self.norm(x, kernels)
        return self.read(streams, kernels), self.inject(streams.flatten(1), kernels)


class GatedBlock(Block):
    """Each sublayer's norm is a `GatedConnection`. The model's first block copies its input to each stream."""

    def __init__(self, attention: Sublayer, experts: Sublayer, shape: tuple[int, int]) -> None:
        super().__init__(attention, experts)
        self.shape = shape

    def streams(self, x: Tensor, kernels: Kernels) -> Tensor:
        count, width = self.shape
        return x if x.shape[1] > width else join_columns(kernels, [x] * count)

    def forward(self: Any, x: Tensor, run: Pass, cache: Any, rows: list[int] | None) -> Tensor:
        def added(x: Tensor, term: Tensor, logits: Tensor) -> Tensor:
            run.all_reduce(term)
            return add_to_streams(run.kernels, x.unflatten(1, self.shape), term, logits).flatten(1)

        x = self.streams(x, run.kernels)
        read, logits = self.norm(x, run.kernels)
        x = added(x, self.attention(read, run, cache), logits)
        read, logits = self.second_norm(x, run.kernels)
        if rows is not None:
            x, read, logits = x[rows], read[rows], logits[rows]
        return added(x, self.feed_forward(read, run.kernels), logits) if len(x) else x
