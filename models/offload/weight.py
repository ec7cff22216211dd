"""What a layer holds in place of a weight that is not resident."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from models.offload.source import Source
from models.offload.streamer import Streamer
from models.weights.packed import Packed


@dataclass(frozen=True)
class Offloaded(Packed):
    """Its `data` is on the host."""

    source: Source
    streamer: Streamer
    matrices: range  # of the source

    @property
    def streams(self) -> bool:
        """Whether this pass streams it to the device. Otherwise it is computed on the host."""
        return self.source in self.streamer

    def __getitem__(self, index: Any) -> "Offloaded":
        assert isinstance(index, slice) and self.data.dim() == 3
        return replace(self, data=self.data[index], matrices=self.matrices[index])

    def pieces(self) -> Iterator[tuple[tuple[slice, ...], Packed]]:
        self.source.chosen = list(range(len(self.source.stack)))
        return self.chosen_pieces()

    def chosen_pieces(self) -> Iterator[tuple[tuple[slice, ...], Packed]]:
        """Of routed experts, only those that the pass has chosen are sure to be there."""
        source, own = self.source, self.matrices
        for piece, data in self.streamer.pieces(source, own) if self.streams else source.pieces(own):
            rows, first = slice(piece.rows.start, piece.rows.stop), piece.matrices.start
            if self.data.dim() == 2:
                yield (rows,), Packed(data[0], self.type)
            else:
                start, stop = max(first, own.start), min(piece.matrices.stop, own.stop)
                matrices = slice(start - own.start, stop - own.start)
                yield (matrices, rows), Packed(data[start - first : stop - first], self.type)
