"""Mamba-2, split by the groups of heads that share B, C and a norm."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from models.layers.base import AttentionLayer, MixingCost, Pass
from models.layers.convolution import Convolution, runs
from models.layers.linear import Linear
from models.layers.norm import MakeNorm
from models.ops.recurrent import selective_scan
from models.ops.rowwise import swiglu
from models.state.recurrent import RecurrentShape
from models.weights.metadata import Metadata
from models.weights.slices import Catalog, widen


@dataclass(frozen=True)
class MambaHeads:
    count: int
    groups: int
    inner: int  # the width of all heads
    state_size: int
    taps: int  # of the convolution

    @classmethod
    def read(cls, keys: Metadata) -> Self:
        keys, names = keys.under("ssm"), ("time_step_rank", "group_count", "inner_size", "state_size", "conv_kernel")
        heads = cls(*(keys.positive(name, int) for name in names))
        if heads.count % heads.groups:
            raise keys.error("group_count", f"should divide the {heads.count} heads, but is {heads.groups}")
        if heads.inner % heads.count:
            raise keys.error("inner_size", f"should be a multiple of the {heads.count} heads, but is {heads.inner}")
        return heads


class Mamba2(AttentionLayer):
    def __init__(self, catalog: Catalog, width: int, heads: MambaHeads, norm: MakeNorm) -> None:
        super().__init__()
        count, inner, shared = heads.count, heads.inner, heads.groups * heads.state_size
        self.size, self.state_size, self.group_size = inner // count, heads.state_size, inner // heads.groups
        groups = catalog.heads("ssm_out.weight", heads.groups, self.group_size)
        held, own, own_shared = (widen(groups, whole // heads.groups) for whole in (count, inner, shared))
        self.n_heads, self.n_groups = len(held), len(groups)

        sizes, spans = (inner, inner, shared, shared, count), (own, own, own_shared, own_shared, held)
        self.gate, self.x, self.b, self.c, self.dt = (
            Linear(catalog, "ssm_in", (sum(sizes), width), rows) for rows in runs(sizes, spans)
        )
        self.x_conv, self.b_conv, self.c_conv = convolutions = [
            Convolution(catalog, "ssm_conv1d", inner + 2 * shared, heads.taps, rows)
            for rows in runs(sizes[1:4], spans[1:4])
        ]
        self.rate, self.dt_bias, self.skip = (
            catalog.vector(name, (count,), held) for name in ("ssm_a", "ssm_dt.bias", "ssm_d")
        )
        self.norm = norm(catalog, "ssm_norm", (heads.groups, self.group_size), groups)
        self.output = Linear(catalog, "ssm_out", (width, inner), columns=own)
        histories = (each.history for each in convolutions)
        self.state = RecurrentShape((*histories, (self.n_heads, self.state_size, self.size)))

    def forward(self, hidden: Tensor, run: Pass, cache: tuple[Tensor, ...]) -> Tensor:
        kernels, (x_history, b_history, c_history, state) = run.kernels, cache
        gate, shared = self.gate(hidden, kernels), (self.n_groups, self.state_size)
        x = self.x_conv(self.x(hidden, kernels), run, x_history).unflatten(1, (self.n_heads, self.size))
        b = self.b_conv(self.b(hidden, kernels), run, b_history).unflatten(1, shared)
        c = self.c_conv(self.c(hidden, kernels), run, c_history).unflatten(1, shared)
        constants = self.rate.values, self.dt_bias.values, self.skip.values
        mixed = selective_scan(kernels, x, b, c, self.dt(hidden, kernels), *constants, state, run.batch)
        gated = swiglu(kernels, gate, mixed.flatten(1)).unflatten(1, (self.n_groups, self.group_size))
        return self.output(self.norm(gated, kernels).flatten(1), kernels)

    def costs(self, cache_dtype: torch.dtype) -> tuple[MixingCost, ...]:
        """A token scales the state, adds to it and reads it."""
        operations = 5 * self.n_heads * self.size * self.state_size
        return (MixingCost(sequence_bytes=2 * self.state.unit_bytes(cache_dtype), token_operations=operations),)
