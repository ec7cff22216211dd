"""DeepSeek V2, V2-Lite, V3 and R1: latent attention (MLA), and MoE with a shared expert."""

from dataclasses import replace

from models.errors import UserError
from models.families.base import Family
from models.layers.attention import AttentionSettings, Heads
from models.layers.base import AttentionLayer, Layer
from models.layers.latent_attention import LatentAttention
from models.layers.rope import RopeSettings
from models.ops.routing import Routing
from models.weights.slices import Catalog

_GLM_VOCABULARY = 154880  # GLM-4.7-Flash is written as this architecture, at first without saying how it gates


class DeepSeek2(Family):
    architecture = "deepseek2"
    rope_pairs = True
    latent_attention = True

    def heads(self, index: int) -> Heads:
        # In the split layout the usual keys describe the latent, and the heads have keys of their own.
        heads, keys = super().heads(index), self.keys.under("attention")
        key_size = keys.positive("key_length_mla", int, heads.key_size)
        return replace(heads, key_size=key_size, value_size=keys.positive("value_length_mla", int, heads.value_size))

    def rope(self, index: int) -> RopeSettings:
        """YaRN's scale is on the whole score, not only on its rotated part."""
        return replace(super().rope(index), yarn_multiplier=0.0)

    def attention_settings(self, index: int) -> AttentionSettings:
        if self.keys.get("attention.temperature_scale", float, 0.0):
            raise UserError(
                f"{self.header.path} scales attention by position ({self.keys.prefix}attention.temperature_scale), "
                "which is not supported. Use a DeepSeek model."
            )
        sharpening = self.rope(index).yarn_scale(self.keys.get("rope.scaling.yarn_log_multiplier", float, 0.0))
        settings = super().attention_settings(index)
        return replace(settings, scale=sharpening**2 * settings.scale)

    def attention(self, catalog: Catalog, index: int) -> AttentionLayer:
        return LatentAttention(catalog, self.width, self.attention_settings(index), self.norm)

    def routing(self) -> Routing:
        return self.stated_routing(sigmoid=self.vocabulary == _GLM_VOCABULARY)

    def feed_forward(self, catalog: Catalog, index: int) -> Layer:
        if index < self.keys.get("leading_dense_block_count", int, 0):
            return super().feed_forward(catalog, index)
        shared = self.keys.get("expert_shared_count", int, 1) > 0
        return self.experts(catalog, self.dense(catalog, "_shexp") if shared else None)
