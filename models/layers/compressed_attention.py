"""DeepSeek V4's attention. One vector is key and value for all heads, and is cached whole on every rank.

A token sees those of a sliding window and, in most layers, one more for each earlier block of tokens. What a block is
pooled from is cached like a window too, so prefixes, drafts and preemption need no rule of their own.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from models.layers.base import AttentionLayer, MixingCost, Pass
from models.layers.indexer import Indexer, IndexerSettings
from models.layers.linear import Linear
from models.layers.norm import MakeNorm
from models.layers.pooled_entries import PooledEntries
from models.layers.rope import RopeSettings
from models.layers.side_path import SidePath, Target
from models.ops.attention import store
from models.ops.rotary import rope
from models.ops.sparse import Entries, sparse_attention
from models.state.entries import EntryShape
from models.state.groups import StateShape
from models.state.paged import Pages
from models.weights.slices import Catalog, Matrix, widen


@dataclass(frozen=True)
class CompressedSettings:
    """One layer's compressed attention."""

    heads: int
    size: int
    groups: int  # runs of heads, each with its own first output projection
    window: int
    rope: RopeSettings
    ratio: int  # tokens of a block, or 0 for a layer with only the window
    indexer: IndexerSettings | None  # with one, blocks also overlap


class Compressor(PooledEntries):
    """Pools a block's tokens by learned gates."""

    def __init__(
        self, catalog: Catalog, name: str, width: int, size: int, settings: CompressedSettings, norm: MakeNorm
    ) -> None:
        super().__init__(size, settings.ratio, settings.rope, overlap=settings.indexer is not None)
        rows = self.history.size // 2
        self.kv, self.gate = (Linear(catalog, f"{name}_{part}", (rows, width)) for part in ("kv", "gate"))
        self.gate_bias = catalog.vector(f"{name}_ape.weight", (settings.ratio, rows))
        self.norm = norm(catalog, f"{name}_norm", (size,))

    def forward(self, x: Tensor, run: Pass, cache: Sequence[Pages]) -> Entries:
        return self.pool(self.kv(x, run.kernels), self.gate(x, run.kernels), self.gate_bias.values, run, cache)


class CompressedAttention(AttentionLayer):
    """Split by groups of heads."""

    state: EntryShape
    rope: RopeSettings

    def __init__(self, catalog: Catalog, width: int, settings: CompressedSettings, norm: MakeNorm) -> None:
        super().__init__()
        size, groups, a_group = settings.size, settings.groups, settings.heads // settings.groups
        q_rank = catalog.info("attn_q_a.weight").shape[0]
        rank = catalog.info("attn_output_b.weight").shape[-1] // groups
        held = catalog.heads("attn_output_b.weight", groups, rank)
        heads = widen(held, a_group)
        self.settings, self.n_heads, self.group_shape = settings, len(heads), (len(held), a_group * size)
        self.rope, self.rope_back = settings.rope, replace(settings.rope, backward=True)
        self.state = EntryShape(size, window=settings.window)

        self.kv, self.kv_norm = Linear(catalog, "attn_kv", (size, width)), norm(catalog, "attn_kv_a_norm", (size,))
        self.q_down = Linear(catalog, "attn_q_a", (q_rank, width))
        self.q_norm = norm(catalog, "attn_q_a_norm", (q_rank,))
        self.compressor = (
            Compressor(catalog, "attn_compressor", width, size, settings, norm) if settings.ratio else None
        )
        self.indexer = None
        if settings.indexer is not None:
            keys = Compressor(catalog, "indexer_compressor", width, settings.indexer.size, settings, norm)
            self.indexer = Indexer(catalog, width, settings.indexer, keys)
        self.q = Linear(catalog, "attn_q_b", (settings.heads * size, q_rank), widen(heads, size))
        self.head_norm = norm(catalog, None, (size,))
        self.sinks = catalog.vector("attn_sinks.weight", (settings.heads,), heads)

        # A file may have the groups' matrices as a stack, or one below the other.
        name, stack, flat = "attn_output_a", (groups, rank, a_group * size), (groups * rank, a_group * size)
        whole = catalog.slice(f"{name}.weight", stack if len(catalog.info(f"{name}.weight").shape) > 2 else flat)
        part = replace(whole, shape=stack, ranges=(held, range(rank), range(a_group * size)))
        self.grouped = Matrix(part, "head_matmul")
        self.grouped_lora = SidePath(Target(catalog.prefix + name, flat, part.ranges, groups))
        self.output = Linear(catalog, "attn_output_b", (width, groups * rank), columns=widen(held, rank))

    @property
    def states(self) -> tuple[StateShape, ...]:
        return self.state, *(state for part in (self.compressor, self.indexer) if part for state in part.states)

    @property
    def ropes(self) -> tuple[RopeSettings, ...]:
        return self.rope, self.rope_back, *(self.compressor.ropes if self.compressor else ())

    def costs(self, cache_dtype: torch.dtype) -> tuple[MixingCost, ...]:
        read, operations = self.state.entry_bytes(cache_dtype), 4 * self.n_heads * self.state.size
        costs = [MixingCost(read, operations, self.state.window)]
        if ratio := self.settings.ratio:
            in_sight = self.indexer.top_k * ratio if self.indexer else None
            costs.append(MixingCost(read // ratio, operations // ratio, in_sight))
        return *costs, *(self.indexer.costs(cache_dtype) if self.indexer else ())

    def workspace_bytes(self, tokens: int, context: int, device: str) -> int:
        scores = self.indexer.score_bytes(tokens, context, device) if self.indexer else 0
        return super().workspace_bytes(tokens, context, device) + scores

    def forward(self, x: Tensor, run: Pass, cache: Sequence[Pages]) -> Tensor:
        kernels, rotation, size = run.kernels, run.rotations[self.rope], self.state.size
        recent = Entries(cache[0], run.paged[self.state.group], window=self.state.window)
        store(kernels, self.kv_norm(self.kv(x, kernels), kernels)[:, None], recent.pages, recent.batch.slots, rotation)
        q_latent = self.q_norm(self.q_down(x, kernels), kernels)
        seen: tuple[Entries, Tensor | None, Entries | None] = recent, None, None
        if self.compressor is not None:
            blocks = self.compressor(x, run, cache[1:3])
            seen = blocks, None if self.indexer is None else self.indexer(x, q_latent, run, cache[3:]), recent

        x = self.head_norm(self.q(q_latent, kernels).unflatten(1, (self.n_heads, size)), kernels)
        x = rope(kernels, x, rotation)
        x = sparse_attention(kernels, x, *seen, self.sinks.values, size**-0.5, size)
        # The values were turned with their keys. Turning the result back leaves only their distance from the query.
        x = rope(kernels, x, run.rotations[self.rope_back]).view(len(x), *self.group_shape)
        low = kernels.head_matmul(x, self.grouped.packed, False)
        if self.grouped_lora:
            low = self.grouped_lora.head_matmul(low, x, kernels)
        return self.output(low.flatten(1), kernels)
