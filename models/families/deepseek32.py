"""DeepSeek V3.2 and GLM-5: latent attention to only the tokens that an indexer chooses (DeepSeek sparse attention)."""

import re
from dataclasses import replace
from functools import cached_property
from typing import ClassVar

from models.families.deepseek2 import DeepSeek2
from models.layers.block import Block
from models.layers.carrying import CarryingBlock
from models.layers.indexer import CHOICE, Indexer, IndexerSettings, TokenKeys
from models.layers.latent_attention import LatentAttention
from models.ops.routing import Routing
from models.weights.slices import Catalog

_GLM_5_2_CONTEXT = 1 << 20  # its first files do not say which layers choose


class DeepSeek32(DeepSeek2):
    architecture = "deepseek32"
    indexer_rope_pairs: ClassVar[bool] = False

    @cached_property
    def indexer(self) -> IndexerSettings:
        return IndexerSettings.read(self.keys, replace(self.rope(0), pairs=self.indexer_rope_pairs))

    def routing(self) -> Routing:
        return self.stated_routing(sigmoid=True)

    def chooses(self, index: int) -> bool:
        """Whether the layer has an indexer. One without reuses the choice of the last layer that had one."""
        return True

    def attention(self, catalog: Catalog, index: int) -> LatentAttention:
        settings, indexer = self.indexer, None
        if self.chooses(index):
            indexer = Indexer(catalog, self.width, settings, TokenKeys(catalog, self.width, settings))
        return LatentAttention(catalog, self.width, self.attention_settings(index), self.norm, settings.top_k, indexer)


class GlmDsa(DeepSeek32):
    architecture = "glm-dsa"
    indexer_rope_pairs = True

    def chooses(self, index: int) -> bool:
        if index >= self.n_layers:
            return True
        usual = self.context < _GLM_5_2_CONTEXT or index < 2 or index % 4 == 2
        chooses = self.keys.of_layer(index).get("attention.indexer.types", bool, usual)
        if not (chooses or index):
            raise self.keys.error("attention.indexer.types", "should be true for layer 0, which has no choice to reuse")
        return chooses

    def ignores(self, name: str) -> bool:
        found = re.match(r"blk\.(\d{1,9})\.indexer\.", name)
        return super().ignores(name) or bool(found and not self.chooses(int(found[1])))

    @cached_property
    def hidden_width(self) -> int:
        return self.width + (0 if all(map(self.chooses, range(self.n_layers))) else self.indexer.top_k)

    def block(self, catalog: Catalog, index: int) -> Block:
        if self.hidden_width == self.width:
            return super().block(catalog, index)
        carried, is_last = {CHOICE: self.indexer.top_k}, index + 1 >= self.n_layers
        return CarryingBlock(*self.sublayers(catalog, index), width=self.width, carried=carried, is_last=is_last)
