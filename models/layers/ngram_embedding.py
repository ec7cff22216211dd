"""An embedding of each token's last n-grams, looked up by their hashes and added to the residual streams."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from models.layers.base import AttentionLayer, MixingCost, Pass
from models.layers.block import Sublayer
from models.layers.convolution import Convolution
from models.layers.gated_streams import GatedBlock, StreamNorm
from models.layers.linear import Linear
from models.ops.ngrams import LARGEST_HASH, gate_by_match, hash_ngrams, recent_tokens
from models.ops.rowwise import add
from models.ops.scaling import scale
from models.state.recurrent import RecurrentShape
from models.weights.metadata import Metadata
from models.weights.slices import Catalog, Matrix

_TABLE = "per_layer_token_embd"
_MOST_ROWS = 1 << 31


@dataclass(frozen=True)
class Hashing:
    """The arguments of `hash_ngrams`, with flat lists."""

    end: int
    multipliers: list[int]
    sizes: list[int]
    offsets: list[int]

    @classmethod
    def read(cls, keys: Metadata, rows: int) -> Self:
        def numbers(key: str, count: int, least: int, most: int) -> list[int]:
            items = keys.array(key, int)[:count]
            if len(items) < count or not all(least <= item <= most for item in items):
                raise keys.error(key, f"should be {count} numbers from {least} to {most}")
            return items

        if (length := keys.get("ngram_size", int)) < 2:
            raise keys.error("ngram_size", f"should be at least 2, but is {length}")
        if not 0 <= (end := keys.get("eos_token_id", int)) < _MOST_ROWS:
            raise keys.error("eos_token_id", f"should be a token's id, but is {end}")
        heads, rows = (length - 1) * keys.positive("heads_per_ngram", int), min(rows, _MOST_ROWS)
        sizes, offsets = numbers("head_vocab_sizes", heads, 1, rows), numbers("head_offsets", heads, 0, rows)
        if (needed := max(map(sum, zip(sizes, offsets, strict=True)))) > rows:
            raise keys.error("head_offsets", f"needs {needed} rows, and {_TABLE} has {rows}")
        return cls(end, numbers("layer_multipliers", length, 0, LARGEST_HASH), sizes, offsets)

    def on(self, device: torch.device) -> tuple[Tensor, ...]:
        by_length = torch.tensor([self.sizes, self.offsets], device=device).view(2, len(self.multipliers) - 1, -1)
        return torch.tensor(self.multipliers, device=device), *by_length


class NgramEmbedding(AttentionLayer):
    """The table is split by rows, and every rank has all the rest. It gives the whole term, not a rank's."""

    state: RecurrentShape
    inner_sums = ("lookup of n-grams",)

    def __init__(self, catalog: Catalog, keys: Metadata, shape: tuple[int, int], eps: float) -> None:
        super().__init__()
        top, keys, (count, width) = Catalog(catalog.header, catalog.shard), keys.under("ple"), shape
        rows, size = (info := top.info(f"{_TABLE}.weight")).shape[0], info.shape[-1]
        self.hashing, self.rows, self.width = Hashing.read(keys, rows), catalog.shard.cut(rows), count * width
        self.table = Matrix(top.slice(f"{_TABLE}.weight", (rows, size), self.rows), "embed", usage=0)
        self.scale = top.optional_vector(f"{_TABLE}.scale", (1,))
        self.looked_up, length = len(self.hashing.sizes) * size, len(self.hashing.multipliers)
        self.key = Linear(catalog, "ple_key", (self.width, self.looked_up))
        self.value = Linear(catalog, "ple_value", (width, self.looked_up))
        self.key_norm, self.query_norm, self.conv_norm = (
            StreamNorm(catalog, f"ple_norm_{name}", shape, eps) for name in ("key", "query", "conv")
        )
        taps = keys.positive("conv_kernel", int)
        self.conv = Convolution(catalog, "ple_conv1d", self.width, taps, range(self.width), dilation=length)
        self.state = RecurrentShape(((length - 1, 1), self.conv.history))
        self._constants: tuple[Tensor, ...] = ()

    def forward(self, x: Tensor, run: Pass, cache: Sequence[Tensor]) -> Tensor:
        kernels = run.kernels
        self._constants = self._constants or self.hashing.on(x.device)  # a CUDA graph cannot hold a copy from the host
        rows = hash_ngrams(kernels, recent_tokens(kernels, cache[0], run.batch), self.hashing.end, *self._constants)
        run.all_reduce(found := kernels.embed(rows.view(-1), self.table.packed, self.rows.start).view(len(x), -1))
        if self.scale is not None:
            found = scale(kernels, found, 1.0, self.scale.values)
        keys, queries = self.key_norm(self.key(found, kernels), kernels), self.query_norm(x, kernels)
        gated = gate_by_match(kernels, keys, queries, self.value(found, kernels)).flatten(1)
        return add(kernels, gated, self.conv(self.conv_norm(gated, kernels).flatten(1), run, cache[1]))

    def costs(self, cache_dtype: torch.dtype) -> tuple[MixingCost, ...]:
        return (MixingCost(sequence_bytes=2 * self.state.unit_bytes(cache_dtype)),)

    def workspace_bytes(self, tokens: int, context: int, device: str) -> int:
        return tokens * (2 * self.looked_up + 6 * self.width) * torch.float32.itemsize


class _Both(AttentionLayer):
    """Presents two mixers' states and costs as one mixer's, which is what a block declares."""

    inner_sums = NgramEmbedding.inner_sums

    def __init__(self, first: AttentionLayer, second: AttentionLayer) -> None:
        super().__init__()
        self.parts = first, second

    states = property(lambda self: tuple(state for part in self.parts for state in part.states))
    ropes = property(lambda self: tuple(rope for part in self.parts for rope in part.ropes))

    def costs(self, cache_dtype: torch.dtype) -> tuple[MixingCost, ...]:
        return tuple(cost for part in self.parts for cost in part.costs(cache_dtype))


class NgramBlock(GatedBlock):
    """It adds the embedding before its sublayers. The block's cache begins with the embedding's."""

    def __init__(self, ngrams: NgramEmbedding, attention: Sublayer, experts: Sublayer, shape: tuple[int, int]) -> None:
        super().__init__(attention, experts, shape)
        self.ngrams = ngrams
        self.declare_last("norm", "attention", "second_norm", "feed_forward")

    def layers(self) -> Iterator[Any]:
        return iter((self.ngrams, *super().layers()))

    @property
    def mixer(self) -> AttentionLayer:
        return _Both(*(layer for layer in self.layers() if layer.mixes_tokens))

    def forward(self, x: Tensor, run: Pass, cache: Any, rows: list[int] | None) -> Tensor:
        x = self.streams(x, run.kernels)
        return super().forward(add(run.kernels, x, self.ngrams(x, run, cache[:2])), run, cache[2:], rows)
