"""Kernels that pass over weights once for each token, in float32: the matrix-vector product, and embedding."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from models.kernels.triton import launch
from models.kernels.triton.fields import plain_runs
from models.kernels.triton.formats import FLOATS, RUN, Matrices, load_runs, load_tile
from models.weights.packed import Packed

_THREADS = 128


def matvec(x: Tensor, weight: Packed, bias: Tensor | None, chosen: Tensor | None, first: int) -> Tensor:
    """[T, S, K] by [X, N, K] -> [T, S, N]. Slot s of a token takes matrix s, or else `chosen` [T, S] - `first`."""
    (tokens, slots, columns), (count, rows, _) = x.shape, weight.shape
    runs = min(max(triton.next_power_of_2(triton.cdiv(columns, RUN)), 8), _THREADS)
    # A thread reuses its run of x for several rows. Fewer where they would overflow its registers or idle the card.
    each = 2 if weight.type in FLOATS else 4
    if runs == _THREADS and slots * rows < each * launch.PROGRAMS:
        each //= 2
    tile_rows = each * _THREADS // runs
    out = x.new_empty(tokens, slots, rows)
    grid = (tokens * slots * triton.cdiv(rows, tile_rows),)
    arguments = x, x.stride()[:2], Matrices.of(weight), bias, chosen, first, count, out, tokens * slots, slots
    launch.run(_matvec, grid, *arguments, ROWS=tile_rows, RUNS=runs, num_warps=_THREADS // 32)
    return out


@triton.jit(do_not_specialize=["first", "count", "pairs", "slots"])
def _matvec(
    x: tl.tensor,
    x_strides: tl.tuple,
    weight: Matrices,
    bias: tl.tensor,
    chosen: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    out: tl.tensor,
    pairs: tl.tensor,
    slots: tl.tensor,
    ROWS: tl.constexpr,
    RUNS: tl.constexpr,
) -> None:
    # Programs that start together take the same rows, so a second token finds them in the L2 cache.
    pair = (tl.program_id(0) % pairs).to(tl.int64)
    rows = tl.program_id(0) // pairs * ROWS + tl.arange(0, ROWS)
    matrix = pair % slots if chosen is None else tl.load(chosen + pair) - first
    x += pair // slots * x_strides[0] + pair % slots * x_strides[1]

    sums = tl.zeros((ROWS, RUNS), tl.float32)
    end = tl.where((matrix >= 0) & (matrix < count), (weight.columns + 15) // 16, 0)
    for run in range(0, end, RUNS):
        values, scale, offset = load_runs(weight, matrix, rows, run, RUNS)
        inputs = plain_runs(x[None, None], run + tl.arange(0, RUNS)[None, :], weight.columns)
        sums += scale * tl.sum(values * inputs, 2)
        if offset is not None:
            sums += offset * tl.sum(inputs, 2)
    result = tl.sum(sums, 1)
    if bias is not None:
        result += tl.load(bias + rows, rows < weight.rows)
    tl.store(out + pair * weight.rows + rows, result, rows < weight.rows)


def embed(tokens: Tensor, table: Packed, first: int) -> Tensor:
    width = table.shape[1]
    out = torch.empty(len(tokens), width, dtype=torch.float32, device=tokens.device)
    grid = len(tokens), triton.cdiv(width, RUN * _THREADS)
    launch.run(_embed, grid, tokens.contiguous(), Matrices.of(table), first, out, RUNS=_THREADS)
    return out


@triton.jit(do_not_specialize=["tokens", "first"])
def _embed(tokens: tl.tensor, table: Matrices, first: tl.tensor, out: tl.tensor, RUNS: tl.constexpr) -> None:
    token, run = tl.program_id(0).to(tl.int64), tl.program_id(1) * RUNS
    row = tl.load(tokens + token) - first
    values = tl.zeros((1, 16 * RUNS), tl.float32)
    if (row >= 0) & (row < table.rows):
        values = load_tile(table, tl.full((), 0, tl.int32), row[None], run, RUNS)
    columns = run * 16 + tl.arange(0, 16 * RUNS)[None, :]
    tl.store(out + token * table.columns + columns, values, columns < table.columns)
