"""Split-KV: a softmax whose keys are split among programs, and the kernel that merges their partial results.

The first split of a query writes to the query's own row of the result, so a query with one split needs no merge.
Its other splits write to consecutive spare rows, after the result.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from models.ops.triton import launch

LOG2_E = tl.constexpr(1.4426950408889634)
LOWEST = tl.constexpr(-1e38)  # a finite first peak, so that a split with nothing in sight gives no NaN
_MERGERS, _QUERIES = 1024, 64  # programs, unless each would have more queries than this
_SPLITS, _COLUMNS = 32, 128  # that a program loads at a time


class Partials:
    def __init__(self, q: Tensor, size: int, spare_rows: int) -> None:
        tokens, heads, _ = q.shape
        rows = q.new_empty(tokens * heads + spare_rows, size)
        self.result = rows[: tokens * heads].view(tokens, heads, size)
        # Each row's normalized values and the log2 of its softmax's denominator; each query's spare rows.
        self.tensors = rows, q.new_empty(len(rows)), q.new_empty(tokens * heads, 2, dtype=torch.int32)

    def merge(self) -> None:
        tokens, heads, size = self.result.shape
        grid = max(min(tokens * heads, _MERGERS), triton.cdiv(tokens * heads, _QUERIES)), triton.cdiv(size, _COLUMNS)
        launch.run(_merge, grid, self.tensors, tokens * heads, size, QUERIES=_QUERIES, SPLITS=_SPLITS, COLUMNS=_COLUMNS)


@triton.jit
def claim_rows(
    partials: tl.tuple, own: tl.tensor, real: tl.tensor, spare: tl.tensor, split: tl.tensor, splits: tl.tensor
) -> tl.tensor:
    """This split's rows, or -1, for queries with the rows `own` whose other splits have those from `spare` on."""
    rows = tl.where(split == 0, own, spare + split - 1)
    is_first = real & (rows == own)  # a branch here would make sm_75 spill
    tl.store(partials[2] + 2 * own, spare, is_first)
    tl.store(partials[2] + 2 * own + 1, splits - 1, is_first)
    return tl.where(real, rows, -1)


@triton.jit
def store_split(
    partials: tl.tuple, rows: tl.tensor, peak: tl.tensor, mass: tl.tensor, mixed: tl.tensor, SIZE: tl.constexpr
) -> None:
    mass = tl.maximum(mass, 1.0)  # which changes only that of a query that saw nothing
    rows, columns = rows.to(tl.int64), tl.arange(0, mixed.shape[1])[None, :]
    inside = (rows >= 0)[:, None] & (columns < SIZE)
    tl.store(partials[0] + rows[:, None] * SIZE + columns, mixed * (1 / mass)[:, None], inside)
    tl.store(partials[1] + rows, peak + tl.log2(mass), rows >= 0)


@triton.jit(do_not_specialize=["n_queries"])
def _merge(
    partials: tl.tuple,
    n_queries: tl.tensor,
    size: tl.tensor,
    QUERIES: tl.constexpr,
    SPLITS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Most queries of a prompt have one split. Those with more are neighbours, so they go to different programs."""
    values, masses, spares = partials
    queries = tl.program_id(0) + tl.arange(0, QUERIES) * tl.num_programs(0)
    waiting = tl.where(tl.load(spares + 2 * queries + 1, queries < n_queries, 0) > 0, queries, -1)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    own = tl.max(waiting)
    while own >= 0:
        first, count = tl.load(spares + 2 * own), tl.load(spares + 2 * own + 1)
        peak, mass = tl.full((), LOWEST, tl.float32), 0.0
        mixed = tl.full((1, COLUMNS), 0.0, tl.float32)
        for start in range(0, count + 1, SPLITS):
            split = start + tl.arange(0, SPLITS)[:, None]
            rows = tl.where(split == 0, own, first + split - 1).to(tl.int64)
            logs = tl.load(masses + rows, split <= count, -float("inf"))
            terms = tl.load(values + rows * size + columns, (split <= count) & (columns < size), 0.0)
            new_peak = tl.maximum(peak, tl.max(logs))
            weights, fade = tl.exp2(logs - new_peak), tl.exp2(peak - new_peak)
            peak, mass = new_peak, mass * fade + tl.sum(weights)
            mixed = mixed * fade + tl.sum(terms * weights, 0, keep_dims=True)
        tl.debug_barrier()  # the result replaces the first split
        tl.store(values + own.to(tl.int64) * size + columns, mixed / mass, columns < size)
        own = tl.max(tl.where(waiting < own, waiting, -1))
