"""Gemma 4: dense, with experts beside the dense feed-forward, or with per-layer inputs and shared keys and values."""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

from models.families.gemma3 import Gemma3
from models.layers.attention import Attention, AttentionSettings, Heads
from models.layers.attention_variants import SharedAttention
from models.layers.base import AttentionLayer, Layer
from models.layers.gemma import LAYER_INPUTS, LayerInput, LayerInputEmbedding, NormedExperts
from models.layers.vocabulary import Embedding
from models.weights.slices import Catalog


class Gemma4(Gemma3):
    architecture = "gemma4"
    original_modules = {"ffn_gate_up_exps": "experts.gate_up_proj", "ffn_down_exps": "experts.down_proj"}  # noqa: RUF012

    @property
    def input_size(self) -> int:
        return max(0, self.keys.get("embedding_length_per_layer_input", int, 0))

    @property
    def first_sharing(self) -> int:
        """The layers from this one on make no keys or values."""
        return self.n_layers - max(0, self.keys.get("attention.shared_kv_layers", int, 0))

    @cached_property
    def sources(self) -> dict[int | None, int]:
        """For each window size among the layers that share a KV cache, the layer that makes their keys and values."""
        last = {self.window(index): index for index in range(self.first_sharing)}
        kinds = dict.fromkeys(map(self.window, range(max(0, self.first_sharing), self.n_layers)))
        if kinds.keys() - last.keys():
            raise self.keys.error("attention.shared_kv_layers", "leaves some layers no earlier one of their kind")
        return {kind: last[kind] for kind in kinds}

    @cached_property
    def carried(self) -> Mapping[str, int]:
        heads = {index: self.heads(index) for index in self.sources.values()}
        shared = {f"kv {index}": each.kv_count * (each.key_size + each.value_size) for index, each in heads.items()}
        return ({LAYER_INPUTS: self.n_layers * self.input_size} if self.input_size else {}) | shared

    @property
    def hidden_width(self) -> int:
        return self.width + sum(self.carried.values())

    def ignores(self, name: str) -> bool:
        found = re.match(r"blk\.(\d{1,9})\.attn_(k|v|k_norm)\.", name)
        return super().ignores(name) or (found is not None and self.first_sharing <= int(found[1]) < self.n_layers)

    def embedding(self, catalog: Catalog) -> Embedding:
        if not self.input_size:
            return super().embedding(catalog)
        return LayerInputEmbedding(catalog, self.vocabulary, self.width, self.n_layers, self.input_size, self.norm)

    def heads(self, index: int) -> Heads:
        if not self.window(index):
            return super().heads(index)
        key_size, value_size = (self.keys.positive(f"attention.{part}_length_swa", int) for part in ("key", "value"))
        return replace(super().heads(index), key_size=key_size, value_size=value_size)

    def attention_settings(self, index: int) -> AttentionSettings:
        return replace(super().attention_settings(index), scale=1.0, keys_may_be_values=True)

    def attention(self, catalog: Catalog, index: int) -> AttentionLayer:
        settings, source = self.attention_settings(index), self.sources.get(self.window(index))
        heads, name = settings.heads, f"kv {source}"
        if source is not None and index > source:
            if replace(heads, count=0) != replace(self.heads(source), count=0):
                raise self.keys.error("attention.head_count_kv", f"differs in layers {source} and {index}, which share")
            q_norm = self.norm(catalog, "attn_q_norm", (heads.key_size,))
            return SharedAttention(catalog, self.width, settings, q_norm, name=name, is_first=False)
        norms = *self.head_norms(catalog, index), self.norm(catalog, None, (heads.value_size,))
        if index == source:
            return SharedAttention(catalog, self.width, settings, *norms, name=name, is_first=True)
        return Attention(catalog, self.width, settings, *norms)

    def further_layers(self, catalog: Catalog, index: int) -> tuple[Layer | None, LayerInput | None]:
        experts = None
        if "ffn_gate_inp.weight" in catalog:
            experts = NormedExperts(catalog, self.width, *self.choice_of_experts(), self.activation, self.norm)
        return experts, LayerInput(catalog, self.width, self.input_size, index, self.norm) if self.input_size else None
