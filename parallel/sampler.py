"""Sampling from logits that are split by vocabulary, without ever gathering them.

A draw is the token whose scaled logit plus Gumbel noise is the largest, so each rank can find its own best and only
those are compared. The noise is a hash of the draw's key and the token id: no layout or batch changes it.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from models.kernels.interface import Kernels
from models.layers.vocabulary import Head
from parallel.step import Choice, Draw

AllGather = Callable[[Tensor], Tensor]  # [...] -> [ranks, ...]

_GREEDY_BELOW = 1e-6  # dividing by a temperature this small changes nothing, until it overflows
_FIRST_CANDIDATES = 64
# Values at a time. Scoring a long chunk would otherwise take more memory than a small model's weights.
_MOST_LOGITS = {"cpu": 1 << 22, "cuda": 1 << 25}
_MOST_DRAWN = {"cpu": 1 << 18, "cuda": 1 << 23}  # noise takes about 80 bytes a value while it is made


def rows_at_once(head: Head, device: torch.device) -> int:
    return max(1, _MOST_LOGITS[device.type] // head.vocabulary)


def choose_from(
    hidden: Tensor, head: Head, kernels: Kernels, wanted: Sequence[int | Draw], all_gather: AllGather
) -> list[Choice]:
    at_once = rows_at_once(head, hidden.device)
    choices: list[Choice] = []
    for start in range(0, len(hidden), at_once):
        rows = slice(start, start + at_once)
        choices += choose(head(hidden[rows], kernels), head.ids, head.vocabulary, wanted[rows], all_gather)
    return choices


def choose(
    logits: Tensor, ids: range, vocabulary: int, wanted: Sequence[int | Draw], all_gather: AllGather
) -> list[Choice]:
    """`logits` is [rows, len(ids)]. Every rank of the group gets the same answer."""
    best, index = logits.max(-1)
    merit = best.double()
    draws = {row: w for row, w in enumerate(wanted) if isinstance(w, Draw) and w.temperature >= _GREEDY_BELOW}
    rows, at_once = list(draws), max(1, _MOST_DRAWN[logits.device.type] // vocabulary)
    for start in range(0, len(rows), at_once):
        some = rows[start : start + at_once]
        merit[some], index[some] = _draw(logits[some], ids, vocabulary, [draws[row] for row in some], all_gather)
    if given := {row: token for row, token in enumerate(wanted) if isinstance(token, int)}:
        merit[list(given)] = merit.new_tensor([0 if token in ids else -math.inf for token in given.values()])
        index[list(given)] = index.new_tensor([token - ids.start if token in ids else 0 for token in given.values()])

    columns = (merit, index + ids.start, logits.gather(1, index[:, None])[:, 0], logits.logsumexp(-1))
    merits, tokens, values, totals = all_gather(torch.stack([column.double() for column in columns])).unbind(1)
    winner = merits.argmax(0, keepdim=True)  # ties go to the first rank, and so to the lowest id
    logprobs = values.gather(0, winner)[0] - totals.logsumexp(0)
    return list(map(Choice, tokens.gather(0, winner)[0].long().tolist(), logprobs.tolist()))


def _draw(
    logits: Tensor, ids: range, vocabulary: int, draws: list[Draw], all_gather: AllGather
) -> tuple[Tensor, Tensor]:
    """This rank's best noisy logit in each row, and where it is."""
    scaled = logits.double()
    scaled /= scaled.new_tensor([draw.temperature for draw in draws])[:, None]
    floors = scaled.new_tensor(_floors(scaled, vocabulary, draws, all_gather))
    rows, columns = (scaled >= floors[:, None]).nonzero(as_tuple=True)
    keys = rows.new_tensor([draw.key for draw in draws])
    noisy = torch.full_like(scaled, -math.inf)
    noisy[rows, columns] = scaled[rows, columns] + _gumbel(keys[rows], columns + ids.start)
    best, index = noisy.max(-1)
    return best, index


def _gumbel(keys: Tensor, ids: Tensor) -> Tensor:
    """SplitMix64 in int64, whose products wrap around; the masks make the shifts unsigned."""
    x = (ids + 1) * _signed(0x9E3779B97F4A7C15) + keys
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x = (x ^ (x >> shift & (1 << 64 - shift) - 1)) * _signed(multiplier)
    uniform = ((x >> 12 & (1 << 52) - 1).double() + 0.5) / (1 << 52)
    return -(-uniform.log()).log()


def _signed(value: int) -> int:
    return value - (1 << 64)


def _floors(scaled: Tensor, vocabulary: int, draws: list[Draw], all_gather: AllGather) -> list[float]:
    """The least scaled logit that passes each row's filters. Ranks share their largest, and more if need be."""
    if not any(0 < draw.top_k < vocabulary or draw.top_p < 1 or draw.min_p > 0 for draw in draws):
        return [-math.inf] * len(draws)
    totals = all_gather(scaled.logsumexp(-1)).logsumexp(0).cpu()
    count = max([_FIRST_CANDIDATES, *(draw.top_k for draw in draws if draw.top_k < vocabulary)])
    while True:
        count = min(count, vocabulary)
        own = scaled.topk(min(count, scaled.shape[1])).values
        everyone = all_gather(functional.pad(own, (0, count - own.shape[1]), value=-math.inf))
        largest = everyone.transpose(0, 1).flatten(1).topk(count).values.cpu()
        floors = [_floor(*row, count == vocabulary) for row in zip(largest, totals, draws, strict=True)]
        if None not in floors:
            return [floor for floor in floors if floor is not None]
        count *= 16


def _floor(largest: Tensor, total: Tensor, draw: Draw, complete: bool) -> float | None:
    """Top-k, top-p and min-p, in that order. None if the cut lies past the logits in `largest`."""
    floor = -math.inf
    if 0 < draw.top_k <= len(largest):
        largest, complete = largest[: draw.top_k], True
        floor, total = largest[-1].item(), largest.logsumexp(0)
    if draw.min_p > 0:
        floor = max(floor, largest[0].item() + math.log(draw.min_p))
    if draw.top_p < 1:
        short = int(((largest - total).exp().cumsum(0) < draw.top_p).sum())
        if short < len(largest):
            return max(floor, largest[short].item())
        if not complete and largest[-1] >= floor:
            return None
    return floor
