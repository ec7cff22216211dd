"""Multi-head latent attention (MLA). The KV cache holds a latent and a rotated key a token, whole on every rank.

A head's key is (K latent, rotated key) and its value is V latent. That can be computed in two ways:
absorbed, where the query is taken through K into the latent's space and attends to the cache as it is; or
expanded, where keys and values are rebuilt for the whole context, and each pair of tokens then costs less.
The two round differently, so a scheduler that wants the same answer however a prompt is cut names each chunk's form.

In the sparse kind a token attends to only the `top_k` tokens that an indexer chooses. Past that many, it is absorbed.
"""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from models.batch import Batch, Chunk, to_device
from models.layers.attention import AttentionSettings, Heads, attention_cost
from models.layers.base import AttentionLayer, MixingCost, Pass
from models.layers.indexer import CHOICE, Indexer
from models.layers.linear import Linear, project
from models.layers.norm import MakeNorm
from models.layers.rope import RopeSettings
from models.layers.side_path import SidePath, Target
from models.ops.attention import attention, store
from models.ops.fusions import rope_store
from models.ops.interface import Kernels
from models.ops.rowwise import concat
from models.ops.sparse import Entries, sparse_attention
from models.state.groups import StateShape
from models.state.paged import CacheShape, LayerCache, Pages, pages_for
from models.weights.slices import Catalog, Matrix, widen

_FEWEST_EXPANDED = 32  # tokens; shorter chunks gain more from sharing one pass over K and V
# Values of rebuilt keys and values at a time, unless one head needs more. A GPU needs many heads to be kept busy.
_MOST_EXPANDED = {"cpu": 1 << 23, "cuda": 1 << 29}


