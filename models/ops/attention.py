"""Writing to the paged KV cache, and attending to it."""

from typing import Any

import torch
from torch import Tensor

from models.batch import Batch
from models.ops.operation import operation
from models.ops.rotary import Rotation, rope
from models.state.paged import PAGE, Int8Pages, LayerCache, Pages, pages_for

_MOST_SCORES = {"cpu": 1 << 20, "cuda": 1 << 26}  # at a time
_MOST_QUERIES = 256  # at a time; more would mostly score keys that they cannot see


@operation(shape=lambda **_: (0,), writes="pages")
def store(x: Tensor, pages: Pages, slots: Tensor, rotation: Rotation | None = None) -> None:
    """Write [T, H, D], turned by `rotation`, to its slots of `pages`: a cache's keys or values, or a view.

    A token whose slot is -1 is left out.
    """
    if rotation is not None:
        x = rope.plain(x, rotation)
    x, slots, page = x[slots >= 0], slots[slots >= 0], pages.shape[2]
    pages = pages[:]  # autograd takes a view for a leaf if it was made before another view's first write
    pages[slots // page, :, slots % page] = x if isinstance(pages, Int8Pages) else x.to(pages.dtype)


@operation(shape=lambda q, cache, **_: (*q.shape[:2], cache.values.shape[-1]))
def attention(
    q: Tensor,
    cache: LayerCache,
    batch: Batch,
    scale: float,
    group: int,
    offset: int,
    *,
    window: int | None = None,
    chunk: int | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Causal attention, [T, H, key size] -> [T, H, value size]. Head h reads cache head (h + offset) // group.

    With `window`, a token sees itself and the window - 1 before it, and a page that no token sees is not read.
    With `chunk` in its place, it sees back to the last multiple of that.
    `sinks`, [H], is one more logit in each head's softmax, unscaled and with no value.
    """
    # Made from `q`, so that a rank with no heads still joins the all-reduces of a backward pass.
    out = q[..., :1].repeat(1, 1, cache.values.shape[-1])
    reach = reach_of(window, chunk)
    for rows, own in batch.chunks():
        start, stop = max(0, _first_seen(own.position, reach)), own.position + len(own.tokens)
        pages = list(own.pages[start // PAGE : pages_for(stop)])
        seen = slice(start % PAGE, start % PAGE + stop - start)
        for head in range(cache.keys.shape[1]):
            keys, values = (part[pages, head].float().flatten(0, 1)[seen] for part in (cache.keys, cache.values))
            heads = slice(max(0, head * group - offset), (head + 1) * group - offset)
            own_sinks = None if sinks is None else sinks[heads]
            out[rows, heads] = _attend(q[rows, heads] * scale, keys, values, start, reach, own_sinks)
    return out


def reach_of(window: int | None, chunk: int | None) -> int:
    """Both as the one number that kernels take: the window, minus the chunk, or 0 for neither."""
    return -chunk if chunk else window or 0


def _first_seen(position: Any, reach: int) -> Any:
    """Of a number or a tensor. It may be before the sequence's start."""
    return position - (reach - 1 if reach > 0 else position % -reach if reach else position)


def _attend(q: Tensor, keys: Tensor, values: Tensor, start: int, reach: int, sinks: Tensor | None) -> Tensor:
    """The last len(q) tokens of one sequence, a few at a time, so that no full score matrix exists.

    `keys` begin at the position `start`.
    """
    places = torch.arange(start, start + len(keys), device=q.device)
    step = max(1, min(_MOST_QUERIES, _MOST_SCORES[q.device.type] // max(1, q.shape[1] * len(keys))))
    pieces = []
    for first, queries in zip(range(len(keys) - len(q), len(keys), step), q.split(step), strict=True):
        seen = slice(max(0, _first_seen(start + first, reach) - start), first + len(queries))
        own = places[first : seen.stop, None, None]
        hidden = (places[seen] > own) | (places[seen] < _first_seen(own, reach))
        scores = (queries @ keys[seen].T).masked_fill(hidden, -torch.inf)  # [step, heads, seen]
        if sinks is not None:
            scores = torch.cat([scores, sinks[:, None].expand(len(queries), -1, 1)], -1)
        pieces.append(scores.softmax(-1)[..., : seen.stop - seen.start] @ values[seen])
    return torch.cat(pieces)
