"""The host's side of a weight that is not resident."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from models.offload.residency import WINDOW, Item, Offload
from models.offload.schedule import Piece, cut
from models.weights.loader import Loader


class Source:
    """An offloaded weight's data on the host, as a stack of matrices, and the experts that this pass needs of it."""

    def __init__(self, item: Item, offload: Offload, loader: Loader) -> None:
        self.item, self.offload, self._loader = item, offload, loader
        data = item.matrix.packed.data
        self.stack = data if data.dim() == 3 else data[None]
        self.sizes = (self.stack.shape[0], self.stack.shape[1], self.stack.shape[2])
        self.reread = "head_matmul" in item.matrix.operations
        self.chosen: list[int] | None = None  # of routed experts, once this pass has chosen them

    def view(self, piece: Piece) -> Tensor:
        return self.stack[piece.matrices.start : piece.matrices.stop, piece.rows.start : piece.rows.stop]

    def choose(self, experts: Tensor) -> None:
        """Notes the experts that this pass needs. `experts` is on the host, and counts from this rank's first."""
        chosen = [expert for expert in torch.unique(experts).tolist() if 0 <= expert < len(self.stack)]
        if chosen != self.chosen:
            self.chosen = chosen
            if self.offload.paged:
                self._read_ahead(chosen, next(self._windows(chosen), None))

    def wanted(self, among: range) -> Sequence[int]:
        return among if self.chosen is None else [expert for expert in self.chosen if expert in among]

    def pieces(self, among: range) -> Iterator[tuple[Piece, Tensor]]:
        """For computing on the host. A paged weight comes a window at a time, while the disk reads the next."""
        if not (wanted := self.wanted(among)):
            return
        if not self.offload.paged:
            yield (whole := Piece(among, range(self.sizes[1]), 0)), self.view(whole)
            return
        windows = list(self._windows(wanted))
        for window, following in zip(windows, [*windows[1:], None], strict=True):
            self._read_ahead(wanted, following)
            yield window, self.view(window)
            self.release()

    def release(self) -> None:
        if self.offload.paged:
            self._loader.release(self.item.matrix.slice.tensors[0])

    def _windows(self, wanted: Sequence[int]) -> Iterator[Piece]:
        """Only the wanted matrices count, since the others' pages are not touched."""
        row_bytes = self.stack.stride(1)  # a cut of columns shares its pages with the rest of the row
        for piece in cut((len(wanted), self.sizes[1], row_bytes), max(WINDOW, row_bytes)):
            yield piece._replace(matrices=range(wanted[piece.matrices[0]], wanted[piece.matrices[-1]] + 1))

    def _read_ahead(self, wanted: Sequence[int], window: Piece | None) -> None:
        for matrix in wanted:
            if window is not None and matrix in window.matrices:
                rows = self.stack[matrix, window.rows.start : window.rows.stop]
                self._loader.read_ahead(self.item.matrix.slice.tensors[0], rows)
