"""A mixture of experts (MoE), split in the tensor-parallel group by expert (expert parallelism), width, or both."""

import math
from dataclasses import replace
from functools import partial

import torch
from gguf import GGMLQuantizationType as QuantType
from torch import Tensor

from models.layers.base import Layer
from models.layers.feed_forward import Activation, FeedForward
from models.layers.linear import Linear
from models.layers.side_path import SidePath, Target
from models.ops.interface import Kernels, only_swiglu
from models.ops.routing import Routing, add_expert_bias, route
from models.ops.rowwise import add, swiglu
from models.ops.scaling import scale, scale_by_expert
from models.weights.slices import Catalog, Indices, Matrix, Shard, Slice, Vector

_SIGMOID = Routing(used=1, sigmoid=True)  # a gate is a router with one choice


def split_experts(shard: Shard, count: int, inner: int, block: int) -> tuple[range, range]:
    """A rank's experts, and its share of their width."""

    def split(groups: int, index: int) -> tuple[range, range]:
        group, member = divmod(index, size := shard.size // groups)
        shares = [shard.proportions[first : first + size] for first in range(0, shard.size, size)]
        experts = Shard(group, groups, shares=tuple(map(sum, shares))).cut(count)
        return experts, Shard(member, size, shares=shares[group]).cut(inner, block)

    def largest_share(groups: int) -> float:
        """Relative to what its rank should hold. Of even shards, the first is the largest."""
        return max(math.prod(map(len, split(groups, i))) / share for i, share in enumerate(shard.shares or (1,)))

    # Among equals the fewest groups win: a split by width gives every rank the same work whatever is chosen.
    divisors = (groups for groups in range(1, shard.size + 1) if shard.size % groups == 0)
    return split(shard.expert_groups or min(divisors, key=largest_share), shard.index)


class RoutedExperts(Layer):
    """The experts that a router chooses among: nearly all of such a model's bytes, and few of those a token reads."""

    weighs_inputs = False  # an expert's share multiplies its input, in place of its output

    def __init__(
        self, catalog: Catalog, width: int, count: int, used: int, activation: Activation, gated: bool = True
    ) -> None:
        """Unless they are `gated`, up is its own gate."""
        super().__init__()
        down = catalog.info("ffn_down.0.weight" if "ffn_down.0.weight" in catalog else "ffn_down_exps.weight")
        inner = down.shape[-1]
        held, columns = split_experts(catalog.shard, count, inner, down.block)
        halves = (columns, range(inner + columns.start, inner + columns.stop))
        if fused := "ffn_gate_up_exps.weight" in catalog:  # gate's rows, then up's
            gate, up = (_stack(catalog, "ffn_gate_up", (count, 2 * inner, width), held, rows) for rows in halves)
        else:
            names = "ffn_gate" if gated else "ffn_up", "ffn_up"
            gate, up = (_stack(catalog, name, (count, inner, width), held, columns) for name in names)
        usage = used / count
        self.gate, self.up = Matrix(gate, "to_experts", usage) if gated else None, Matrix(up, "to_experts", usage)
        down_part = _stack(catalog, "ffn_down", (count, width, inner), held, None, columns)
        self.down = Matrix(down_part, "from_experts", usage)
        self.first, self.held, self.activation = held.start, held, activation
        self.gate_bias, self.up_bias = (
            catalog.optional_vector(f"{name}_exps.bias", (count, inner), held, columns)
            for name in ("ffn_gate", "ffn_up")
        )
        self.gate_scale, self.up_scale, self.down_scale = (
            catalog.optional_vector(f"ffn_{name}_exps.scale", (count,))
            for name in (*(("gate_up",) * 2 if fused else ("gate", "up")), "down")
        )
        # Of the ranks that share an expert's width, only the first adds this.
        self.down_bias = None if columns.start else catalog.optional_vector("ffn_down_exps.bias", (count, width), held)

        prefix, inputs = catalog.prefix, range(width)
        self.gate_lora, self.up_lora = (
            SidePath(
                Target(f"{prefix}{name}_exps", (count, inner, width), (held, columns, inputs)),
                Target(f"{prefix}ffn_gate_up_exps", (count, 2 * inner, width), (held, rows, inputs)),
            )
            for name, rows in zip(("ffn_gate", "ffn_up"), halves, strict=True)
        )
        if not gated:
            self.gate_lora, self.up_lora = SidePath(), SidePath(self.up_lora.targets[0])
        self.down_lora = SidePath(Target.of(f"{prefix}ffn_down_exps", down_part))

    def forward(self, x: Tensor, chosen: Tensor, shares: Tensor, kernels: Kernels) -> Tensor:
        inward_shares = None
        if self.weighs_inputs:
            inward_shares, shares = shares[..., None], torch.ones(shares.shape, device=shares.device)
        scaled = _scaled(kernels, shares[..., None], self.down_scale, chosen)[..., 0]
        inward = [weight.packed for weight in (self.gate, self.up) if weight is not None]
        activate = partial(self._activate, inward_shares, x)
        if self.gate_lora or self.up_lora or self.down_lora:
            inner = activate(kernels, chosen, [kernels.to_experts(x, weight, chosen, self.first) for weight in inward])
            out = kernels.from_experts(inner, self.down.packed, chosen, self.first, scaled)
            if self.down_lora:  # NVFP4's scale is part of the weight, and any other is part of the model
                own = shares if self.down.slice.type == QuantType.NVFP4 else scaled
                out = self.down_lora.from_experts(out, inner, chosen, self.held, own, kernels)
        else:
            between = inward_shares, self.gate_bias, self.up_bias, self.gate_scale, self.up_scale
            is_plain = self.activation is swiglu and len(inward) == 2 and all(each is None for each in between)
            routed = self.down.packed, chosen, self.first, scaled
            out = kernels.feed_forwards(x, inward, only_swiglu if is_plain else activate, *routed)
        if self.down_bias is None:
            return out
        return add_expert_bias(kernels, out, self.down_bias.values, chosen, self.first, shares)

    def _activate(
        self, shares: Tensor | None, x: Tensor, kernels: Kernels, chosen: Tensor, projected: list[Tensor]
    ) -> Tensor:
        """The input of down, from the products of `x` with gate and up. It runs on the host if the experts do."""

        def finished(out: Tensor, factors: Vector | None, lora: SidePath, bias: Vector | None) -> Tensor:
            out = _scaled(kernels, out, factors, chosen)
            if lora:
                out = lora.to_experts(out, x, chosen, self.held, kernels)
            if shares is not None:
                out = scale(kernels, out, 1.0, shares.to(out.device))
            return (
                out if bias is None else add_expert_bias(kernels, out, bias.values.to(out.device), chosen, self.first)
            )

        up = finished(projected[-1], self.up_scale, self.up_lora, self.up_bias)
        gate = up if self.gate is None else finished(projected[0], self.gate_scale, self.gate_lora, self.gate_bias)
        return self.activation(kernels, gate, up)


def _scaled(kernels: Kernels, x: Tensor, factors: Vector | None, chosen: Tensor) -> Tensor:
    return x if factors is None else scale_by_expert(kernels, x, factors.values.to(x.device), chosen)


class Experts(Layer):
    """The router, and the routed and shared experts. Every rank routes alike, and gives its own partial sum."""

    def __init__(
        self,
        catalog: Catalog,
        width: int,
        count: int,
        routing: Routing,
        activation: Activation,
        shared: FeedForward | None = None,
        shared_gate: Linear | None = None,
        gated: bool = True,
        latent: int = 0,
    ) -> None:
        """With a `latent` width, the routed experts work in that. Every rank has all of the two projections."""
        super().__init__()
        self.routing = routing
        self.router = Linear(catalog, "ffn_gate_inp", (count, width))
        self.choice_bias = catalog.optional_vector("exp_probs_b.bias", (count,))
        self.latent_down = Linear(catalog, "ffn_latent_down", (latent, width)) if latent else None
        self.routed = RoutedExperts(catalog, latent or width, count, routing.used, activation, gated)
        self.latent_up = Linear(catalog, "ffn_latent_up", (width, latent), columns=range(latent)) if latent else None
        self.shared_gate, self.shared = shared_gate, shared
        self.by_token: Indices | None = None  # each id's experts
        self._tokens: Tensor | None = None

    def choose_by(self, tokens: Tensor) -> None:
        """Sets the next call's token ids, for hash routing, so that a user's operator need not pass them on."""
        self._tokens = None if self.by_token is None else tokens

    def forward(self, x: Tensor, kernels: Kernels) -> Tensor:
        bias = None if self.choice_bias is None else self.choice_bias.values
        for_router, x = self.inputs(x, kernels)
        logits, table = self.router(for_router, kernels), None if self.by_token is None else self.by_token.values
        chosen, shares = route(kernels, logits, bias, self.routing, table=table, tokens=self._tokens)
        out = self.routed(x if self.latent_down is None else self.latent_down(x, kernels), chosen, shares, kernels)
        if self.latent_up is not None:
            out = self.latent_up(out, kernels)
        if self.shared is None:
            return out
        gate = None if self.shared_gate is None else route(kernels, self.shared_gate(x, kernels), None, _SIGMOID)[1]
        return add(kernels, out, self.shared(x, kernels), gate)

    def inputs(self, x: Tensor, kernels: Kernels) -> tuple[Tensor, Tensor]:
        """The router's input, and the experts'."""
        return x, x


def _stack(catalog: Catalog, name: str, shape: tuple[int, int, int], held: range, *ranges: range | None) -> Slice:
    if f"{name}.0.weight" not in catalog:
        return catalog.slice(f"{name}_exps.weight", shape, held, *ranges)
    # Early Mixtral files have a tensor for each expert.
    parts = [catalog.slice(f"{name}.{expert}.weight", shape[1:], *ranges) for expert in range(shape[0])]
    if any(part.type != parts[0].type for part in parts):
        raise catalog.error(f"{name}.0.weight", "does not have the type of all the other experts")
    tensors = tuple(part.tensors[0] for part in parts)
    return replace(parts[0], tensors=tensors, shape=shape, ranges=(held, *parts[0].ranges))
