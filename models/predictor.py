"""Multi-token prediction (MTP): one more block, which guesses the next token without the rest of the model.

At a position it reads that position's token, and the model's final hidden state at the position before. To guess
further, its own final state takes the place of the model's.
"""

from typing import Any

import torch
from torch import Tensor, nn

from models.batch import Batch
from models.families.base import Family
from models.layers.base import AllReduce, AttentionLayer, Pass
from models.layers.linear import Linear
from models.layers.rope import Ropes
from models.layers.vocabulary import Embedding, Head
from models.ops.interface import Kernels
from models.weights.slices import Catalog, Shard


class Predictor(nn.Module):
    """The MTP block, on the last stage. Its KV cache is in the first group's pages, even with a sliding window."""

    def __init__(self, family: Family, shard: Shard, embedding: Embedding | None, head: Head) -> None:
        """It shares the weights of the stage's `embedding` and `head`, unless the block has its own."""
        super().__init__()
        whole, width, size = Catalog(family.header, shard), family.width, (family.vocabulary, family.width)
        self._from_streams = family.predicts_from_streams
        self.width = family.hidden_width if self._from_streams else width  # of a final state
        own = whole.under(f"blk.{family.n_layers}.nextn")

        def own_or(name: str, shared: str) -> str:
            return own.prefix + name if f"{name}.weight" in own else shared

        self.embedding = Embedding(whole, *size, name=own_or("embed_tokens", "token_embd"))
        self.token_norm, self.hidden_norm = (family.norm(own, name, (width,)) for name in ("enorm", "hnorm"))
        self.merge = Linear(own, "eh_proj", (width, 2 * width))
        self.block = family.prediction_block(whole)
        self.rope = Ropes.of(whole, self._mixer.ropes)
        norm = family.prediction_norm(whole, own_or("shared_head_norm", "output_norm"))
        self.head = Head(whole, *size, norm, head.scale, head.cap, name=own_or("shared_head_head", "output"))

        if self.head.output.weight.slice == head.output.weight.slice:
            self.head.output.weight = head.output.weight
        if embedding is not None and self.embedding.table.slice == embedding.table.slice:
            self.embedding.table = embedding.table
        else:
            self.head.share(self.embedding)

    @property
    def _mixer(self) -> AttentionLayer:
        assert self.block.mixer is not None
        return self.block.mixer

    def final_state(self, head: Head, hidden: Tensor, kernels: Kernels) -> Tensor:
        """The hidden state that the block reads, from the input of `head`, which is the model's or its own."""
        return hidden if self._from_streams else head.norm(hidden, kernels)

    def page_bytes(self, dtype: torch.dtype) -> int:
        """Its part of a page: keys and values, and the one hidden state that is kept for each page."""
        return sum(state.unit_bytes(dtype) for state in self._mixer.states) + self.width * torch.float32.itemsize

    def allocate(self, pages: int, dtype: torch.dtype, device: torch.device) -> Any:
        return self._mixer.allocate({state.group: pages for state in self._mixer.states}, dtype, device)

    def forward(
        self, before: Tensor, batch: Batch, cache: Any, kernels: Kernels, all_reduce: AllReduce, rows: list[int] | None
    ) -> Tensor:
        """[T, width] of the positions before -> what `head` takes, for all tokens or for `rows`."""
        rotations = self.rope.rotations(batch.positions, kernels)
        run = Pass(kernels, batch, {state.group: batch for state in self._mixer.states}, rotations, all_reduce)
        token = self.token_norm(self.embedding(run), kernels)[:, None]
        streams = self.hidden_norm(before.unflatten(1, (-1, token.shape[2])), kernels)  # most models have one
        merged = self.merge(torch.cat([token.expand_as(streams), streams], 2).flatten(0, 1), kernels)
        return self.block(merged.reshape(before.shape), run, cache, rows)
