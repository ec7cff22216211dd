"""Grouped-query attention (GQA), split by heads under tensor parallelism."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from models.layers.base import AttentionLayer, MixingCost, Pass
from models.layers.linear import Fused, Linear, project
from models.layers.norm import Norm
from models.layers.rope import RopeSettings
from models.ops.attention import attention
from models.ops.fusions import rope_store
from models.ops.rotary import rope
from models.ops.rowwise import sigmoid_gate
from models.ops.scaling import scale_by_position
from models.state.paged import BorrowedCache, CacheShape, LayerCache
from models.weights.metadata import Metadata
from models.weights.slices import Catalog, widen


@dataclass(frozen=True)
class Heads:
    count: int
    kv_count: int
    key_size: int
    value_size: int

    @classmethod
    def read(cls, keys: Metadata) -> Self:
        width, keys = keys.positive("embedding_length", int), keys.under("attention")
        count = keys.positive("head_count", int)
        kv_count = keys.positive("head_count_kv", int, count)
        if count % kv_count:
            raise keys.error("head_count_kv", f"should divide the {count} heads, but is {kv_count}")
        key_size, value_size = (keys.positive(key, int, width // count) for key in ("key_length", "value_length"))
        return cls(count, kv_count, key_size, value_size)

    @property
    def group(self) -> int:
        return self.count // self.kv_count

    def held(self, catalog: Catalog) -> range:
        """This rank's query heads."""
        return catalog.heads("attn_output.weight", self.count, self.value_size)

    def kv_held(self, catalog: Catalog) -> range:
        """The KV heads that a rank's heads read. Neighbours may both hold one."""
        held = self.held(catalog)
        return range(held.start // self.group, -(-held.stop // self.group)) if held else range(0)

    def output(self, catalog: Catalog, width: int) -> Linear:
        columns = widen(self.held(catalog), self.value_size)
        return Linear(catalog, "attn_output", (width, self.count * self.value_size), columns=columns)


class Temperature(NamedTuple):
    """A query at position p is multiplied by 1 + strength * ln(1 + (p + offset) // period)."""

    strength: float
    period: int
    offset: int


@dataclass(frozen=True)
class AttentionSettings:
    """One layer's attention."""

    heads: Heads
    rope: RopeSettings | None
    scale: float
    window: int | None = None  # a token sees itself and the window - 1 before it
    chunked: bool = False  # and of those, only the ones from the last multiple of the window on
    sinks: bool = False
    gated: bool = False  # each head of attn_q has a query, and then a gate for the head's output
    head_gates: bool = False  # attn_gate gives each head's output one gate
    temperature: Temperature | None = None
    keys_may_be_values: bool = False  # without attn_v, the values are what attn_k gives
    fused_originally: bool = False  # transformers has one projection for queries, keys and values


def attention_cost(heads: int, cache: CacheShape, dtype: torch.dtype) -> MixingCost:
    return MixingCost(cache.bytes_per_token(dtype), 2 * heads * (cache.key_size + cache.value_size), cache.window)


class Attention(AttentionLayer):
    """`q_norm`, `k_norm` and `v_norm` apply to each head apart."""

    state: CacheShape

    def __init__(
        self,
        catalog: Catalog,
        width: int,
        settings: AttentionSettings,
        q_norm: Norm | None = None,
        k_norm: Norm | None = None,
        v_norm: Norm | None = None,
    ) -> None:
        super().__init__()
        heads, self.settings, self.rope = settings.heads, settings, settings.rope
        held, made = heads.held(catalog), self.kv_made(catalog)
        self.q_size = heads.key_size + heads.value_size * settings.gated
        rows = {"q": heads.count * self.q_size, "k": heads.kv_count * heads.key_size}
        rows["v"] = heads.kv_count * heads.value_size

        def projection(part: str, start: int, own: range) -> Linear:
            fused = Fused("attn_qkv", sum(rows.values()), start, settings.fused_originally)
            return Linear(catalog, f"attn_{part}", (rows[part], width), own, fused=fused)

        self.q = projection("q", 0, widen(held, self.q_size))
        self.k: Linear | None
        self.v: Linear | None
        if made is None:
            self.k = self.v = None
        else:
            self.n_made, self.k = len(made), projection("k", rows["q"], widen(made, heads.key_size))
            stored = "attn_v.weight" in catalog or "attn_qkv.weight" in catalog
            has_v = stored or not settings.keys_may_be_values or heads.key_size != heads.value_size
            self.v = projection("v", rows["q"] + rows["k"], widen(made, heads.value_size)) if has_v else None
        self.gate = Linear(catalog, "attn_gate", (heads.count, width), held) if settings.head_gates else None
        self.output = heads.output(catalog, width)
        self.q_norm, self.k_norm, self.v_norm = q_norm, k_norm, v_norm
        self.sinks = catalog.vector("attn_sinks.weight", (heads.count,), held) if settings.sinks else None
        self.n_heads, self.group, self.offset = len(held), heads.group, held.start % heads.group
        self.state = CacheShape(len(heads.kv_held(catalog)), heads.key_size, heads.value_size, window=settings.window)

    def kv_made(self, catalog: Catalog) -> range | None:
        """The KV heads that the rank projects. None if the layer has no such weights."""
        return self.settings.heads.kv_held(catalog)

    def forward(self, x: Tensor, run: Pass, cache: LayerCache) -> Tensor:
        kernels, settings, batch = run.kernels, self.settings, run.paged[self.state.group]
        projected, k, v = self.project(x, run)
        q = projected[..., : self.state.key_size]
        if self.q_norm is not None:
            q = self.q_norm(q, kernels)
        rotation = None if self.rope is None else run.rotations[self.rope]
        if not isinstance(cache, BorrowedCache):
            q = rope_store(kernels, q, k, v, cache, batch.slots, rotation)
        elif rotation is not None:
            q = rope(kernels, q, rotation)
        if settings.temperature is not None:
            q = scale_by_position(kernels, q, batch.positions, *settings.temperature)
        sinks = None if self.sinks is None else self.sinks.values
        window, chunk = (None, settings.window) if settings.chunked else (settings.window, None)
        mixed = attention(
            kernels, q, cache, batch, settings.scale, self.group, self.offset, window=window, chunk=chunk, sinks=sinks
        )
        if settings.gated:
            mixed = sigmoid_gate(kernels, mixed, projected[..., self.state.key_size :])
        if self.gate is not None:
            mixed = sigmoid_gate(kernels, mixed, self.gate(x, kernels)[..., None])
        return self.output(mixed.flatten(1), kernels)

    def project(self, x: Tensor, run: Pass) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values, each [T, heads, size]."""
        q, *others = project(x, run.kernels, self.q, self.k, self.v)
        return q.unflatten(1, (self.n_heads, self.q_size)), *self.keys_and_values(others, run)

    def keys_and_values(self, projected: Sequence[Tensor], run: Pass) -> tuple[Tensor, Tensor]:
        """From their projections to what the KV cache takes, except that rope is yet to be applied."""
        kernels, shape = run.kernels, self.state
        k = projected[0].unflatten(1, (self.n_made, shape.key_size))
        v = projected[-1].unflatten(1, (self.n_made, shape.value_size))
        k = k if self.k_norm is None else self.k_norm(k, kernels)
        return k, v if self.v_norm is None else self.v_norm(v, kernels)

    def costs(self, cache_dtype: torch.dtype) -> tuple[MixingCost, ...]:
        return (attention_cost(self.n_heads, self.state, cache_dtype),)
