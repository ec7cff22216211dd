"""The kernel interface with gradients, so that training runs the layers that inference runs.

A product with a frozen weight goes forward on the fast kernels. Its backward pass reads the packed blocks again, so
nothing unpacked is kept, and not even the input. Operations run as they are defined, which autograd follows.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from models.batch import Batch
from models.layers.side_path import Floats
from models.ops.attention import attention
from models.ops.interface import Kernels
from models.ops.reference.kernels import ReferenceKernels
from models.state.paged import PAGE, LayerCache
from models.weights.packed import ROW_ALIGNMENT, Packed

_MOST_VALUES = 1 << 24  # of one matrix that a backward product is given at a time


class _Frozen(torch.autograd.Function):
    """A linear map, given with its transpose."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, forward: Callable[[Tensor], Tensor], back: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.back = back
        return forward(x).detach()  # a back end may give a view, which autograd would not let a layer change

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.back(grad.contiguous()), None, None


class Differentiable(ReferenceKernels):
    """`fast` computes forward. `backward` needs only head_matmul, and is given plain weights on its own device.

    Every chunk of a batch must be a whole sequence, and each layer needs a new float32 cache for each pass.
    """

    def __init__(self, fast: Kernels, backward: Kernels) -> None:
        super().__init__()
        self._fast, self._backward = fast, backward

    def begin(self, batch: Batch, rows: int | None = None) -> None:
        self._fast.begin(batch, rows)

    def embed(self, tokens: Tensor, table: Packed, first: int) -> Tensor:
        return self._fast.embed(tokens, table, first)

    def matmul(self, x: Tensor, weight: Packed, bias: Tensor | None = None) -> Tensor:
        def back(grad: Tensor) -> Tensor:
            return self._head_gradient(grad[:, None], weight, transposed=False)[:, 0]

        return _Frozen.apply(x, lambda x: self._fast.matmul(x, weight, bias), back)

    def head_matmul(self, x: Tensor, weight: Packed, transposed: bool) -> Tensor:
        def back(grad: Tensor) -> Tensor:
            return self._head_gradient(grad, weight, transposed)

        return _Frozen.apply(x, lambda x: self._fast.head_matmul(x, weight, transposed), back)

    def to_experts(self, x: Tensor, weight: Packed, chosen: Tensor, first: int) -> Tensor:
        if isinstance(weight, Floats):
            return _learned(x, weight.values, chosen[:, 0] - first)[:, None]

        def back(grad: Tensor) -> Tensor:
            return self._expert_gradient(grad, weight, chosen - first)

        return _Frozen.apply(x, lambda x: self._fast.to_experts(x, weight, chosen, first), back)

    def from_experts(self, x: Tensor, weight: Packed, chosen: Tensor, first: int, shares: Tensor) -> Tensor:
        # Each choice apart, because the gradient of its share needs its result.
        each = self.to_experts(x.flatten(0, 1), weight, chosen.reshape(-1, 1), first)
        return (each[:, 0].unflatten(0, chosen.shape) * shares[..., None]).sum(1)

    def attention(
        self,
        q: Tensor,
        cache: LayerCache,
        batch: Batch,
        scale: float,
        group: int,
        offset: int,
        *,
        chunk: int | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """The definition would keep every score for the backward pass. With a window those are few."""
        heads, value_size = q.shape[1], cache.values.shape[-1]
        if not heads:
            return attention.plain(q, cache, batch, scale, group, offset)
        assert isinstance(cache.keys, Tensor) and isinstance(cache.values, Tensor)
        read = (torch.arange(heads, device=q.device) + offset) // group
        stored = (part[batch.slots // PAGE, :, batch.slots % PAGE] for part in (cache.keys, cache.values))
        keys, values = (part if part.shape[1] == 1 else part[:, read] for part in stored)
        sizes = [len(part) for rows, _ in batch.chunks() for part in q[rows].split(chunk or len(q))]
        mixed = list(map(partial(_causal, scale=scale, sinks=sinks), *(x.split(sizes) for x in (q, keys, values))))
        return torch.cat(mixed)[..., :value_size]

    def _head_gradient(self, grad: Tensor, weight: Packed, transposed: bool) -> Tensor:
        out = grad.new_zeros(*grad.shape[:2], weight.shape[-2 if transposed else -1])
        for heads, rows, piece in _pieces(weight, grad.device):
            if transposed:
                out[:, heads, rows] = self._backward.head_matmul(grad[:, heads], piece, False)
            else:
                out[:, heads] += self._backward.head_matmul(grad[:, heads, rows], piece, True)
        return out

    def _expert_gradient(self, grad: Tensor, weight: Packed, chosen: Tensor) -> Tensor:
        out, on_host = grad.new_zeros(len(grad), weight.shape[-1]), chosen.cpu()
        for place, piece in weight.pieces():
            for index, expert in enumerate(range(place[0].start, place[0].stop)):
                tokens, slots = (on_host == expert).nonzero().to(grad.device).unbind(1)
                if len(tokens):
                    own = grad[tokens, slots][:, None, place[1]]
                    # A token whose id chooses its experts may have this one twice.
                    out.index_add_(0, tokens, self._head_gradient(own, piece[index], transposed=False)[:, 0])
        return out


def _causal(q: Tensor, keys: Tensor, values: Tensor, scale: float, sinks: Tensor | None) -> Tensor:
    """Causal attention over one whole sequence.

    A sink becomes a token before the first. Its key is zero but for an extra column, where every query has a 1.
    """
    extra = int(sinks is not None)
    size = max(q.shape[2], values.shape[2]) + 8 * extra  # with unequal sizes PyTorch would keep every score
    q, keys, values = (
        functional.pad(x, (0, size - x.shape[2], 0, 0, extra, 0)).expand(-1, q.shape[1], -1) for x in (q, keys, values)
    )
    if sinks is not None:
        q, keys = q.clone(), keys.clone()
        q[..., -1], keys[0, :, -1] = 1, sinks / scale
    q, keys, values = (x.transpose(0, 1)[None] for x in (q, keys, values))
    mixed = functional.scaled_dot_product_attention(q, keys, values, is_causal=True, scale=scale)
    return mixed[0].transpose(0, 1)[extra:]


def _pieces(weight: Packed, device: torch.device) -> Iterator[tuple[slice, slice, Packed]]:
    """A matrix or a stack as small stacks on `device`, each with its matrices and rows."""
    if 0 in weight.shape:
        return
    step = max(1, _MOST_VALUES // weight.shape[-1] // ROW_ALIGNMENT) * ROW_ALIGNMENT  # so that parts stay repacked
    for (*matrices, rows), piece in weight.pieces():
        stack = piece if matrices else piece[None]
        for start in range(0, stack.shape[1], step):
            part = stack[:, start : start + step].to(device)
            own = slice(rows.start + start, rows.start + start + part.shape[1])
            yield matrices[0] if matrices else slice(1), own, part


def _learned(x: Tensor, stack: Tensor, index: Tensor) -> Tensor:
    """Each row of `x` by its matrix of the stack, or zeros where `index` is -1."""
    if len(stack) == 1:
        matrix, held = stack.squeeze(0), (index == 0)[:, None]
        narrows = matrix.shape[0] < matrix.shape[1]  # the mask costs next to nothing on the side of the low rank
        return functional.linear(x, matrix) * held if narrows else functional.linear(x * held, matrix)
    order = index.argsort(stable=True)
    none, *groups = x[order].split((index + 1).bincount(minlength=len(stack) + 1).tolist())
    products = map(functional.linear, groups, stack)
    return torch.cat([none.new_zeros(len(none), stack.shape[1]), *products])[order.argsort()]
