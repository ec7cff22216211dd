"""Products with a few tokens (GEMV, or llama.cpp's MMVQ), where reading the weights is the work.

A thread holds the same few columns of each token's activations, and multiplies them by those of several rows. Its
neighbours take the next columns, and beyond a short row's end further rows.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl
from gguf import GGML_QUANT_SIZES
from torch import Tensor

from models.ops.triton import launch
from models.ops.triton.activations import BLOCK, load_blocks, round_blocks, rounded
from models.ops.triton.fields import floats, plain_runs
from models.ops.triton.formats import FLOATS, PIECE, RUN, TYPES, Format, advance, arguments_of
from models.ops.triton.intrinsics import dp4a
from models.ops.triton.tiles import Tiles
from models.weights.packed import Packed

MOST_WEIGHTS = 3
LONG_ROWS = 2048  # from which on a matrix fills the GPU with the highest tiles


@dataclass(frozen=True)
class MatvecTile:
    tokens: int
    rows: int  # of each thread, in each weight that it reads
    lanes: int  # threads along a row
    threads: int
    is_integer: bool  # activations are rounded to 8 bits
    rounds: bool  # by the product itself


class Matvec:
    """With `is_integer`, quantized weights meet activations in 8 bits. Others always meet them in float32."""

    def __init__(self, tiles: Tiles, is_integer: bool) -> None:
        self._tiles, self._is_integer = tiles, is_integer
        self.token_counts = (1, 2, 5) if is_integer else (1, 2)  # the fewest that reach each tile

    def takes(self, x: Tensor, weights: Sequence[Packed], of_experts: bool) -> bool:
        """Grouping pays only once tokens share matrices, and among many experts a few tokens seldom do."""
        tokens, slots, _ = x.shape
        if not all(each.data.numel() and each.type in TYPES for each in weights):
            return False
        if of_experts:
            return tokens <= 2 or 2 * tokens * slots <= weights[0].shape[0]
        return tokens <= (8 if self._rounds_for(weights) else 2)

    def tile(self, tokens: int, weights: Sequence[Packed], of_experts: bool, gated: bool) -> MatvecTile:
        is_integer, (*stack, height, columns) = self._rounds_for(weights), weights[0].shape
        together = 1 if of_experts or tokens == 1 else 2 if not is_integer else 4 if tokens <= 4 else 8
        is_short = not stack and height < LONG_ROWS and together == 1
        threads = 64 if is_integer and not is_short else 128
        places, choices = triton.cdiv(columns, BLOCK if is_integer else RUN), [threads >> n for n in range(4)]
        lanes = next((n for n in choices if places >= 0.85 * n * triton.cdiv(places, n)), choices[-1])
        rows = 2 if is_short or not is_integer else 8 if together == 1 else 4
        # Every program would repeat the rounding. That beats one more launch, unless it has few bytes to read.
        block, size = GGML_QUANT_SIZES[weights[0].type]
        rounds = is_integer and tokens == 1 and not of_experts and 2 * size >= block
        return MatvecTile(together, rows // 2 if gated else rows, lanes, threads, is_integer, rounds)

    def _rounds_for(self, weights: Sequence[Packed]) -> bool:
        return self._is_integer and not any(weight.type in FLOATS for weight in weights)

    def __call__(
        self,
        x: Tensor,
        weights: Sequence[Packed],
        biases: Sequence[Tensor | None],
        chosen: Tensor | None = None,
        first: int = 0,
        gated: bool = False,
    ) -> list[Tensor]:
        """[T, S, K] by each [N, K] or [X, N, K] -> [T, S, N]. Slot s takes matrix s, or else `chosen` [T, S] - `first`.

        If `gated`, the one result is SwiGLU of the two products.
        """
        (tokens, slots, _), tiles = x.shape, self._tiles
        tile = self.tile(tokens, weights, chosen is not None, gated)
        outs = [x.new_empty(tokens, slots, weight.shape[-2]) for weight in weights[: 1 if gated else None]]
        height = tile.rows * tile.threads // tile.lanes
        grid = sum(triton.cdiv(out.shape[2], height) for out in outs), slots, triton.cdiv(tokens, tile.tokens)
        x = rounded(x, tile.tokens) if tile.is_integer and not tile.rounds else x
        described: list[tuple[Any, ...]] = [
            (*arguments_of(weight), bias) for weight, bias in zip(weights, biases, strict=True)
        ]
        described += [(None,) * 5] * (MOST_WEIGHTS - len(weights))
        launch.run(
            _matvec,
            grid,
            *(x, x.stride()[:2], tuple(outs), *(part for each in described for part in each)),
            *(chosen, first, slots if chosen is None else weights[0].shape[0], tokens, tile),
            **tiles.options(tile.threads // tiles.gpu.warp_size, 1),
        )
        return outs


# In a tuple, each weight's height and alignment would be part of what is compiled.
_OF_WEIGHTS = [f"{name}{n}" for n in range(MOST_WEIGHTS) for name in (*PIECE, "bias")]


@triton.jit(do_not_specialize=[*_OF_WEIGHTS, "chosen", "first", "count", "tokens"])
def _matvec(
    x: tl.tensor,
    x_strides: tl.tuple,
    outs: tl.tuple,
    data0: tl.tensor,
    matrix_stride0: tl.tensor,
    height0: tl.tensor,
    form0: Format,
    bias0: tl.tensor,
    data1: tl.tensor,
    matrix_stride1: tl.tensor,
    height1: tl.tensor,
    form1: Format,
    bias1: tl.tensor,
    data2: tl.tensor,
    matrix_stride2: tl.tensor,
    height2: tl.tensor,
    form2: Format,
    bias2: tl.tensor,
    chosen: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    tokens: tl.tensor,
    tile: tl.constexpr,
) -> None:
    HEIGHT: tl.constexpr = tile.rows * tile.threads // tile.lanes
    first_row, slot, group = tl.program_id(0) * HEIGHT, tl.program_id(1), tl.program_id(2)
    matrix = slot if chosen is None else tl.load(chosen + group * tl.num_programs(1) + slot) - first
    x += group.to(tl.int64) * x_strides[0] + slot.to(tl.int64) * x_strides[1]
    work = x, x_strides[0], tl.where((matrix >= 0) & (matrix < count), form0.columns, 0)

    # Triton lets a format be an argument, but no part of a variable.
    if len(outs) == 1 and data1 is not None:
        gates, ups = advance(data0, matrix, matrix_stride0, form0), advance(data1, matrix, matrix_stride1, form1)
        gate, up = _products(*work, (gates, ups), (form0, form1), first_row, height0, tile).split()
        gate, up = _biased(gate, bias0, first_row, height0), _biased(up, bias1, first_row, height0)
        _store(gate / (1 + tl.exp(-gate)) * up, outs[0], first_row, height0, tokens)
    else:
        for n in tl.static_range(len(outs)):
            height, stride = (height0, height1, height2)[n], (matrix_stride0, matrix_stride1, matrix_stride2)[n]
            if len(outs) == 1 or (first_row >= 0) & (first_row < height):
                data = advance((data0, data1, data2)[n], matrix, stride, (form0, form1, form2)[n])
                sums = _products(*work, (data,), ((form0, form1, form2)[n],), first_row, height, tile)
                sums = _biased(sums.reshape(HEIGHT, tile.tokens), (bias0, bias1, bias2)[n], first_row, height)
                _store(sums, outs[n], first_row, height, tokens)
            first_row -= (height + HEIGHT - 1) // HEIGHT * HEIGHT


@triton.jit
def _biased(sums: tl.tensor, bias: tl.tensor, first_row: tl.tensor, height: tl.tensor) -> tl.tensor:
    rows = first_row + tl.arange(0, sums.shape[0])[:, None]
    return sums if bias is None else sums + tl.load(bias + rows, rows < height)


@triton.jit
def _store(sums: tl.tensor, out: tl.tensor, first_row: tl.tensor, height: tl.tensor, tokens: tl.tensor) -> None:
    rows, own = first_row + tl.arange(0, sums.shape[0])[:, None], tl.program_id(2) + tl.arange(0, sums.shape[1])
    pairs = (own * tl.num_programs(1) + tl.program_id(1)).to(tl.int64)
    tl.store(out + pairs[None, :] * height + rows, sums, (rows < height) & (own < tokens)[None, :])


@triton.jit
def _products(
    x: tl.tensor,
    x_stride: tl.tensor,
    columns: tl.tensor,
    matrices: tl.tuple,
    forms: tl.tuple,
    first_row: tl.tensor,
    height: tl.tensor,
    tile: tl.constexpr,
) -> tl.tensor:
    """[rows, tokens, matrices]. What lies past a matrix's edge repeats the edge, and meets zeros in `x`."""
    COUNT: tl.constexpr = len(matrices)
    ROWS: tl.constexpr = tile.rows
    TOKENS: tl.constexpr = tile.tokens
    LANES: tl.constexpr = tile.lanes
    GROUPS: tl.constexpr = tile.threads // LANES
    RUNS: tl.constexpr = 2 if tile.is_integer else 1
    threads = tl.arange(0, tile.threads)
    lane, own_rows = threads % LANES, first_row + threads // LANES * ROWS
    sums = (tl.full(threads.shape, 0.0, tl.float32),) * (ROWS * TOKENS * COUNT)
    for step in range(0, (columns + 16 * RUNS * LANES - 1) // (16 * RUNS * LANES)):
        # Weights come first, so that their loads are under way during rounding.
        place, runs, added = step * LANES + lane, (), ()
        for row in tl.static_range(ROWS):
            for n in tl.static_range(COUNT):
                start = advance(matrices[n], tl.minimum(own_rows + row, height - 1), forms[n].row_stride, forms[n])
                runs += (_runs(start, forms[n], place, lane, LANES, RUNS),)
        if tile.rounds:
            inputs = (round_blocks(x, place, columns),)
        elif tile.is_integer:
            inputs = load_blocks(x, place, TOKENS)
        else:
            inputs = ()
            for token in tl.static_range(TOKENS):
                inputs += (plain_runs((x + token * x_stride)[None], place, forms[0].columns),)
        for n in tl.static_range(len(sums)):
            weight, block = runs[n // (TOKENS * COUNT) * COUNT + n % COUNT], inputs[n // COUNT % TOKENS]
            added += (sums[n] + (_integer_term(weight, block) if tile.is_integer else _float_term(weight[0], block)),)
        sums = added
    # Splitting the lanes moves the sums through shared memory, which costs less than shuffling each of them.
    low, high = _joined(sums).reshape(GROUPS, LANES // 2, 2, len(sums)).permute(0, 1, 3, 2).split()
    return tl.sum(low + high, 1).reshape(GROUPS * ROWS, TOKENS, COUNT)


@triton.jit
def _runs(
    row: tl.tensor, form: Format, place: tl.tensor, lane: tl.tensor, LANES: tl.constexpr, RUNS: tl.constexpr
) -> tl.tuple:
    """A thread's runs, unpacked. They lie in one block, so the compiler merges the loads and scales that they share."""
    if form.block_runs == 0:
        return ((plain_runs(row.to(tl.pointer_type(form.unpack)), place, form.columns),),)
    else:
        IN_BLOCK: tl.constexpr = form.block_runs // RUNS
        inner = (lane if LANES >= IN_BLOCK else place) & IN_BLOCK - 1  # the same in each step, if it can be
        block = row + tl.minimum(place // IN_BLOCK, form.columns // (16 * form.block_runs) - 1) * form.block_bytes
        runs = ()
        for n in tl.static_range(RUNS):
            runs += (form.unpack(block, inner * RUNS | n, form.table),)
        return runs


@triton.jit
def _integer_term(runs: tl.tuple, block: tl.tuple) -> tl.tensor:
    term = -0.0
    for n in tl.static_range(2):
        term += runs[n][2] * dp4a(runs[n][0], block[n], -runs[n][1] * block[3 + n]).to(tl.float32)
        if len(runs[n]) == 4:
            term += runs[n][3] * block[3 + n].to(tl.float32)
    return term * block[2]


@triton.jit
def _float_term(run: tl.tuple, inputs: tl.tensor) -> tl.tensor:
    if len(run) == 1:
        return tl.sum(run[0] * inputs, 1)
    else:
        term = run[2] * tl.sum(floats(run[0], run[1]) * inputs, 1)
        if len(run) == 4:
            term += run[3] * tl.sum(inputs, 1)
        return term


@triton.jit
def _joined(parts: tl.tuple) -> tl.tensor:
    """A power of two of tensors, in their order along new last axes."""
    if len(parts) == 1:
        return parts[0]
    else:
        pairs = ()
        for n in tl.static_range(len(parts) // 2):
            pairs += (tl.join(parts[n], parts[n + len(parts) // 2]),)
        return _joined(pairs)
