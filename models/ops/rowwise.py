"""Norms, activations and sums: operations on each token alone."""

from collections.abc import Sequence
from functools import partial, reduce

import torch
from torch import Tensor
from torch.nn import functional

from models.ops.operation import BackEnd, operation


@operation()
def norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    centered: bool,
    *,
    mean_square: Tensor | None = None,
) -> Tensor:
    """RMSNorm, or LayerNorm if `centered`, of [T, D] or [T, H, D]. `weight` and `bias` are [D] or [H, D].

    Where [T, D] is only a part of each row, `mean_square`, [T, 1], is that of the whole.
    """
    if centered:
        x = x - x.mean(-1, keepdim=True)
    x = x * ((x.square().mean(-1, keepdim=True) if mean_square is None else mean_square) + eps).rsqrt()
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


@operation()
def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """Of [T, F], or [T, H, F] for heads or chosen experts."""
    return functional.silu(gate) * up


@operation()
def reglu(gate: Tensor, up: Tensor) -> Tensor:
    """Of a projection that is its own gate, this is squared ReLU."""
    return gate.relu() * up


@operation()
def sigmoid_gate(x: Tensor, gate: Tensor) -> Tensor:
    """Of [T, H, D], with a gate of that shape or [T, H, 1]."""
    return x * gate.sigmoid()


@operation()
def add(a: Tensor, b: Tensor, b_scale: Tensor | None = None) -> Tensor:
    """Of [T, E], [T, E] and [T, 1]."""
    return a + (b if b_scale is None else b * b_scale)


@operation()
def concat(a: Tensor, b: Tensor) -> Tensor:
    """[T, H, A] and [T, H, B] -> [T, H, A + B]."""
    return torch.cat([a, b], -1)


def join_columns(kernels: BackEnd, parts: Sequence[Tensor]) -> Tensor:
    """[T, A], [T, B], ... -> [T, A + B + ...], by `concat`, so that a step can record it."""
    return reduce(partial(concat, kernels), [part[:, None] for part in parts])[:, 0]
