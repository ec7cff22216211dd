"""Manifold-constrained hyper-connections (mHC): the residual is several streams, side by side in the hidden states."""

from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor

from models.layers.base import Layer, Pass
from models.layers.block import Block, Sublayer
from models.layers.linear import Linear
from models.layers.norm import Norm
from models.ops.interface import Kernels
from models.ops.rowwise import join_columns
from models.ops.streams import read_streams, write_streams
from models.weights.metadata import Metadata
from models.weights.slices import Catalog


@dataclass(frozen=True)
class Streams:
    count: int
    width: int
    eps: float
    iterations: int

    @classmethod
    def read(cls, keys: Metadata) -> Self:
        own = keys.under("hyper_connection")
        if (iterations := own.positive("sinkhorn_iterations", int)) > 1000:
            raise own.error("sinkhorn_iterations", f"should be at most 1000, but is {iterations}")
        return cls(
            own.positive("count", int),
            keys.positive("embedding_length", int),
            own.positive("epsilon", float),
            iterations,
        )


class HyperConnection(Layer):
    """It reads the streams and gives their weighted sum, with the logits from which `write` goes on.

    Every rank has all of it. `norm` has no weight.
    """

    def __init__(self, catalog: Catalog, name: str, streams: Streams, norm: Norm, writes: bool = True) -> None:
        super().__init__()
        logits = streams.count * (2 + streams.count if writes else 1)
        self.streams, self.norm = streams, norm
        self.mix = Linear(catalog, f"{name}_fn", (logits, streams.count * streams.width))
        self.scale = catalog.vector(f"{name}_scale.weight", (3 if writes else 1,))
        self.base = catalog.vector(f"{name}_base.weight", (logits,))

    def forward(self, x: Tensor, kernels: Kernels) -> tuple[Tensor, Tensor]:
        mixes = self.mix(self.norm(x, kernels), kernels)
        weights = mixes, self.scale.values, self.base.values
        return read_streams(kernels, self._apart(x), *weights, self.streams.eps), mixes

    def write(self, x: Tensor, term: Tensor, mixes: Tensor, kernels: Kernels) -> Tensor:
        weights, streams = (mixes, self.scale.values, self.base.values), self.streams
        return write_streams(kernels, self._apart(x), term, *weights, streams.eps, streams.iterations).flatten(1)

    def _apart(self, x: Tensor) -> Tensor:
        return x.unflatten(1, (self.streams.count, self.streams.width))


class MergingNorm(Layer):
    """The model's last norm, of the streams' weighted sum."""

    def __init__(self, connection: HyperConnection, norm: Norm) -> None:
        super().__init__()
        self.connection, self.norm = connection, norm

    def forward(self, x: Tensor, kernels: Kernels) -> Tensor:
        return self.norm(self.connection(x, kernels)[0], kernels)


class HyperBlock(Block):
    """Attention and then experts, each with its connection. The model's first block copies its input to each stream."""

    def __init__(self, attention: Sublayer, experts: Sublayer, first: HyperConnection, second: HyperConnection) -> None:
        super().__init__(attention, experts)
        self.connection, self.second_connection = first, second
        self.declare_last("connection", "norm", "attention", "second_connection", "second_norm", "feed_forward")

    def forward(self, x: Tensor, run: Pass, cache: Any, rows: list[int] | None) -> Tensor:
        kernels, tokens, streams = run.kernels, run.batch.tokens, self.connection.streams
        attention, experts = self.layers()
        if x.shape[1] == streams.width:
            x = join_columns(kernels, [x] * streams.count)

        read, mixes = self.connection(x, kernels)
        run.all_reduce(term := attention(self.get_submodule("norm")(read, kernels), run, cache))
        x = self.connection.write(x, term, mixes, kernels)

        read, mixes = self.second_connection(x, kernels)
        if rows is not None:
            x, read, mixes, tokens = x[rows], read[rows], mixes[rows], tokens[rows]
        if not len(x):
            return x
        experts.choose_by(tokens)
        run.all_reduce(term := experts(self.get_submodule("second_norm")(read, kernels), kernels))
        return self.second_connection.write(x, term, mixes, kernels)
