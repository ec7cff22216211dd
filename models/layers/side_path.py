"""LoRA's low-rank product beside a weight, with each token's own adapter (multi-LoRA).

The adapters of a weight are stacked and chosen among like experts, so a step that mixes them needs no kernel of its
own, and can be recorded.
"""

from dataclasses import dataclass

import torch
from gguf import GGMLQuantizationType as QuantType
from torch import Tensor

from models.ops.interface import Kernels
from models.ops.rowwise import add
from models.weights.packed import Packed
from models.weights.slices import Slice


@dataclass(frozen=True)
class Floats(Packed):
    """A float32 weight, whose `values` can have a gradient."""

    values: Tensor

    @classmethod
    def of(cls, values: Tensor) -> "Floats":
        data = values.detach().view(-1).view(torch.uint8) if values.numel() else values.new_empty(0, dtype=torch.uint8)
        return cls(data.view(*values.shape[:-1], values.shape[-1] * values.itemsize), QuantType.F32, values)


@dataclass(frozen=True)
class Target:
    """A weight that an adapter may name, and what a layer holds of it."""

    name: str
    shape: tuple[int, ...]  # as the adapter sees it
    ranges: tuple[range, ...]
    heads: int | None = None  # the layer sees the rows as those of so many heads
    transposed: bool = False  # the layer goes from the weight's rows to its columns

    @classmethod
    def of(cls, name: str, part: Slice, transposed: bool = False) -> "Target":
        return cls(name, part.shape, part.ranges, transposed=transposed)


class Selection:
    """The adapter of each token of the pass under way, from 1. A stage's side paths share one."""

    adapters: Tensor
    in_use = False

    def among(self, chosen: Tensor, first: int, count: int, kernels: Kernels) -> Tensor:
        """Where each of `chosen`, [T, slots], lies in a stack that has `count` matrices for each adapter."""
        adapters, index = self.adapters[:, None], torch.empty(chosen.shape, dtype=torch.int32, device=chosen.device)

        def fill() -> None:
            held = (chosen >= first) & (chosen < first + count) & (adapters > 0)
            index.copy_(torch.where(held, (adapters - 1) * count + chosen - first, -1))

        kernels.on_host(fill)
        return index


class SidePath:
    """False until an adapter names one of its targets. Each method adds the adapters' term to the weight's `out`."""

    selection: Selection
    first: Floats
    second: Floats

    def __init__(self, *targets: Target, lookup: bool = False) -> None:
        self.targets, self.lookup, self.active = targets, lookup, False

    def __bool__(self) -> bool:
        return self.active

    def hold(self, first: Tensor, second: Tensor, selection: Selection) -> None:
        self.first, self.second, self.selection, self.active = Floats.of(first), Floats.of(second), selection, True
        selection.in_use = True

    def matmul(self, out: Tensor, x: Tensor, kernels: Kernels) -> Tensor:
        # The output head takes its rows a few at a time, and they all have one adapter.
        return add(kernels, out, self._product(x, self.selection.adapters[: len(x), None], 1, kernels))

    def embed(self, out: Tensor, tokens: Tensor, ids: range, kernels: Kernels) -> Tensor:
        low = kernels.embed(self.selection.among(tokens[:, None], ids.start, len(ids), kernels)[:, 0], self.first, 0)
        return add(kernels, out, kernels.to_experts(low, self.second, self.selection.adapters[:, None], 1)[:, 0])

    def head_matmul(self, out: Tensor, x: Tensor, kernels: Kernels) -> Tensor:
        tokens, heads, _ = x.shape
        if not heads:
            return out
        every = torch.arange(heads, dtype=torch.int32, device=x.device).expand(tokens, -1)
        index = self.selection.among(every, 0, heads, kernels).view(-1, 1)
        return add(kernels, out.flatten(0, 1), self._product(x.flatten(0, 1), index, 0, kernels)).view(out.shape)

    def to_experts(self, out: Tensor, x: Tensor, chosen: Tensor, experts: range, kernels: Kernels) -> Tensor:
        index = self.selection.among(chosen, experts.start, len(experts), kernels)
        low = kernels.to_experts(x, self.first, index, 0).flatten(0, 1)
        term = kernels.to_experts(low, self.second, index.view(-1, 1), 0)[:, 0]
        return add(kernels, out.flatten(0, 1), term).view(out.shape)

    def from_experts(
        self, out: Tensor, x: Tensor, chosen: Tensor, experts: range, shares: Tensor, kernels: Kernels
    ) -> Tensor:
        index = self.selection.among(chosen, experts.start, len(experts), kernels)
        low = kernels.to_experts(x.flatten(0, 1), self.first, index.view(-1, 1), 0)[:, 0].unflatten(0, chosen.shape)
        return add(kernels, out, kernels.from_experts(low, self.second, index, 0, shares))

    def _product(self, x: Tensor, index: Tensor, first: int, kernels: Kernels) -> Tensor:
        low = kernels.to_experts(x, self.first, index, first)[:, 0]
        return kernels.to_experts(low, self.second, index, first)[:, 0]
