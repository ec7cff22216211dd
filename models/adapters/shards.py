"""The part of an adapter that each side path holds."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from models.adapters.contents import Contents, Factors
from models.layers.side_path import SidePath, Target


def target_in(adapter: Contents, path: SidePath) -> Target | None:
    return next((target for target in path.targets if target.name in adapter.factors), None)


def cut(target: Target, factors: Factors, device: torch.device) -> tuple[Tensor, Tensor]:
    """The layer's shard of the factors, in order of use: [matrices, rank, inputs] and [matrices, outputs, rank]."""
    *stack, rows, columns = (slice(span.start, span.stop) for span in target.ranges)
    count = target.heads or (target.shape[0] if stack else 1)
    b = factors.b if target.heads is None else factors.b.unflatten(0, (target.heads, -1))
    a, b = (factor.expand(count, -1, -1)[*stack] for factor in (factors.a, b))
    a, b = a[:, :, columns].to(device).float(), b[:, rows].to(device).float() * factors.scale
    return (b.mT, a.mT) if target.transposed else (a, b)


def stacks(path: SidePath, adapters: Sequence[Contents], device: torch.device) -> tuple[Tensor, Tensor] | None:
    """The adapters' parts one after the other, with zeros where one has a lower rank, or nothing for this path."""
    parts = [cut(t, each.factors[t.name], device) if (t := target_in(each, path)) else None for each in adapters]
    if not (given := [part for part in parts if part is not None]):
        return None
    rank, nothing = max(a.shape[1] for a, _ in given), (given[0][0][:, :0], given[0][1][..., :0])
    firsts, seconds = zip(*(part or nothing for part in parts), strict=True)
    first = torch.cat([functional.pad(a, (0, 0, 0, rank - a.shape[1])) for a in firsts])
    second = torch.cat([functional.pad(b, (0, rank - b.shape[2])) for b in seconds])
    return (first.mT.flatten(0, 1) if path.lookup else first).contiguous(), second.contiguous()
