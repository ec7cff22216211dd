"""DeepSeek's lightning indexer, which chooses what each token attends to. Every rank has all of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from models.layers.base import AttentionLayer, MixingCost, Pass
from models.layers.linear import Linear
from models.layers.norm import Norm
from models.layers.rope import RopeSettings
from models.ops.attention import store
from models.ops.rotary import rope
from models.ops.sparse import Entries, choose_entries
from models.state.entries import EntryShape
from models.state.groups import FULL
from models.state.paged import Pages
from models.weights.metadata import Metadata
from models.weights.slices import Catalog

CHOICE = "choice"  # its name in `Pass.carried`
_MOST_SCORES = {"cpu": 1 << 22, "cuda": 1 << 26}  # that the kernels hold at a time
_LONGEST_CONTEXT = 1 << 24  # float32 holds the numbers of so many tokens


@dataclass(frozen=True)
class IndexerSettings:
    heads: int
    size: int
    top_k: int
    rope: RopeSettings

    @classmethod
    def read(cls, keys: Metadata, rope: RopeSettings) -> Self:
        own, context = keys.under("attention.indexer"), keys.positive("context_length", int)
        heads, size, top_k = (own.positive(key, int) for key in ("head_count", "key_length", "top_k"))
        if size < rope.size:
            raise own.error("key_length", f"should be at least the {rope.size} values that rope turns, but is {size}")
        if context > _LONGEST_CONTEXT:
            raise keys.error("context_length", f"should be at most {_LONGEST_CONTEXT}, but is {context}")
        return cls(heads, size, min(top_k, context), rope)


class TokenKeys(AttentionLayer):
    """An indexer's keys, where each token has one."""

    state: EntryShape
    rope: RopeSettings

    def __init__(self, catalog: Catalog, width: int, settings: IndexerSettings) -> None:
        super().__init__()
        self.state, self.rope = EntryShape(settings.size), settings.rope
        self.k = Linear(catalog, "indexer.attn_k", (settings.size, width))
        self.norm = Norm(catalog, "indexer.k_norm", (settings.size,), eps=1e-6, centered=True)

    def forward(self, x: Tensor, run: Pass, cache: Sequence[Pages]) -> Entries:
        kernels, batch = run.kernels, run.paged[FULL]
        store(kernels, self.norm(self.k(x, kernels), kernels)[:, None], cache[0], batch.slots, run.rotations[self.rope])
        return Entries(cache[0], batch)


class Indexer(AttentionLayer):
    """Scores the cached keys and picks each token's `top_k`. `keys` caches a step's keys and gives all so far."""

    def __init__(self, catalog: Catalog, width: int, settings: IndexerSettings, keys: AttentionLayer) -> None:
        super().__init__()
        assert isinstance(keys.state, EntryShape)
        self.settings, self.top_k, self.key_shape, self.keys = settings, settings.top_k, keys.state, keys
        self.declare_queries(catalog, width)

    def declare_queries(self, catalog: Catalog, width: int) -> None:
        settings, q_rank = self.settings, catalog.info("attn_q_a.weight").shape[0]
        self.q = Linear(catalog, "indexer.attn_q_b", (settings.heads * settings.size, q_rank))
        self.weights = Linear(catalog, "indexer.proj", (settings.heads, width))

    states = property(lambda self: self.keys.states)
    ropes = property(lambda self: (self.settings.rope, *self.keys.ropes))

    def costs(self, cache_dtype: torch.dtype) -> tuple[MixingCost, ...]:
        shape = self.key_shape
        read, operations = shape.entry_bytes(cache_dtype), 2 * self.settings.heads * shape.size
        return (MixingCost(read // shape.every, operations // shape.every),)

    def score_bytes(self, tokens: int, context: int, device: str) -> int:
        return min(tokens * context // self.key_shape.every, _MOST_SCORES[device]) * torch.float32.itemsize

    def forward(self, x: Tensor, q_latent: Tensor, run: Pass, cache: Sequence[Pages]) -> Tensor:
        """The originals scale the scores, and rotate queries and keys alike. Neither changes the choice."""
        kernels, settings, keys = run.kernels, self.settings, self.keys(x, run, cache)
        q = self.q(q_latent, kernels).unflatten(1, (settings.heads, settings.size))
        q = rope(kernels, q, run.rotations[settings.rope])
        return choose_entries(kernels, q, self.weights(x, kernels), keys, self.top_k)
