"""Cuts the weights that a pass streams into loads, each of which fills a slot.

A load runs on across weights. If each weight were a load, a large copy would have only a small product to hide behind.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple, Protocol, TypeVar

_ALIGNMENT = 64
_BAND = 16  # rows that the kernels like to take together


class Stack(Protocol):
    @property
    def sizes(self) -> tuple[int, int, int]:
        """Matrices, rows, and bytes a row."""

    @property
    def reread(self) -> bool:
        """Whether a pass goes back and forth between it and its neighbours."""


S = TypeVar("S", bound=Stack)


class Piece(NamedTuple):
    """Whole matrices, or some rows of one."""

    matrices: range
    rows: range
    offset: int  # in the slot


def aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


def cut(sizes: tuple[int, int, int], slot: int, used: int = 0) -> Iterator[Piece]:
    """The first piece follows `used` bytes if it can. An offset of 0 starts a new load."""
    count, rows, row_bytes = sizes
    matrix = row = 0
    while matrix < count:
        fitting = (slot - used) // row_bytes
        if row == 0 and fitting >= rows:
            piece = Piece(range(matrix, min(count, matrix + fitting // rows)), range(rows), used)
        elif fitting > 0 and (count == 1 or not used):
            fitting = fitting if fitting < _BAND else fitting - fitting % _BAND
            piece = Piece(range(matrix, matrix + 1), range(row, min(rows, row + fitting)), used)
        else:
            assert used, "a slot holds a row"
            used = 0
            continue
        yield piece
        matrix, row = (piece.matrices.stop, 0) if piece.rows.stop == rows else (matrix, piece.rows.stop)
        used = 0


def loads_of(weights: Sequence[S], slot: int) -> list[dict[S, Piece]]:
    loads: list[dict[S, Piece]] = []
    used = 0
    for reread, run in groupby(weights, lambda weight: weight.reread):
        group = list(run)
        if reread and used + sum(aligned(_bytes(weight.sizes)) for weight in group) > slot:
            used = 0
        for weight in group:
            for piece in cut(weight.sizes, slot, used):
                if not piece.offset:
                    loads.append({})
                loads[-1][weight] = piece
                used = aligned(piece.offset + _bytes((len(piece.matrices), len(piece.rows), weight.sizes[2])))
    return loads


def _bytes(sizes: tuple[int, int, int]) -> int:
    return sizes[0] * sizes[1] * sizes[2]
