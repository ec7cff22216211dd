"""The tensor-core product (GEMM), for plain weights, heads and experts alike.

A pair is one slot of one token, numbered token * slots + slot. A program multiplies a tile of pairs that share a
matrix by some of that matrix's rows, which makes a block of the result. Where blocks are too few to fill the GPU,
several programs split a block's sum over K (split-K).
"""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from models.ops.triton import launch
from models.ops.triton.experts import group_by_expert
from models.ops.triton.formats import PIECE, Format, advance, arguments_of, load_tile
from models.ops.triton.fragments import load_fragments, prefetch
from models.ops.triton.operands import to_operand
from models.ops.triton.tiles import PROGRAMS, Tiles
from models.weights.packed import Packed


class Groups(NamedTuple):
    """Pairs by expert, for every product that takes `chosen` of the experts from `first` on."""

    members: Tensor
    chosen: Tensor
    first: int

    @classmethod
    def of(cls, chosen: Tensor, first: int, count: int, tiles: Tiles) -> "Groups":
        chosen, tile = chosen.contiguous(), tiles.matmul_for(chosen.numel(), count)
        return cls(group_by_expert(chosen, first, count, tile.pairs), chosen, first)


def matmul(
    x: Tensor,
    weights: Sequence[Packed],
    biases: Sequence[Tensor | None],
    tiles: Tiles,
    groups: Groups | None = None,
    transposed: bool = False,
) -> list[Tensor]:
    """As `Matvec`, with operands of the tiles' dtype, and by [X, K, N] if `transposed`."""
    (tokens, slots, _), outs = x.shape, []
    in_fragments = tiles.dtype != torch.float32 and not transposed
    operands = cache(lambda depth: to_operand(x, tiles.dtype, depth, in_fragments))
    for weight, bias in zip(weights, biases, strict=True):
        count, outputs = weight.shape[0] if weight.data.ndim == 3 else 1, weight.shape[-1 if transposed else -2]
        tile = tiles.fitted(tiles.matmul_for(tokens * slots, count), weight.type, transposed)
        operand, units = operands(tile.depth)
        bands, splits, partial_sums, arrivals = triton.cdiv(outputs, tile.outputs), 1, None, None
        if groups is None:
            tiled, layers, out = triton.cdiv(tokens, tile.pairs), slots, x.new_empty(tokens, slots, outputs)
        else:  # no program visits the pairs of other ranks' experts
            tiled, layers, out = len(groups.members), 1, x.new_zeros(tokens, slots, outputs)
        if groups is None and not transposed:
            splits = tiles.splits(tile, blocks := tiled * bands * layers, operand.shape[2] // tile.depth)
            partial_sums = out.new_empty(blocks * splits if splits > 1 else 1, tile.pairs, tile.outputs)
            arrivals = _arrivals(tiles, out.device)
        launch.run(
            _matmul,
            (tiled, bands, layers * splits),
            *(operand, operand.stride()[:2], units, *arguments_of(weight), bias, *(groups or (None, None, 0))),
            *(partial_sums, arrivals, out, tokens, slots, splits),
            PAIRS=tile.pairs,
            OUTPUTS=tile.outputs,
            DEPTH=tile.depth,
            WARPS=tile.warps if in_fragments else 0,
            PREFETCH=in_fragments and tile.stages == 1,
            TRANSPOSED=transposed,
            **tiles.options(tile.warps, tile.stages, tile.resident),
        )
        outs.append(out)
    return outs


@cache
def _arrivals(owner: Tiles, device: torch.device) -> Tensor:
    """How many splits of each block are done: zeros between launches. Back ends may overlap, so each has its own."""
    return torch.zeros(PROGRAMS, dtype=torch.int32, device=device)


@triton.jit(do_not_specialize=[*PIECE, "bias", "chosen", "first", "tokens", "slots", "splits"])
def _matmul(
    x: tl.tensor,
    x_strides: tl.tuple,
    units: tl.tensor,
    data: tl.tensor,
    matrix_stride: tl.int64,
    height: tl.tensor,
    form: Format,
    bias: tl.tensor,
    members: tl.tensor,
    chosen: tl.tensor,
    first: tl.tensor,
    partial_sums: tl.tensor,
    arrivals: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    slots: tl.tensor,
    splits: tl.tensor,
    PAIRS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    WARPS: tl.constexpr,  # 0 unless the operands are in the order of fragments
    PREFETCH: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> None:
    tile, start, places = tl.program_id(0), tl.program_id(1) * OUTPUTS, tl.arange(0, PAIRS)
    width, depth = (form.columns, height) if TRANSPOSED else (height, form.columns)
    split, splits = (0, 1) if arrivals is None else (tl.program_id(2) % splits, splits)
    # The unused places of a tile repeat another pair and store nothing, which keeps masks out of the loop.
    if members is None:
        matrix, held = tl.program_id(2) // splits, tokens - tile * PAIRS
        leader, pairs, used = tile * PAIRS * slots + matrix, places * slots, places < held
        x += (tile * PAIRS).to(tl.int64) * x_strides[0] + matrix.to(tl.int64) * x_strides[1]
        x += tl.minimum(places, held - 1) * x_strides[0]
    else:
        leader = tl.load(members + tile * PAIRS)
        if leader < 0:
            return
        matrix, pairs = tl.load(chosen + leader) - first, tl.load(members + tile * PAIRS + places)
        own, pairs, used = tl.maximum(pairs, 0).to(tl.uint32), pairs - leader, pairs >= 0
        token = own // slots.to(tl.uint32)
        x += token.to(tl.int64) * x_strides[0] + (own - token * slots).to(tl.int64) * x_strides[1]

    data, steps = advance(data, matrix, matrix_stride, form), (depth + DEPTH - 1) // DEPTH
    # Weights are the left operand, the one that Hopper's tensor cores can take from registers.
    sums = tl.full((OUTPUTS, PAIRS), 0.0, tl.float32)
    begin, end = split * steps // splits, (split + 1) * steps // splits
    tl.assume(begin < end)  # or ptxas makes each wgmma wait for the one before
    for step in range(begin, end):
        if PREFETCH:
            prefetch(data, height, form, start, step + 1, OUTPUTS, DEPTH, WARPS)
        right = tl.load(x[None, :] + (step * DEPTH + tl.arange(0, DEPTH))[:, None])
        if WARPS:
            left = load_fragments(data, height, form, start, step, OUTPUTS, DEPTH, WARPS, right.dtype)
        elif TRANSPOSED:
            left = load_tile(data, height, form, step * DEPTH, start // 16, DEPTH, OUTPUTS // 16).T
        else:
            left = load_tile(data, height, form, start, step * (DEPTH // 16), OUTPUTS, DEPTH // 16)
        sums = tl.dot(left.to(right.dtype), right, sums, input_precision="ieee")

    is_whole = True
    if arrivals is not None:
        sums, is_whole = _add_splits(sums, used, partial_sums, arrivals, matrix, split, splits)
    if is_whole:
        outputs = start + tl.arange(0, OUTPUTS)
        if units is not None:
            sums *= tl.load(units + leader + pairs, used)[None, :]
        if bias is not None:
            sums += tl.load(bias + outputs, outputs < width)[:, None]
        at = out + leader.to(tl.int64) * width + outputs
        tl.store(at[:, None] + pairs.to(tl.int64)[None, :] * width, sums, used[None, :] & (outputs < width)[:, None])


@triton.jit
def _add_splits(
    sums: tl.tensor,
    used: tl.tensor,
    partial_sums: tl.tensor,
    arrivals: tl.tensor,
    slot: tl.tensor,
    split: tl.tensor,
    splits: tl.tensor,
) -> tl.tuple:
    """The sum of a block's splits, and whether this program has it: the last to arrive, which adds them in order."""
    is_last = splits == 1
    if splits > 1:
        block = (slot * tl.num_programs(1) + tl.program_id(1)) * tl.num_programs(0) + tl.program_id(0)
        parts = partial_sums + block * splits * sums.numel
        parts += tl.arange(0, sums.shape[1])[None, :] * sums.shape[0] + tl.arange(0, sums.shape[0])[:, None]
        tl.store(parts + split * sums.numel, sums, used[None, :])
        tl.debug_barrier()  # so that one thread can release what all have stored
        is_last = tl.atomic_add(arrivals + block, 1, sem="acq_rel", scope="gpu") == splits - 1
        if is_last:
            tl.store(arrivals + block, 0)
            sums = _total(parts, splits, used)
    return sums, is_last


@triton.jit
def _total(parts: tl.tensor, count: tl.tensor, used: tl.tensor) -> tl.tensor:
    """Of `count` tiles that follow each other. They are read past the L1 cache, and several at once."""
    AT_ONCE: tl.constexpr = 4 if parts.numel <= 4096 else 1
    total, counts = tl.full(parts.shape, 0.0, tl.float32), tl.where(used, count, 0)[None, :]
    for first in range(0, count, AT_ONCE):
        for n in tl.static_range(AT_ONCE):
            total += tl.load(parts + (first + n) * parts.numel, first + n < counts, 0.0, cache_modifier=".cg")
    return total
