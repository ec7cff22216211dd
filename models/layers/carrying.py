"""Tensors that later blocks need, and so later stages, travel as further columns of the hidden states."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from models.layers.base import Pass
from models.layers.block import Block, Sublayer
from models.ops.rowwise import join_columns


class CarryingBlock(Block):
    """Its layers find those tensors in `Pass.carried`, and may put others in their place.

    `carried` has their widths, in the order of their columns after the residual's `width`. The model's first block may
    be given only the first few of them, and its last passes none on. One that no layer has made yet is zeros.
    """

    def __init__(self, *sublayers: Sublayer, width: int, carried: Mapping[str, int], is_last: bool) -> None:
        super().__init__(*sublayers)
        self.width, self.carried, self.is_last = width, carried, is_last

    def forward(self, x: Tensor, run: Pass, cache: Any, rows: list[int] | None) -> Tensor:
        rest, given, start = x[:, self.width :], {}, 0
        for name, size in self.carried.items():
            columns = rest[:, start : (start := start + size)]
            given[name] = columns if columns.shape[1] else torch.zeros(len(x), size, device=x.device)
        carried = dict(given)
        x = self.residual(x[:, : self.width], replace(run, carried=carried), cache, rows)
        if self.is_last or not given:
            return x
        unchanged = rest.shape[1] == start and all(carried[name] is given[name] for name in given)
        parts = [rest] if unchanged else [carried[name] for name in given]
        return join_columns(run.kernels, [x, *(part if rows is None else part[rows] for part in parts)])

    def residual(self, x: Tensor, run: Pass, cache: Any, rows: list[int] | None) -> Tensor:
        return super().forward(x, run, cache, rows)
