"""The model runner: runs a loaded stage on its KV cache, replaying a recording where the ladder has the size.

A recording is a CUDA graph on a GPU, and a list of native calls on a CPU.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from models.batch import NO_STATE, Batch, Chunk, Layout, staged, to_device
from models.ladder import Ladder, Shape
from models.layers.base import AllReduce
from models.layers.vocabulary import Logits
from models.ops.interface import Kernels, Result
from models.page_tables import PageTables
from models.stage import Stage

FillIn = Callable[[Tensor], None]  # writes into a batch's tokens those that only the device knows yet
Size = TypeVar("Size", int, Shape)


class Runner:
    """Each group's last page or state slot is its own: the chunks that pad a batch to a recorded size write there."""

    def __init__(
        self,
        stage: Stage,
        cache: list[Any],
        tables: PageTables,
        state_slots: int,
        kernels: Kernels,
        all_reduce: AllReduce,
        ladder: Ladder,
        draws: bool,
    ) -> None:
        """With `draws`, computing the logits also samples a token from them."""
        self._forward = partial(stage, cache=cache, kernels=kernels, all_reduce=all_reduce)
        self.tables, self._kernels, self._ladder, self._head, self._draws = tables, kernels, ladder, stage.head, draws
        self._recordings: dict[tuple[str, int | Shape], Callable[[], Any]] = {}
        self._device, self._groups = tables.device.device, len(tables.pool_sizes)
        most, rows = max(ladder.decode, default=0), max(ladder.head, default=0)
        tokens, chunks = map(max, zip((most, most), *ladder.prompt, strict=True))
        padding = Layout.of([Chunk([0], 0, [], source=NO_STATE, target=state_slots - 1)] * chunks)
        self._padding = self._in_slots(padding, np.full(chunks, tables.padding_slot))
        # Every recording reads its inputs from these.
        self._batch = torch.empty(Batch.size(tokens, chunks, 0, self._groups), dtype=torch.int32, device=self._device)
        self._hidden = torch.zeros(tokens if stage.embedding is None else 0, stage.width, device=self._device)
        self._final = torch.zeros(rows * stage.width, device=self._device)
        self._noise = torch.zeros(2 * rows, dtype=torch.int64, device=self._device)
        self._final_width = 0  # a step's result tells it
        # The recordings of prompts write their results here, or each would keep its own.
        self._result = torch.empty(tokens * stage.width if ladder.prompt else 0, device=self._device)

    def run(
        self, layout: Layout, hidden: Tensor | None, rows: list[int] | None, fill_in: FillIn | None = None
    ) -> Tensor:
        """The stage's output, for all tokens or for `rows`. `layout` must use the page tables in `tables`."""
        count = len(layout.tokens)
        rows = None if rows is None or len(rows) == count else rows
        if (shape := self._ladder.shape_for(layout)) is None:
            if fill_in is not None:  # a layer may read its chunks' tokens on the host
                fill_in(tokens := to_device(layout.tokens.copy(), self._device))
                layout = layout._replace(tokens=tokens.cpu().numpy())
            return self._forward(hidden, self.batch(layout), rows=rows)
        self._fill(layout, shape, hidden)
        if fill_in is not None:
            fill_in(self._batch)
        out = self._recording(self._step, shape)()
        # Either way a copy, because the next replay overwrites `out` while this may still be on its way.
        return out[:count].clone() if rows is None else out[to_device(np.array(rows, np.int64), self._device)]

    def logits(self, x: Tensor, noise: np.ndarray | None) -> Logits:
        """The logits of what `run` gave, valid until the next step. With `draws`, `noise` is as for `Logits.of`."""
        assert self._head is not None
        rows, self._final_width = x.shape
        if (size := next((size for size in self._ladder.head if size >= rows), None)) is None:
            return Logits.of(self._head, x, self._kernels, None if noise is None else to_device(noise, self._device))
        self._final[: x.numel()].view(x.shape).copy_(x)
        if noise is not None:
            padded = np.zeros((2, size), np.int64)
            padded[:, :rows] = noise
            self._noise[: 2 * size].copy_(staged(padded.ravel(), self._device), non_blocking=True)
        logits = self._recording(self._logits, size)()
        return logits if size == rows else Logits(*(part[:rows] for part in logits))

    def batch(self, layout: Layout) -> Batch:
        """The batch on the device, for a pass that is not replayed."""
        buffer, chunks = to_device(layout.pack(), self._device), () if layout.is_plain_decode else layout.chunks()
        return Batch(buffer, len(layout.tokens), len(layout.counts), chunks, self._groups, self.tables.device)

    def __call__(self, chunks: list[Chunk], hidden: Tensor | None, rows: list[int] | None) -> Tensor:
        """Runs chunks outside the scheduler, in the first request slots, so no sequence may be running.

        A sliding window's pool may be smaller than the chunks' page numbers, which then wrap around.
        """
        changes = [
            (group, slot, index, page % (size - 1))
            for group, size in enumerate(self.tables.pool_sizes)
            for slot, chunk in enumerate(chunks)
            for index, page in enumerate(chunk.pages_in(group))
        ]
        self.tables.write(np.array(changes, np.int32))
        return self.run(self._in_slots(Layout.of(chunks), np.arange(len(chunks))), hidden, rows)

    def padding(self, chunks: list[Chunk]) -> list[int]:
        """The token counts of the chunks that would pad these to a recorded size."""
        shape = self._ladder.shape_for(layout := Layout.of(chunks))
        return [] if shape is None else shape.padding(layout).tolist()

    def record_ahead(self, prompts: bool) -> None:
        """Every rank of the stage must call this together, because each size runs once, all-reduces included.

        Those runs compile the kernels and make the tables, which a capture cannot do. They all come first, so that a
        rank whose capture fails leaves no other waiting in one. No page may be in use, since padding spills over.
        """
        self._recordings.clear()
        self._ladder = ladder = self._ladder if prompts else self._ladder._replace(prompt=())
        nothing = self._in_slots(Layout.of([]), np.arange(0))
        shapes = sorted([*(Shape(size, size) for size in ladder.decode), *ladder.prompt])
        for shape in shapes:
            self._fill(nothing, shape)
            self._final_width = self._step(shape).shape[1]
        for size in ladder.head:
            self._logits(size)
        for shape in reversed(shapes):  # the smaller ones then fit in the memory of the larger
            self._recording(self._step, shape)
        for size in reversed(ladder.head):
            self._recording(self._logits, size)

    def stop_recording(self) -> None:
        self._ladder = Ladder()
        self._recordings.clear()

    def _in_slots(self, layout: Layout, slots: np.ndarray) -> Layout:
        return layout._replace(page_starts=self.tables.starts(slots), pages=self.tables.host)

    def _fill(self, layout: Layout, shape: Shape, hidden: Tensor | None = None) -> None:
        if hidden is not None:
            self._hidden[: len(hidden)] = hidden
        if spare := shape.chunks - len(layout.counts):
            tokens = np.zeros(shape.tokens - len(layout.tokens), np.int32)
            padding = tokens, shape.padding(layout), *(part[..., :spare] for part in self._padding[2:-1])
            pairs = zip(layout[:-1], padding, strict=True)
            layout = Layout._make([*(np.concatenate(pair, -1) for pair in pairs), layout.pages])
        buffer = staged(layout.pack(), self._device)
        self._batch[: len(buffer)].copy_(buffer, non_blocking=True)

    def _step(self, shape: Shape) -> Tensor:
        batch = Batch(self._batch, *shape, (), self._groups, self.tables.device)
        out = self._forward(self._hidden[: shape.tokens], batch)
        if batch.is_decode:
            return out
        result = self._result[: out.numel()].view(out.shape)
        self._kernels.on_host(partial(result.copy_, out))
        return result

    def _logits(self, size: int) -> Logits:
        assert self._head is not None
        x, noise = self._final[: size * self._final_width].view(size, -1), self._noise[: 2 * size].view(2, size)
        return Logits.of(self._head, x, self._kernels, noise if self._draws else None)

    def _recording(self, step: Callable[[Size], Result], size: Size) -> Callable[[], Result]:
        if (step.__name__, size) not in self._recordings:
            self._recordings[step.__name__, size] = self._kernels.record(partial(step, size))
        return self._recordings[step.__name__, size]
