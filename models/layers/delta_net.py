"""Gated delta-net: linear attention with a recurrent state, split by value heads."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn

from models.layers.base import AttentionLayer, Layer, MixingCost, Pass
from models.layers.convolution import Convolution, runs
from models.layers.linear import Fused, Linear, project
from models.layers.norm import MakeNorm
from models.ops.interface import Kernels
from models.ops.recurrent import delta_rule
from models.ops.rowwise import sigmoid_gate, swiglu
from models.ops.scaling import scale
from models.state.recurrent import RecurrentShape
from models.weights.metadata import Metadata
from models.weights.slices import Catalog, widen


@dataclass(frozen=True)
class DeltaHeads:
    """Value head j reads key head j // `group` % `key_count`."""

    key_count: int
    value_count: int
    size: int
    taps: int  # of the convolution
    group: int = 1

    @classmethod
    def read(cls, keys: Metadata) -> Self:
        keys = keys.under("ssm")
        heads = cls(
            *(keys.positive(key, int) for key in ("group_count", "time_step_rank", "state_size", "conv_kernel"))
        )
        if heads.value_count % heads.key_count:
            raise keys.error("group_count", f"should divide the {heads.value_count} heads, but is {heads.key_count}")
        if (inner := keys.positive("inner_size", int)) != heads.value_count * heads.size:
            raise keys.error("inner_size", f"should be {heads.value_count} heads of {heads.size}, but is {inner}")
        return heads

    @property
    def rows(self) -> tuple[int, int, int]:
        """The output sizes of q, k and v."""
        return self.key_count * self.size, self.key_count * self.size, self.value_count * self.size

    def keys_read_by(self, held: range) -> range:
        """The key heads that these value heads read: all, if they wrap around. Other ranks may hold the same."""
        first = held.start // self.group % self.key_count
        count = -(-(held.start % self.group + len(held)) // self.group)
        return range(first, first + count * bool(held)) if first + count <= self.key_count else range(self.key_count)


class Apart(nn.ModuleList):
    """Separate projections of one input."""

    def forward(self, x: Tensor, kernels: Kernels) -> list[Tensor]:
        return list(project(x, kernels, *self))


class Interleaved(Layer):
    """Projections in one tensor that has, for each key head in turn, so many rows of each as `sizes` says.

    It computes those of the heads `keys`, and gives the rows `held` of each projection.
    """

    def __init__(
        self, catalog: Catalog, name: str, width: int, count: int, keys: range, sizes: list[int], held: Sequence[range]
    ) -> None:
        super().__init__()
        self.all = Linear(catalog, name, (count * sum(sizes), width), widen(keys, sum(sizes)))
        self.n_keys, self.sizes = len(keys), sizes
        self.kept = [
            slice(own.start - keys.start * n, own.stop - keys.start * n) for own, n in zip(held, sizes, strict=True)
        ]

    def forward(self, x: Tensor, kernels: Kernels) -> list[Tensor]:
        parts = self.all(x, kernels).unflatten(1, (self.n_keys, sum(self.sizes))).split(self.sizes, 2)
        contiguous = (scale(kernels, part, 1.0) for part in parts)
        return [part.flatten(1)[:, kept] for part, kept in zip(contiguous, self.kept, strict=True)]


class DeltaNet(AttentionLayer):
    """As Qwen3.5's files lay it out. Other layouts override the methods that declare weights."""

    output_name = "ssm_out"
    fused_originally = False  # transformers has one projection for q, k, v and the gate
    by_channel = False  # each of a key's values has a decay of its own

    def __init__(self, catalog: Catalog, width: int, heads: DeltaHeads, norm: MakeNorm, sigmoid: bool = False) -> None:
        """The output's gate is SiLU, or a `sigmoid`."""
        super().__init__()
        count, size = heads.value_count, heads.size
        self.heads, self.sigmoid, self.decays = heads, sigmoid, size if self.by_channel else 1
        self.held = held = catalog.heads(f"{self.output_name}.weight", count, size)
        self.keys = heads.keys_read_by(held)
        self.offset = held.start % (heads.key_count * heads.group) - self.keys.start * heads.group
        self.held_rows = widen(self.keys, size), widen(self.keys, size), widen(held, size)

        self.qkv_gate, self.beta_alpha = self.inputs(catalog, width), self.gates(catalog, width)
        self.q_conv, self.k_conv, self.v_conv = convolutions = self.convolutions(catalog)
        self.rate = catalog.vector("ssm_a", (count,), held)
        self.alpha_bias = catalog.vector("ssm_dt.bias", (count * self.decays,), widen(held, self.decays))
        self.norm = norm(catalog, "ssm_norm", (size,))
        self.output = Linear(catalog, self.output_name, (width, count * size), columns=widen(held, size))
        self.state = RecurrentShape((*(each.history for each in convolutions), (len(held), size, size)))

    def inputs(self, catalog: Catalog, width: int) -> nn.Module:
        """The module that projects q, k, v and the output's gate."""
        channels, inner = sum(self.heads.rows), self.heads.rows[2]

        def part(name: str, size: int, start: int, rows: range) -> Linear:
            fused = Fused("attn_qkv_gate", channels + inner, start, self.fused_originally)
            return Linear(catalog, name, (size, width), rows, fused=fused)

        qkv = [part("attn_qkv", channels, 0, rows) for rows in runs(self.heads.rows, self.held_rows)]
        return Apart([*qkv, part("attn_gate", inner, channels, self.held_rows[2])])

    def gates(self, catalog: Catalog, width: int) -> nn.Module:
        """The module that projects beta and alpha."""
        count = self.heads.value_count
        return Apart(
            Linear(catalog, name, (count, width), self.held, fused=Fused("ssm_beta_alpha", 2 * count, start))
            for name, start in (("ssm_beta", 0), ("ssm_alpha", count))
        )

    def convolutions(self, catalog: Catalog) -> list[Convolution]:
        """One each for q, k and v."""
        rows, taps = self.heads.rows, self.heads.taps
        return [Convolution(catalog, "ssm_conv1d", sum(rows), taps, own) for own in runs(rows, self.held_rows)]

    def forward(self, x: Tensor, run: Pass, cache: tuple[Tensor, ...]) -> Tensor:
        kernels, (q_history, k_history, v_history, state) = run.kernels, cache
        keys, values = ((len(held), self.heads.size) for held in (self.keys, self.held))
        (q, k, v, gate), (beta, alpha) = self.qkv_gate(x, kernels), self.beta_alpha(x, kernels)
        q = self.q_conv(q, run, q_history).unflatten(1, keys)
        k = self.k_conv(k, run, k_history).unflatten(1, keys)
        v = self.v_conv(v, run, v_history).unflatten(1, values)
        decays = len(self.held), self.decays
        gating = alpha.unflatten(1, decays), beta, self.rate.values, self.alpha_bias.values.view(decays)
        mixed = delta_rule(kernels, q, k, v, *gating, state, run.batch, self.heads.group, self.offset)
        mixed, gate = self.norm(mixed, kernels), gate.unflatten(1, values)
        gated = sigmoid_gate(kernels, mixed, gate) if self.sigmoid else swiglu(kernels, gate, mixed)
        return self.output(gated.flatten(1), kernels)

    def costs(self, cache_dtype: torch.dtype) -> tuple[MixingCost, ...]:
        """A token scales the state, reads it twice and adds to it."""
        operations = 7 * len(self.held) * self.heads.size**2
        return (MixingCost(sequence_bytes=2 * self.state.unit_bytes(cache_dtype), token_operations=operations),)
