"""Runs a loaded stage on its cache. Decode steps are recorded once for each batch size, and replayed."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from models.batch import Batch
from models.cache import LayerCache
from models.kernels.interface import Kernels
from models.layers.base import AllReduce
from models.stage import Stage

MOST_RECORDED = 64  # sequences; past that, Python's share of a step is small


class Runner:
    def __init__(self, stage: Stage, cache: list[LayerCache], kernels: Kernels, all_reduce: AllReduce) -> None:
        self._forward = partial(stage, cache=cache, kernels=kernels, all_reduce=all_reduce)
        self._kernels = kernels
        self._recordings: dict[int, Callable[[], Tensor]] = {}
        # Every recording reads its inputs from these.
        pages, device = len(cache[0].keys), cache[0].keys.device
        self._batch = torch.empty(Batch.size(MOST_RECORDED, MOST_RECORDED, pages), dtype=torch.int32, device=device)
        self._hidden = torch.empty(MOST_RECORDED, stage.width, device=device)

    def __call__(self, hidden: Tensor | None, batch: Batch, rows: list[int] | None) -> Tensor:
        count = batch.n_tokens
        if not batch.is_decode or count > MOST_RECORDED:
            return self._forward(hidden, batch, rows=rows)
        self._batch[: len(batch.buffer)] = batch.buffer
        if hidden is not None:
            self._hidden[:count] = hidden
        if count not in self._recordings:
            step = partial(self._forward, self._hidden[:count], Batch(self._batch, count, count))
            self._recordings[count] = self._kernels.record(step)
        out = self._recordings[count]()
        # Either way a copy, because the next replay overwrites `out` while this may still be on its way.
        return out.clone() if rows is None else out[rows]
