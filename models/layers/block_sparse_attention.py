"""Qwen's sparse attention (QSA): a token sees the blocks of tokens that an indexer ranks highest, and its own block.

Each KV head has a cache of its own, in which a token's entry is its value and then its key.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from models.layers.attention import Attention, AttentionSettings, attention_cost
from models.layers.base import MixingCost, Pass
from models.layers.indexer import Indexer, IndexerSettings
from models.layers.linear import Fused, Linear
from models.layers.norm import MakeNorm, Norm
from models.layers.pooled_entries import PooledEntries
from models.layers.rope import RopeSettings
from models.ops.attention import store
from models.ops.rotary import rope
from models.ops.rowwise import concat, join_columns, sigmoid_gate
from models.ops.sparse import Entries, choose_entries, sparse_attention
from models.state.entries import EntryShape
from models.state.groups import FULL, StateShape
from models.state.paged import Pages
from models.weights.slices import Catalog


def _projection(catalog: Catalog, name: str, width: int, settings: IndexerSettings) -> Linear:
    """transformers has one for the indexer's queries and then its key."""
    queries = settings.heads * settings.size
    rows, start = (queries, 0) if name == "q" else (settings.size, queries)
    fused = Fused("indexer.qk_proj", queries + settings.size, start, is_original=True)
    return Linear(catalog, f"indexer.{name}_proj", (rows, width), fused=fused)


class MeanKeys(PooledEntries):
    """An indexer's keys, where each block has the mean of its tokens'."""

    def __init__(self, catalog: Catalog, width: int, settings: IndexerSettings, block: int, norm: MakeNorm) -> None:
        super().__init__(settings.size, block, settings.rope)
        self.k = _projection(catalog, "k", width, settings)
        self.norm = norm(catalog, "indexer.k_norm", (settings.size,))

    def forward(self, x: Tensor, run: Pass, cache: Sequence[Pages]) -> Entries:
        zeros = torch.zeros(self.state.every, self.state.size, device=x.device)  # equal logits make a plain mean
        return self.pool(self.k(x, run.kernels), zeros[0].expand(len(x), -1), zeros, run, cache)


class BlockIndexer(Indexer):
    """Its heads count equally, and its `top_k` counts blocks."""

    def __init__(self, catalog: Catalog, width: int, settings: IndexerSettings, block: int, norm: MakeNorm) -> None:
        super().__init__(catalog, width, settings, MeanKeys(catalog, width, settings, block, norm))
        self.norm, self.top_k = norm(catalog, "indexer.q_norm", (settings.size,)), -(-settings.top_k // block)

    def declare_queries(self, catalog: Catalog, width: int) -> None:
        self.q = _projection(catalog, "q", width, self.settings)

    def forward(self, x: Tensor, q_latent: Tensor, run: Pass, cache: Sequence[Pages]) -> Tensor:
        kernels, settings, keys = run.kernels, self.settings, self.keys(x, run, cache)
        q = self.norm(self.q(q_latent, kernels).unflatten(1, (settings.heads, settings.size)), kernels)
        q, weights = rope(kernels, q, run.rotations[settings.rope]), torch.ones(q.shape[:2], device=x.device)
        return choose_entries(kernels, q, weights, keys, self.top_k)


class BlockSparseAttention(Attention):
    """The heads' outputs have gates."""

    rope: RopeSettings
    q_norm: Norm

    def __init__(
        self, catalog: Catalog, width: int, settings: AttentionSettings, norms: Sequence[Norm], indexer: BlockIndexer
    ) -> None:
        super().__init__(catalog, width, settings, *norms)
        self.indexer, self.block = indexer, indexer.key_shape.every
        self.declare_last("output")

    @property
    def states(self) -> tuple[StateShape, ...]:
        return *self.indexer.states, *[EntryShape(self.state.value_size + self.state.key_size)] * self.state.heads

    ropes = property(lambda self: (self.rope, *self.indexer.ropes))

    def costs(self, cache_dtype: torch.dtype) -> tuple[MixingCost, ...]:
        own = attention_cost(self.n_heads, self.state, cache_dtype)._replace(window=self.indexer.top_k * self.block)
        return own, *self.indexer.costs(cache_dtype)

    def workspace_bytes(self, tokens: int, context: int, device: str) -> int:
        return super().workspace_bytes(tokens, context, device) + self.indexer.score_bytes(tokens, context, device)

    def forward(self, x: Tensor, run: Pass, cache: Any) -> Tensor:
        kernels, batch, rotation, shape = run.kernels, run.paged[FULL], run.rotations[self.rope], self.state
        projected, k, v = self.project(x, run)
        chosen, entries = self.indexer(x, x, run, cache[:2]), concat(kernels, v, rope(kernels, k, rotation))
        q, parts = rope(kernels, self.q_norm(projected[..., : shape.key_size], kernels), rotation), []
        for head, pages in enumerate(cache[2:]):
            store(kernels, entries[:, head : head + 1], pages, batch.slots)
            own = q[:, max(0, head * self.group - self.offset) : (head + 1) * self.group - self.offset]
            seen = Entries(pages, batch), chosen, None, None
            part = sparse_attention(kernels, own, *seen, self.settings.scale, shape.value_size, block=self.block)
            parts.append(part.flatten(1))
        gates = projected[..., shape.key_size :]
        mixed = join_columns(kernels, parts).view(gates.shape) if parts else gates
        return self.output(sigmoid_gate(kernels, mixed, gates).flatten(1), kernels)
