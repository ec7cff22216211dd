"""Llama 2 and 3, Mistral, SmolLM and Mixtral."""

from models.families.base import Family
from models.layers.base import Layer
from models.weights.slices import Catalog


class Llama(Family):
    architecture = "llama"
    rope_pairs = True
    reorders_heads = True

    def feed_forward(self, catalog: Catalog, index: int) -> Layer:
        return self.experts(catalog) if self.keys.get("expert_count", int, 0) else super().feed_forward(catalog, index)
