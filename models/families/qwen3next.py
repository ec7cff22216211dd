"""Qwen3-Next: Qwen3.5's layers, with the value heads of a key head side by side, and fused projections."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from models.families.qwen35 import Qwen35Moe
from models.layers.delta_net import DeltaHeads, DeltaNet, Interleaved
from models.weights.header import Header
from models.weights.slices import Catalog


def _rows_of_a_key_head(heads: DeltaHeads) -> list[int]:
    """How many rows of q, k, v and the gate belong to one key head."""
    return [heads.size] * 2 + [heads.group * heads.size] * 2


class NextDeltaNet(DeltaNet):
    fused_originally = True

    def inputs(self, catalog: Catalog, width: int) -> nn.Module:
        """Early files keep transformers' one projection."""
        if "ssm_in.weight" not in catalog:
            return super().inputs(catalog, width)
        sizes, held = _rows_of_a_key_head(self.heads), (*self.held_rows, self.held_rows[2])
        return Interleaved(catalog, "ssm_in", width, self.heads.key_count, self.keys, sizes, held)

    def gates(self, catalog: Catalog, width: int) -> nn.Module:
        sizes = [self.heads.group] * 2
        return Interleaved(catalog, "ssm_ba", width, self.heads.key_count, self.keys, sizes, [self.held] * 2)


class Qwen3Next(Qwen35Moe):
    architecture = "qwen3next"

    def __init__(self, header: Header, context: int | None = None) -> None:
        super().__init__(header, context)
        is_early = any(name.endswith(".ssm_in.weight") for name in header.tensors)
        self.original_modules = {
            "ssm_in" if is_early else "attn_qkv_gate": "linear_attn.in_proj_qkvz",
            "ssm_ba": "linear_attn.in_proj_ba",
            "ssm_out": "linear_attn.out_proj",
        }

    def delta_heads(self) -> DeltaHeads:
        heads = DeltaHeads.read(self.keys)
        return replace(heads, group=heads.value_count // heads.key_count)

    def delta_net(self, catalog: Catalog) -> DeltaNet:
        return NextDeltaNet(catalog, self.width, self.delta_heads(), self.norm)

    def original_order(self, name: str, index: int) -> tuple[Tensor | None, Tensor | None]:
        if name != "attn_qkv_gate":
            return None, None
        sizes = _rows_of_a_key_head(heads := self.delta_heads())
        parts = torch.arange(heads.key_count * sum(sizes)).view(heads.key_count, -1).split(sizes, 1)
        return torch.cat([part.flatten() for part in parts]), None
