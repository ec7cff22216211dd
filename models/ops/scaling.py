"""Operations that scale or bound each row of [T, D] or [T, H, D]."""

import math
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

from models.ops.operation import operation


@operation()
def scale(x: Tensor, factor: float, by: Tensor | None = None) -> Tensor:
    """`by` is one more factor: [1], or one for each row, [T, 1] or [T, H, 1]."""
    return x * factor if by is None else x * (factor * by)


@operation()
def scale_by_expert(x: Tensor, factors: Tensor, chosen: Tensor) -> Tensor:
    """[T, used, N], by the chosen of [X]."""
    return x * factors[chosen.long()][..., None]


@operation()
def scale_by_position(x: Tensor, positions: Tensor, strength: float, period: int, offset: int) -> Tensor:
    """[T, H, D]. On queries, this keeps attention sharp in a long context."""
    return x * (1 + strength * ((positions + offset) // period).float().log1p())[:, None, None]


@operation()
def soft_cap(x: Tensor, cap: float) -> Tensor:
    return (x / cap).tanh() * cap


@operation()
def geglu(gate: Tensor, up: Tensor) -> Tensor:
    """With GELU's tanh form."""
    return functional.gelu(gate, approximate="tanh") * up


@operation()
def limited_swiglu(gate: Tensor, up: Tensor, limit: float, early: bool) -> Tensor:
    """The gate is limited before SiLU if `early`, and otherwise after it."""
    gate = functional.silu(gate.clamp(max=limit)) if early else functional.silu(gate).clamp(max=limit)
    return gate * up.clamp(-limit, limit)


@operation()
def clamped_swiglu(gate: Tensor, up: Tensor, limit: float, slope: float) -> Tensor:
    """gpt-oss's activation, of [T, used, F]."""
    gate = gate.clamp(max=limit)
    return (up.clamp(-limit, limit) + 1) * gate * (slope * gate).sigmoid()


class Gating(NamedTuple):
    """Constants of the one kernel for GeGLU and limited SwiGLUs: a gate g gives g * sigmoid(linear*g + cubic*g**3)."""

    linear: float = 1.0
    cubic: float = 0.0
    before: float = math.inf  # limits: of the gate, of what it gives, and of up's magnitude
    after: float = math.inf
    of_up: float = math.inf
    shift: float = 0.0  # added to up

    @classmethod
    def limited(cls, limit: float, early: bool) -> Self:
        return cls(before=limit, of_up=limit) if early else cls(after=limit, of_up=limit)

    @classmethod
    def clamped(cls, limit: float, slope: float) -> Self:
        return cls(linear=slope, before=limit, of_up=limit, shift=1.0)


GELU = Gating(math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi))


@operation()
def mean_squares(a: Tensor, b: Tensor, a_size: int, b_size: int) -> Tensor:
    """Parts of two rows of these sizes, [T, A] and [T, B] -> their terms of the rows' mean squares, [T, 2]."""
    return torch.stack([a.square().sum(1) / a_size, b.square().sum(1) / b_size], 1)
