"""A back end that also takes offloaded weights, so that layers need not know of them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from models.batch import Batch
from models.offload.source import Source
from models.offload.streamer import Streamer
from models.offload.weight import Offloaded
from models.ops.interface import Activate, Kernels
from models.ops.operation import Operation, Result
from models.weights.packed import Packed

_HOST, _ALL = torch.device("cpu"), slice(None)

# From a piece, its place in the weight and the inputs: the piece's term of the result, and where it is added.
Term = Callable[..., tuple[Tensor, tuple[slice, ...]]]


class Offloading(Kernels):
    def __init__(
        self, kernels: Kernels, host: Kernels, device: torch.device, sources: Sequence[Source], streamer: Streamer
    ) -> None:
        """`kernels` run on the device and `host` on the host. `sources` are in the order of their use."""
        self._kernels, self._host, self._device = kernels, host, device
        self._sources, self._streamer = sources, streamer
        self._host_side = self if device == _HOST else Offloading(host, host, _HOST, (), streamer)
        self.recorded_sizes, self.records_ahead = kernels.recorded_sizes, kernels.records_ahead

    def run(self, operation: Operation[..., Any], arguments: dict[str, Any]) -> Any:
        return self._kernels.run(operation, arguments)

    def fused(self, name: str, arguments: dict[str, Any]) -> Any:
        is_resident = not any(isinstance(weight, Offloaded) for weight in arguments.get("weights", ()))
        return self._kernels.fused(name, arguments) if is_resident else None

    def on_host(self, action: Callable[[], object]) -> None:
        self._kernels.on_host(action)

    def unrecorded(self, compute: Callable[[], Tensor], shape: tuple[int, ...]) -> Tensor:
        return self._kernels.unrecorded(compute, shape)

    def record(self, step: Callable[[], Result]) -> Callable[[], Result]:
        return self._kernels.record(step)

    def begin(self, batch: Batch, rows: int | None = None) -> None:
        decode, tokens = batch.is_decode, {}
        for source in self._sources:
            count = rows if rows is not None and source.item.at_end else batch.n_tokens
            if source.offload.streams(count, decode):
                tokens[source] = count

        def start() -> Tensor:
            for source in self._sources:
                source.chosen = None
            self._streamer.begin(tokens)
            return torch.empty(0)

        start()  # a recording takes its course from this too
        self._kernels.unrecorded(start, (0,))

    def embed(self, tokens: Tensor, table: Packed, first: int) -> Tensor:
        if not isinstance(table, Offloaded) or (self._device == _HOST and not table.source.offload.paged):
            return self._kernels.embed(tokens, _plain(table), first)

        def look_up() -> Tensor:
            out = self._host.embed(tokens.cpu(), _plain(table), first)
            table.source.release()
            return out.to(self._device)

        return self._kernels.unrecorded(look_up, (len(tokens), table.shape[1]))

    def matmul(self, x: Tensor, weight: Packed, bias: Tensor | None = None) -> Tensor:
        if self._is_at_hand(weight):
            return self._kernels.matmul(x, _plain(weight), bias)

        def term(kernels: Kernels, piece: Packed, rows: slice, x: Tensor, *bias: Tensor) -> Any:
            return kernels.matmul(x, piece, bias[0][rows] if bias else None), (_ALL, rows)

        return self._summed(term, weight, (len(x), weight.shape[0]), x, *([] if bias is None else [bias]))

    def head_matmul(self, x: Tensor, weight: Packed, transposed: bool) -> Tensor:
        if self._is_at_hand(weight):
            return self._kernels.head_matmul(x, _plain(weight), transposed)

        def term(kernels: Kernels, piece: Packed, heads: slice, rows: slice, x: Tensor) -> Any:
            read, written = (rows, _ALL) if transposed else (_ALL, rows)
            return kernels.head_matmul(x[:, heads, read], piece, transposed), (_ALL, heads, written)

        return self._summed(term, weight, (*x.shape[:2], weight.shape[2 if transposed else 1]), x)

    def to_experts(self, x: Tensor, weight: Packed, chosen: Tensor, first: int) -> Tensor:
        if self._is_at_hand(weight):
            return self._kernels.to_experts(x, _plain(weight), chosen, first)

        def term(kernels: Kernels, piece: Packed, experts: slice, rows: slice, x: Tensor, chosen: Tensor) -> Any:
            return kernels.to_experts(x, piece, chosen, first + experts.start), (_ALL, _ALL, rows)

        choose = partial(_choose, [weight], chosen, first)
        return self._summed(term, weight, (*chosen.shape, weight.shape[1]), x, chosen, before=choose)

    def from_experts(self, x: Tensor, weight: Packed, chosen: Tensor, first: int, shares: Tensor) -> Tensor:
        if self._is_at_hand(weight):
            return self._kernels.from_experts(x, _plain(weight), chosen, first, shares)

        def term(kernels: Kernels, piece: Packed, experts: slice, rows: slice, *inputs: Tensor) -> Any:
            x, chosen, shares = inputs
            return kernels.from_experts(x, piece, chosen, first + experts.start, shares), (_ALL, rows)

        choose = partial(_choose, [weight], chosen, first)
        return self._summed(term, weight, (len(x), weight.shape[1]), x, chosen, shares, before=choose)

    def feed_forwards(
        self,
        x: Tensor,
        inward: Sequence[Packed],
        activate: Activate,
        down: Packed,
        chosen: Tensor,
        first: int,
        shares: Tensor,
    ) -> Tensor:
        """All the weights learn of the choice at once, and if all are on the host, it is visited once."""
        weights = [*inward, down]
        if all(map(self._is_at_hand, weights)):
            return self._kernels.feed_forwards(
                x, list(map(_plain, inward)), activate, _plain(down), chosen, first, shares
            )
        on_host = all(isinstance(weight, Offloaded) and not weight.streams for weight in weights)
        side, place = (self._host_side, _HOST) if on_host else (self, self._device)

        def compute() -> Tensor:
            _choose(weights, chosen, first)
            routed = chosen.to(place), first, shares.to(place)
            return Kernels.feed_forwards(side, x.to(place), inward, activate, down, *routed).to(self._device)

        return self._kernels.unrecorded(compute, (len(x), down.shape[1]))

    def _is_at_hand(self, weight: Packed) -> bool:
        if not isinstance(weight, Offloaded):
            return True
        return self._device == _HOST and not weight.streams and not weight.source.offload.paged

    def _summed(
        self,
        term: Term,
        weight: Packed,
        shape: tuple[int, ...],
        *inputs: Tensor,
        before: Callable[[], None] = lambda: None,
    ) -> Tensor:
        assert isinstance(weight, Offloaded)
        kernels, place = (self._kernels, self._device) if weight.streams else (self._host, _HOST)

        def compute() -> Tensor:
            before()
            out, moved = None, [tensor.to(place) for tensor in inputs]
            for index, piece in weight.chosen_pieces():
                value, where = term(kernels, piece, *index, *moved)
                if out is None and value.shape == shape:
                    out = value
                else:
                    out = torch.zeros(shape, device=place) if out is None else out
                    out[where] += value
            return torch.zeros(shape, device=self._device) if out is None else out.to(self._device)

        return self._kernels.unrecorded(compute, shape)


def _plain(weight: Packed) -> Packed:
    return Packed(weight.data, weight.type) if isinstance(weight, Offloaded) else weight


def _choose(weights: Sequence[Packed], chosen: Tensor, first: int) -> None:
    experts = chosen.cpu() - first
    for weight in weights:
        if isinstance(weight, Offloaded):
            weight.source.choose(experts)
