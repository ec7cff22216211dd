"""Paged causal attention with an online softmax, as in FlashAttention, and split-KV, as in Flash-Decoding.

A query is one token's head. The queries of a sequence that read the same cache head are taken in tiles, so a tile of
keys is loaded once for a whole group of heads. The step's total work sets a span of keys, and a longer context is split
among programs. They work that out themselves, so the grid depends only on shapes.
"""

import sys

import triton
import triton.language as tl
from torch import Tensor

from models.batch import Batch
from models.ops.triton import launch
from models.ops.triton.operands import float16_unit
from models.ops.triton.pages import load_cached, load_columns, paged
from models.ops.triton.splits import LOG2_E, LOWEST, Partials, claim_rows, store_split
from models.ops.triton.tiles import PROGRAMS, Tiles
from models.state.paged import PAGE, LayerCache, parts_of

_UNIT = tl.constexpr(128)  # keys, in which work is counted
_SEARCHED = tl.constexpr(128)  # sequences at a time


def attention(
    q: Tensor,
    cache: LayerCache,
    batch: Batch,
    scale: float,
    group: int,
    offset: int,
    window: int | None,  # or minus a chunk's size
    sinks: Tensor | None,
    tiles: Tiles,
) -> Tensor:
    (keys, key_scales, block), (values, value_scales, _) = parts_of(cache.keys), parts_of(cache.values)
    (tokens, heads, key_size), cache_heads, value_size = q.shape, keys.shape[1], values.shape[3]
    if not heads or not value_size:
        return q.new_empty(tokens, heads, value_size)
    tile = tiles.attention(key_size, batch.is_decode, key_scales is not None)
    if batch.is_decode:
        tile = tile._replace(queries=min(tile.queries, max(16, triton.next_power_of_2(group))))
    query_tiles = tokens * group // tile.queries + batch.n_sequences  # at most
    least_span = triton.cdiv(4 * tile.queries, _UNIT.value)  # or partial results would outweigh the keys
    programs = PROGRAMS if batch.is_decode else PROGRAMS // 2  # a prompt's tiles take more of a multiprocessor
    shares = triton.cdiv(programs, cache_heads)
    longest = min(len(batch.pages) * PAGE, abs(window) + tile.queries if window else sys.maxsize)
    spares = min(shares - 1, query_tiles * (longest // (least_span * _UNIT.value)))
    partials = Partials(q, value_size, spares * cache_heads * tile.queries)

    # Tiles are powers of two. In two parts, keys of 80, 192 or 576 need no padding.
    front = max(16, triton.next_power_of_2(key_size + 1) // 2)
    back = max(16, triton.next_power_of_2(key_size - front)) if key_size > front else 0
    values_in_keys = values.data_ptr() == keys.data_ptr() and values.stride() == keys.stride()
    launch.run(
        _attend,
        (query_tiles + spares, cache_heads),
        *(q, q.stride()[:2], *map(paged, (keys, key_scales, values, value_scales)), partials.tensors),
        *(batch.positions, batch.starts, batch.page_starts, batch.pages, batch.n_sequences, tokens, shares),
        *(heads, group, offset, float(scale), window, sinks),
        LEAST_SPAN=least_span,
        KEY_SIZE=key_size,
        FRONT=front,
        BACK=back,
        VALUE_SIZE=value_size,
        VALUES=max(16, triton.next_power_of_2(value_size)),
        VALUES_ARE_FRONT=values_in_keys and value_size == front < key_size,
        QUERIES=tile.queries,
        KEYS=tile.keys,
        PAGE=PAGE,
        BLOCK=block,
        DTYPE=launch.DTYPES[tiles.dtype],
        **tiles.options(tile.warps, tile.stages),
    )
    partials.merge()  # even with no spares, or the start-up check's short windows would not compile it
    return partials.result


@triton.jit
def _first_seen(position: tl.tensor, window: tl.tensor) -> tl.tensor:
    first = 0
    if window is not None:
        first = tl.maximum(position - tl.where(window < 0, position % tl.abs(window), window - 1), 0)
    return first


@triton.jit
def _work_of(first: tl.tensor, step: tl.tuple, window: tl.tensor, QUERIES: tl.constexpr) -> tl.tuple:
    """Of the sequences from `first`: how many tiles of queries each has, and the most units that one of those sees."""
    positions, starts, sequences, group = step
    each = first + tl.arange(0, _SEARCHED)
    start = tl.load(starts + each, each < sequences, 0)
    count = tl.load(starts + each + 1, each < sequences, 0) - start
    position = tl.load(positions + start, count > 0, 0)
    seen = position + count - _first_seen(position, window)
    if window is not None:
        seen = tl.minimum(seen, tl.abs(window) + QUERIES)
    return (count * group + QUERIES - 1) // QUERIES, (seen + _UNIT - 1) // _UNIT


@triton.jit
def _find_work(
    step: tl.tuple, window: tl.tensor, shares: tl.tensor, QUERIES: tl.constexpr, LEAST_SPAN: tl.constexpr
) -> tl.tuple:
    """Programs go to the sequences in order, one for each split of each tile.

    A span is at least 1 / `shares` of the work, so fewer than `shares` splits are not the first of their tile: spares.
    Gives this program's sequence, its place among that one's programs, its splits, and the spares of earlier sequences.
    """
    total = 0
    for first in range(0, step[2], _SEARCHED):
        tiles, units = _work_of(first, step, window, QUERIES)
        total += tl.sum(tiles * units)
    span = tl.maximum((total + shares - 1) // shares, LEAST_SPAN)

    sequence, place, own_splits, spares, passed = 0, tl.program_id(0), 0, 0, 0
    for first in range(0, step[2], _SEARCHED):
        tiles, units = _work_of(first, step, window, QUERIES)
        splits = (units + span - 1) // span
        programs = tiles * splits
        ends = passed + tl.cumsum(programs, 0)
        earlier = ends <= tl.program_id(0)
        sequence += tl.sum(earlier.to(tl.int32))
        place -= tl.sum(tl.where(earlier, programs, 0))
        spares += tl.sum(tl.where(earlier, programs - tiles, 0))
        own_splits += tl.sum(tl.where(~earlier & (ends - programs <= tl.program_id(0)), splits, 0))
        passed += tl.sum(programs)
    return sequence, place, own_splits, spares


# Where the views of a batch lie in its buffer, and so their alignment, changes with the number of tokens.
_OF_THE_STEP = ["positions", "starts", "page_starts", "pages", "sequences", "tokens", "shares"]


@triton.jit(do_not_specialize=[*_OF_THE_STEP, "heads", "group", "offset", "sinks"])
def _attend(
    q: tl.tensor,
    q_strides: tl.tuple,
    keys: tl.tuple,
    key_scales: tl.tuple,
    values: tl.tuple,
    value_scales: tl.tuple,
    partials: tl.tuple,
    positions: tl.tensor,
    starts: tl.tensor,
    page_starts: tl.tensor,
    pages: tl.tensor,
    sequences: tl.tensor,
    tokens: tl.tensor,
    shares: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    offset: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    sinks: tl.tensor,
    LEAST_SPAN: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    FRONT: tl.constexpr,
    BACK: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    VALUES: tl.constexpr,
    VALUES_ARE_FRONT: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK: tl.constexpr,
    DTYPE: tl.constexpr,
) -> None:
    step, cache_head = (positions, starts, sequences, group), tl.program_id(1)
    sequence, index, splits, spares = _find_work(step, window, shares, QUERIES, LEAST_SPAN)
    if splits == 0:
        return
    first_token = tl.load(starts + sequence)
    count, position = tl.load(starts + sequence + 1) - first_token, tl.load(positions + first_token)
    tiles = (count * group + QUERIES - 1) // QUERIES
    split, tile = index // tiles, tiles - 1 - index % tiles  # a prompt's last tile sees the most, so it starts first
    length = position + tl.minimum((tile * QUERIES + QUERIES - 1) // group + 1, count)
    earliest = _first_seen(position + tile * QUERIES // group, window)  # the pages before may be another sequence's
    span = ((length - earliest - 1) // (splits * KEYS) + 1) * KEYS
    begin = earliest + split * span
    end = tl.minimum(begin + span, length)

    queries = tile * QUERIES + tl.arange(0, QUERIES)
    token, head = queries // group, cache_head * group + queries % group - offset
    real = (token < count) & (head >= 0) & (head < heads)
    spare = tokens * heads + spares * tl.num_programs(1) * QUERIES
    spare += (cache_head * tiles * QUERIES + queries) * (splits - 1)
    rows = claim_rows(partials, (first_token + token) * heads + head, real, spare, split, splits)
    q += (first_token + token).to(tl.int64) * q_strides[0] + head.to(tl.int64) * q_strides[1]
    front = load_columns(q, real, 0, FRONT, KEY_SIZE)
    back = load_columns(q, real, FRONT, BACK, KEY_SIZE) if BACK else front
    unit = tl.full((QUERIES, 1), 1.0, tl.float32)
    if tl.float16 == DTYPE:
        unit = float16_unit(tl.maximum(tl.max(tl.abs(front), 1), tl.max(tl.abs(back), 1)))[:, None]
    front, back = (front * (1 / unit)).to(DTYPE), (back * (1 / unit)).to(DTYPE)
    to_log2 = unit * (scale * LOG2_E)

    pages += tl.load(page_starts + sequence)
    peak = tl.full((QUERIES,), LOWEST, tl.float32)
    mass = tl.full((QUERIES,), 0.0, tl.float32)
    if sinks is not None:  # a score before all others, with a weight and no value
        peak = tl.where(split == 0, tl.load(sinks + head, real, 0.0) * LOG2_E, peak)
        mass = tl.where(split == 0, 1.0, mass)
    mixed = tl.full((QUERIES, VALUES), 0.0, tl.float32)
    for start in range(begin, end, KEYS):
        places = start + tl.arange(0, KEYS)
        written = places < end  # other slots may hold NaN, which a weight of 0 would not hide
        page, slot = tl.load(pages + places // PAGE, written, 0).to(tl.int64), places % PAGE
        place = page, cache_head.to(tl.int64), slot
        key_front = load_cached(keys, key_scales, place, written, 0, FRONT, KEY_SIZE, BLOCK, DTYPE)
        scores = tl.dot(front, key_front.T, input_precision="ieee")
        if BACK:
            key_back = load_cached(keys, key_scales, place, written, FRONT, BACK, KEY_SIZE, BLOCK, DTYPE)
            scores = tl.dot(back, key_back.T, scores, input_precision="ieee")
        # A split ends at the end of a tile of keys, or else after the last query.
        seen = tl.arange(0, KEYS)[None, :] <= (position + token - start)[:, None]
        if window is not None:
            seen &= places[None, :] >= _first_seen(position + token, window)[:, None]
        scores = tl.where(seen, scores * to_log2, -float("inf"))

        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        peak, mass = new_peak, mass * fade + tl.sum(weights, 1)
        if VALUES_ARE_FRONT:
            terms = key_front
        else:
            terms = load_cached(values, value_scales, place, written, 0, VALUES, VALUE_SIZE, BLOCK, DTYPE)
        mixed = tl.dot(weights.to(DTYPE), terms, mixed * fade[:, None], input_precision="ieee")
    store_split(partials, rows, peak, mass, mixed, VALUE_SIZE)
