"""Rotary position embeddings, with linear, Llama-3, LongRoPE and YaRN scaling."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self, cast

import torch
from torch import Tensor, nn

from models.errors import UserError
from models.ops.interface import Kernels
from models.ops.rotary import Rotation, angles
from models.weights.metadata import Metadata
from models.weights.slices import Catalog

LLAMA3_DIVISORS = "rope_freqs.weight"
LONG_DIVISORS, SHORT_DIVISORS = "rope_factors_long.weight", "rope_factors_short.weight"  # LongRoPE's


@dataclass(frozen=True)
class RopeSettings:
    size: int  # how many values of a head are turned
    base: float
    factor: float
    yarn_context: int | None  # None where the scaling is linear
    magnitude: float  # of cos and sin, before YaRN's own
    pairs: bool  # turn (2i, 2i + 1) together, or else halves
    divisors: str | None = None  # the tensor that divides each frequency
    spare_divisors: bool = False  # it may have more items than there are frequencies
    # YaRN keeps the frequencies that turn more often than the first over the original context, and stretches in full
    # those that turn less often than the second.
    yarn_turns: tuple[float, float] = (32.0, 1.0)
    yarn_multiplier: float = 0.1  # of YaRN's own magnitude
    last: bool = False  # turn a head's last values, or else its first
    lag: int = 0  # turn as for so many positions earlier
    backward: bool = False

    @classmethod
    def read(cls, keys: Metadata, head_size: int, pairs: bool, suffix: str = "") -> Self:
        """With a `suffix` on their keys, some layers have a rope of their own, which is not scaled."""
        rope, scaling = keys.under("rope"), keys.under("rope.scaling")
        count = f"dimension_count{suffix}" if f"dimension_count{suffix}" in rope else "dimension_count"
        size = rope.positive(count, int, head_size)
        if size % 2 or size > head_size:
            raise rope.error(count, f"should be even and at most the head size {head_size}, but is {size}")
        base = rope.get(f"freq_base{suffix}", float, 10000.0)
        if base <= 1:
            raise rope.error(f"freq_base{suffix}", f"should be above 1, but is {base}")
        if suffix:
            return cls(size, base, 1.0, None, 1.0, pairs)
        kind = scaling.get("type", str, "linear")
        if kind not in ("none", "linear", "yarn", "longrope"):
            raise UserError(
                f"{keys.path} has the unknown rope type {kind!r} in {scaling.prefix}type. "
                "Use a model with none, linear, yarn or longrope."
            )
        factor = scaling.get("factor", float, rope.get("scale_linear", float, 0.0)) or 1.0
        if factor < 0:
            raise scaling.error("factor", f"should not be negative, but is {factor}")
        context = scaling.positive("original_context_length", int, keys.positive("context_length", int))
        magnitude = scaling.positive("attn_factor", float, 1.0)
        factor = 1.0 if kind == "none" else factor
        return cls(size, base, factor, context if kind == "yarn" else None, magnitude, pairs)

    def yarn_scale(self, multiplier: float) -> float:
        """How much YaRN sharpens attention, to make up for the stretch."""
        return 1 + multiplier * math.log(self.factor) if self.yarn_context and self.factor > 1 else 1.0

    def frequencies(self) -> Tensor:
        index = torch.arange(self.size // 2, dtype=torch.float64)
        plain = self.base ** (-2 * index / self.size)
        if self.yarn_context is None:
            return plain / self.factor
        fast, slow = (
            self.size * math.log(self.yarn_context / (2 * math.pi * turns)) / (2 * math.log(self.base))
            for turns in self.yarn_turns
        )
        low, high = max(0, math.floor(fast)), min(self.size - 1, math.ceil(slow))
        stretched = ((index - low) / max(high - low, 1e-3)).clamp(0, 1)
        return plain * (1 - stretched + stretched / self.factor)


class Rope(nn.Module):
    """Gives a step's cosines and sines."""

    def __init__(self, catalog: Catalog, settings: RopeSettings) -> None:
        super().__init__()
        self.settings = settings
        self.magnitude = settings.magnitude * settings.yarn_scale(settings.yarn_multiplier)
        self.divisors, count = None, settings.size // 2
        if name := settings.divisors:
            stored = max(count, catalog.info(name).shape[-1]) if settings.spare_divisors else count
            self.divisors = catalog.vector(name, (stored,), range(count))
        self._frequencies: Tensor | None = None

    def forward(self, positions: Tensor, kernels: Kernels) -> Rotation:
        if self._frequencies is None:  # once, because a CUDA graph cannot hold a copy from the host
            plain = self.settings.frequencies().to(positions.device) * (-1 if self.settings.backward else 1)
            self._frequencies = plain if self.divisors is None else plain / self.divisors.values
        cos, sin = angles(kernels, positions, self._frequencies, self.magnitude, self.settings.lag)
        return Rotation(cos, sin, self.settings.pairs, self.settings.last)


class Ropes(nn.ModuleList):
    """One `Rope` for each kind among some layers, which then share its angles."""

    @classmethod
    def of(cls, catalog: Catalog, kinds: Iterable[RopeSettings]) -> Self:
        return cls(Rope(catalog, settings) for settings in dict.fromkeys(kinds))

    def rotations(self, positions: Tensor, kernels: Kernels) -> dict[RopeSettings, Rotation]:
        return {rope.settings: rope(positions, kernels) for rope in cast(Iterable[Rope], self)}
