"""Qwen3.8-Flash-Next: Qwen3.5 with four residual streams, sparse attention, and an embedding of hashed n-grams."""

import re
from functools import cached_property
from typing import TypeVar

from models.families.qwen35 import Qwen35Moe
from models.layers.base import AttentionLayer, Layer
from models.layers.block import Block, Sublayer
from models.layers.block_sparse_attention import BlockIndexer, BlockSparseAttention
from models.layers.delta_net import DeltaHeads, DeltaNet
from models.layers.gated_streams import GatedBlock, GatedConnection, GatedRead
from models.layers.indexer import IndexerSettings
from models.layers.ngram_embedding import NgramBlock, NgramEmbedding
from models.weights.slices import Catalog

Read = TypeVar("Read", bound=GatedRead)

_CONNECTION = {"down": "input_mix_weight_down", "up": "input_mix_weight_up", "inject": "block_inject_weight"}
_CONNECTIONS = {"hc_attn": "attn_hyper_connection", "hc_ffn": "mlp_hyper_connection"}
_CONNECTIONS["output_hc"] = "hyper_connection_mixer"
_LONGEST_BLOCK = 1024


class Qwen4Exp(Qwen35Moe):
    architecture = "qwen4exp"
    original_modules = {  # noqa: RUF012
        **Qwen35Moe.original_modules,
        **{f"{a}_{b}": f"{module}.{part}" for a, module in _CONNECTIONS.items() for b, part in _CONNECTION.items()},
        **{f"ple_{name}": f"ple.{name}_proj" for name in ("key", "value")},
        "indexer.qk_proj": "self_attn.indexer.index_qk_proj",
    }

    @cached_property
    def streams(self) -> tuple[int, int]:
        """The number of residual streams, and the width of each."""
        if (count := self.keys.get("hyper_connection.count", int)) < 2:
            raise self.keys.error("hyper_connection.count", f"should be at least 2, but is {count}")
        return count, self.width

    @property
    def hidden_width(self) -> int:
        return self.streams[0] * self.width

    @property
    def eps(self) -> float:
        return self.keys.positive("attention.layer_norm_rms_epsilon", float)

    def ignores(self, name: str) -> bool:
        found = re.match(r"blk\.(\d{1,6})\.indexer\.", name)
        return super().ignores(name) or bool(found and not self.block_size(int(found[1])))

    def block_size(self, index: int) -> int:
        """The tokens in a block of sparse attention, or 0 for a layer with full attention."""
        key = "attention.compress_ratios"
        if not 0 <= (size := self.keys.of_layer(index).get(key, int, 0)) <= _LONGEST_BLOCK:
            raise self.keys.error(key, f"should be from 0 to {_LONGEST_BLOCK}, but is {size}")
        return size

    def connection(self, kind: type[Read], catalog: Catalog, name: str) -> Read:
        return kind(catalog, name, self.streams, self.keys.positive("hyper_connection.low_rank", int), self.eps)

    def output_norm(self, catalog: Catalog) -> Layer:
        return self.connection(GatedRead, catalog, "output_hc")

    def block(self, catalog: Catalog, index: int) -> Block:
        first, second = (self.connection(GatedConnection, catalog, name) for name in ("hc_attn", "hc_ffn"))
        attention = Sublayer(first, attention=self.attention(catalog, index))
        experts = Sublayer(second, feed_forward=self.feed_forward(catalog, index))
        with_ngrams = self.keys.array("ple.layers", int) if "ple.layers" in self.keys else []
        if index not in with_ngrams:
            return GatedBlock(attention, experts, self.streams)
        if len(with_ngrams) > 1 or not self.is_recurrent(index):
            raise self.keys.error("ple.layers", f"should be one delta-net layer, but is {with_ngrams}")
        return NgramBlock(NgramEmbedding(catalog, self.keys, self.streams, self.eps), attention, experts, self.streams)

    def delta_net(self, catalog: Catalog) -> DeltaNet:
        return DeltaNet(catalog, self.width, DeltaHeads.read(self.keys), self.norm, sigmoid=True)

    def attention(self, catalog: Catalog, index: int) -> AttentionLayer:
        if self.is_recurrent(index) or not (block := self.block_size(index)):
            return super().attention(catalog, index)
        indexer = BlockIndexer(catalog, self.width, IndexerSettings.read(self.keys, self.rope(index)), block, self.norm)
        norms = self.head_norms(catalog, index)
        return BlockSparseAttention(catalog, self.width, self.attention_settings(index), norms, indexer)