class LatentAttention(AttentionLayer):
    """With `top_k` and no `indexer`, it reuses an earlier layer's choice. Without rope, nothing of a key is turned."""

    state: CacheShape

    def __init__(
        self,
        catalog: Catalog,
        width: int,
        settings: AttentionSettings,
        norm: MakeNorm,
        top_k: int | None = None,
        indexer: Indexer | None = None,
    ) -> None:
        super().__init__()
        heads, self.rope, rank = settings.heads, settings.rope, catalog.info("attn_kv_a_norm.weight").shape[-1]
        rope_size = catalog.info("attn_kv_a_mqa.weight").shape[0] - rank if self.rope is None else self.rope.size
        held, plain = heads.held(catalog), heads.key_size - rope_size
        self.heads, self.n_heads, self.plain_size, self.scale = heads, len(held), plain, settings.scale

        self.kv_down = Linear(catalog, "attn_kv_a_mqa", (rank + rope_size, width))
        self.kv_norm = norm(catalog, "attn_kv_a_norm", (rank,))

        low_rank = "attn_q_a.weight" in catalog
        q_rank = catalog.info("attn_q_a.weight").shape[0] if low_rank else width
        self.q_down = Linear(catalog, "attn_q_a", (q_rank, width)) if low_rank else None
        self.q_norm = norm(catalog, "attn_q_a_norm", (q_rank,)) if low_rank else None
        self.top_k, self.indexer = top_k, indexer
        q_shape = (heads.count * heads.key_size, q_rank)
        self.q = Linear(catalog, "attn_q_b" if low_rank else "attn_q", q_shape, widen(held, heads.key_size))

        self.k_is_transposed = "attn_kv_b.weight" not in catalog
        if self.k_is_transposed:
            k = catalog.slice("attn_k_b.weight", (heads.count, rank, plain), held)
            v = catalog.slice("attn_v_b.weight", (heads.count, heads.value_size, rank), held)
        else:  # the older layout: for each head, K's rows and then V's
            rows = plain + heads.value_size
            both = replace(
                catalog.slice("attn_kv_b.weight", (heads.count * rows, rank)), shape=(heads.count, rows, rank)
            )
            k, v = (replace(both, ranges=(held, part, range(rank))) for part in (range(plain), range(plain, rows)))
        self.k, self.v = Matrix(k, "head_matmul"), Matrix(v, "head_matmul")
        self.k_lora, self.v_lora = _side_paths(catalog.prefix, heads, held, plain, rank)
        self.output = heads.output(catalog, width)
        self.state = CacheShape(1, rank + rope_size, rank, values_in_keys=True)

    @property
    def states(self) -> tuple[StateShape, ...]:
        return self.state, *(self.indexer.states if self.indexer else ())

    @property
    def ropes(self) -> tuple[RopeSettings, ...]:
        return *super().ropes, *(self.indexer.ropes if self.indexer else ())

    def costs(self, cache_dtype: torch.dtype) -> tuple[MixingCost, ...]:
        own = attention_cost(self.n_heads, self.state, cache_dtype)._replace(window=self.top_k)
        return own, *(self.indexer.costs(cache_dtype) if self.indexer else ())

    def workspace_bytes(self, tokens: int, context: int, device: str) -> int:
        """A long chunk rebuilds keys and values: float32 results, then a 16-bit cache."""
        scores = self.indexer.score_bytes(tokens, context, device) if self.indexer else 0
        context = min(context, self.top_k or context)
        a_head = context * (self.heads.key_size + self.heads.value_size)
        values = min(self.n_heads * a_head, max(a_head, _MOST_EXPANDED[device])) + 2 * context * self.state.key_size
        return super().workspace_bytes(tokens, context, device) + max(scores, values * torch.float32.itemsize)

    def forward(self, x: Tensor, run: Pass, caches: Iterable[Pages]) -> Tensor:
        kernels, batch, rank, (keys, values, *index_keys) = run.kernels, run.batch, self.state.value_size, caches
        cache, rotation = LayerCache(keys, values), None if self.rope is None else run.rotations[self.rope]
        downs = project(x, kernels, self.kv_down, self.q_down)
        kv = downs[0][:, None]  # [T, 1, rank + rope size]
        latent = x if self.q_norm is None else self.q_norm(downs[1], kernels)
        if self.indexer is not None:
            run.carried[CHOICE] = self.indexer(x, latent, run, index_keys)
        chosen = None if self.top_k is None else run.carried[CHOICE]
        q = self.q(latent, kernels).unflatten(1, (self.n_heads, self.heads.key_size))
        plain, turned = q[..., : self.plain_size], q[..., self.plain_size :]
        normed, parts = self.kv_norm(kv[..., :rank], kernels), LayerCache(keys[..., rank:], values)
        turned = rope_store(kernels, turned, kv[..., rank:], normed, parts, batch.slots, rotation)
        attend = self._mixed if any(map(self._expanded_tokens, batch.source)) else self._absorbed
        return self.output(attend(plain, turned, chosen, cache, batch, kernels).flatten(1), kernels)

    def _absorbed(
        self, plain: Tensor, turned: Tensor, chosen: Tensor | None, cache: LayerCache, batch: Batch, kernels: Kernels
    ) -> Tensor:
        q = kernels.head_matmul(plain, self.k.packed, not self.k_is_transposed)
        if self.k_lora:
            q = self.k_lora.head_matmul(q, plain, kernels)
        q, rank = concat(kernels, q, turned), self.state.value_size
        if chosen is None:
            latents = attention(kernels, q, cache, batch, self.scale, max(1, self.n_heads), 0)
        else:
            latents = sparse_attention(kernels, q, Entries(cache.keys, batch), chosen, None, None, self.scale, rank)
        out = kernels.head_matmul(latents, self.v.packed, False)
        return self.v_lora.head_matmul(out, latents, kernels) if self.v_lora else out

    def _mixed(
        self, plain: Tensor, turned: Tensor, chosen: Tensor | None, cache: LayerCache, batch: Batch, kernels: Kernels
    ) -> Tensor:
        out = plain.new_empty(len(plain), self.n_heads, self.heads.value_size)
        absorbed: list[Chunk] = []
        absorbed_rows: list[int] = []
        for rows, chunk in batch.chunks():
            if count := self._expanded_tokens(chunk):
                own = slice(rows.start, rows.start + count)
                front = replace(
                    chunk, tokens=chunk.tokens[:count], pages=chunk.pages[: pages_for(chunk.position + count)]
                )
                self._expanded(out[own], concat(kernels, plain[own], turned[own]), cache, front, kernels)
            if count < len(chunk.tokens):
                absorbed.append(replace(chunk, tokens=chunk.tokens[count:], position=chunk.position + count))
                absorbed_rows += range(rows.start + count, rows.stop)
        if absorbed:
            rest, at = Batch.of(absorbed, plain.device), to_device(np.array(absorbed_rows), plain.device)
            out[at] = self._absorbed(
                plain[at], turned[at], None if chosen is None else chosen[at], cache, rest, kernels
            )
        return out

    def _expanded_tokens(self, chunk: Chunk) -> int:
        """How many of the chunk's tokens, from the first, take the expanded form."""
        if self.k_lora or self.v_lora:  # side paths go by the batch's tokens, and not by their context
            return 0
        if not (self._expanding_pays(chunk) if chunk.expanded is None else chunk.expanded):
            return 0
        return len(chunk.tokens) if self.top_k is None else min(len(chunk.tokens), max(0, self.top_k - chunk.position))

    def _expanding_pays(self, chunk: Chunk) -> bool:
        """Compares the two forms' multiplications for one head. Both project the chunk's own tokens once."""
        tokens, rank = len(chunk.tokens), self.state.value_size
        projected = self.plain_size + self.heads.value_size
        pairs = tokens * (chunk.position + tokens / 2)
        return tokens >= _FEWEST_EXPANDED and chunk.position * rank * projected < pairs * (2 * rank - projected)

    def _expanded(self, out: Tensor, q: Tensor, cache: LayerCache, chunk: Chunk, kernels: Kernels) -> None:
        length, pages = chunk.position + len(chunk.tokens), len(chunk.pages)
        latents = cache.keys[to_device(np.array(chunk.pages), q.device), 0]
        context = latents.float().flatten(0, 1)[:length, None]  # [length, 1, rank + rope size]
        slots = torch.arange(length, dtype=torch.int32, device=q.device)
        batch = Batch.of([replace(chunk, pages=range(pages))], q.device)
        rank, key_size, value_size = self.state.value_size, self.heads.key_size, self.heads.value_size
        at_once = max(1, _MOST_EXPANDED[q.device.type] // (length * (key_size + value_size)))
        for first in range(0, self.n_heads, at_once):
            count = min(at_once, self.n_heads - first)
            heads, shared = slice(first, first + count), context.expand(-1, count, -1)
            full = CacheShape(count, key_size, value_size, transient=True).allocate(pages, cache.keys.dtype, q.device)
            keys = kernels.head_matmul(shared[..., :rank], self.k.packed[heads], self.k_is_transposed)
            store(kernels, keys, full.keys[..., : self.plain_size], slots)
            store(kernels, shared[..., rank:], full.keys[..., self.plain_size :], slots)
            store(kernels, kernels.head_matmul(shared[..., :rank], self.v.packed[heads], False), full.values, slots)
            out[:, heads] = attention(kernels, q[:, heads], full, batch, self.scale, 1, 0)


def _side_paths(prefix: str, heads: Heads, held: range, plain: int, rank: int) -> tuple[SidePath, SidePath]:
    """For K and for V. An adapter may be in either layout, whichever the model's file has."""
    count, rows, latent = heads.count, plain + heads.value_size, range(rank)
    both = f"{prefix}attn_kv_b", (count * rows, rank)
    return SidePath(
        Target(*both, (held, range(plain), latent), count, transposed=True),
        Target(f"{prefix}attn_k_b", (count, rank, plain), (held, latent, range(plain))),
    ), SidePath(
        Target(*both, (held, range(plain, rows), latent), count),
        Target(f"{prefix}attn_v_b", (count, heads.value_size, rank), (held, range(heads.value_size), latent)),
    )
