"""Streams weights through two slots on the device: the next load arrives in one while the other is read."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial

import torch
from torch import Tensor

from models.offload.copies import CopyStream
from models.offload.schedule import Piece, aligned, loads_of
from models.offload.source import Source

Load = dict[Source, Piece]

_UNWANTED = 0.1  # if a pass leaves fewer of the experts than this unused, they are copied before it has chosen


@dataclass
class _Slot:
    memory: Tensor
    load: Load = field(default_factory=dict)
    filled: dict[Source, set[int]] = field(default_factory=dict)  # the matrices that are in it, or on their way
    arrival: Callable[[], object] | None = None

    def view(self, source: Source) -> Tensor:
        piece = self.load[source]
        shape = len(piece.matrices), len(piece.rows), source.sizes[2]
        return self.memory[piece.offset :][: shape[0] * shape[1] * shape[2]].view(shape)

    def wait(self) -> None:
        if self.arrival is not None:
            self.arrival()
            self.arrival = None
            for source in self.load:
                source.release()


class Streamer:
    """The order of loads is only a forecast. What a slot holds is tracked, so that any order of use is right."""

    def __init__(self, slot_bytes: int, device: torch.device, copies: CopyStream) -> None:
        self.streamed_bytes = 0
        self._copies = copies
        self._slots = [_Slot(torch.empty(slot_bytes, dtype=torch.uint8, device=device)) for _ in range(2)]
        self._schedule = lru_cache(16)(partial(_schedule, slot_bytes))
        self._tokens: dict[Source, int] = {}
        self._loads, self._places = self._schedule(())

    def begin(self, tokens: dict[Source, int]) -> None:
        """The weights that this pass streams, in its order, and how many tokens come to each."""
        self._tokens = tokens
        self._loads, self._places = self._schedule(tuple(tokens))

    def __contains__(self, source: Source) -> bool:
        return source in self._tokens

    def pieces(self, source: Source, among: range) -> Iterator[tuple[Piece, Tensor]]:
        for index in self._places[source]:
            piece = self._loads[index][source]
            if not any(matrix in among for matrix in source.wanted(piece.matrices)):
                continue
            if self._slots[0].load != self._loads[index]:
                self._slots.reverse()
            current, other = self._slots
            self._fill(current, self._loads[index])
            if (following := next(filter(_is_wanted, self._loads[index + 1 :]), None)) is not None:
                self._fill(other, following)
            elif index > 0:  # the next pass is most likely like this one
                self._fill(other, self._loads[0], this_pass=False)
            current.wait()
            yield piece, current.view(source)

    def close(self) -> None:
        self._copies.close()

    def _fill(self, slot: _Slot, load: Load, this_pass: bool = True) -> None:
        if slot.load != load:
            slot.wait()
            slot.load, slot.filled = load, {source: set() for source in load}
        copies = []
        for source, piece in load.items():
            filled = slot.filled[source]
            if len(filled) < len(piece.matrices):
                missing = [matrix for matrix in self._expected(source, piece, this_pass) if matrix not in filled]
                filled.update(missing)
                for run in _runs([matrix - piece.matrices.start for matrix in missing]):
                    copies.append((slot.view(source)[run], source.view(piece)[run]))
        if copies:
            self.streamed_bytes += sum(destination.numel() for destination, _ in copies)
            slot.arrival = self._copies.start(copies)

    def _expected(self, source: Source, piece: Piece, this_pass: bool) -> Sequence[int]:
        if this_pass and source.chosen is not None:
            return source.wanted(piece.matrices)
        return piece.matrices if (1 - source.item.matrix.usage) ** self._tokens[source] <= _UNWANTED else ()


def _is_wanted(load: Load) -> bool:
    return any(source.wanted(piece.matrices) for source, piece in load.items())


def _schedule(slot_bytes: int, sources: tuple[Source, ...]) -> tuple[list[Load], dict[Source, list[int]]]:
    loads, places = loads_of(sources, _even_size(slot_bytes, sources)), defaultdict(list)
    for index, load in enumerate(loads):
        for source in load:
            places[source].append(index)
    return loads, places


def _even_size(slot_bytes: int, sources: tuple[Source, ...]) -> int:
    """A short last load would hide little of the next pass's first. The model's end is not part of every pass."""
    if not (total := sum(source.item.nbytes for source in sources if not source.item.at_end)):
        return slot_bytes
    slack = slot_bytes // 64 + max(source.sizes[2] for source in sources)  # a load ends on a whole row
    return min(slot_bytes, aligned(total // -(-total // slot_bytes) + slack))


def _runs(numbers: list[int]) -> Iterator[slice]:
    start = 0
    for at, number in enumerate(numbers):
        if at + 1 == len(numbers) or numbers[at + 1] != number + 1:
            yield slice(numbers[start], number + 1)
            start = at + 1
