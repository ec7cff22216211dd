"""Operations as the bytes that native/tape.c runs."""

import ctypes
import struct
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from gguf import GGMLQuantizationType as QuantType
from torch import Tensor

from models.errors import RankLost
from models.huge_pages import map_memory
from models.ops.cpu.library import Library
from models.weights.packed import Packed

Argument = Tensor | Packed | int | float | None

_VIEW = struct.Struct("Pq4q4q")
# Only caches vary; all else reads as F32.
_TYPES = {torch.float16: QuantType.F16, torch.bfloat16: QuantType.BF16, torch.int8: QuantType.I8}


def _field(argument: Argument) -> bytes:
    if argument is None:
        return bytes(_VIEW.size)
    if isinstance(argument, Packed):
        return _view(argument.data, argument.type, argument.shape)
    if isinstance(argument, Tensor):
        return _view(argument, _TYPES.get(argument.dtype, QuantType.F32), argument.shape)
    return struct.pack("d" if isinstance(argument, float) else "q", argument)


def _view(tensor: Tensor, kind: QuantType, shape: Sequence[int]) -> bytes:
    strides, size = tensor.stride(), tensor.element_size()
    assert tensor.is_cpu and (strides[-1] == 1 or shape[-1] <= 1 or not tensor.numel())
    rest = [0] * (4 - len(shape))
    return _VIEW.pack(tensor.data_ptr(), kind, *shape, *rest, *(stride * size for stride in strides), *rest)


class Player:
    """Runs tapes, with scratch memory that grows when an operation asks for more."""

    def __init__(self, library: Library) -> None:
        self._run = library.run
        self._grow(1 << 20)

    def play(self, tape: bytes) -> None:
        position = ctypes.c_int64(0)
        while wanted := self._run(
            tape, position, len(tape), torch.get_num_threads(), self._address, len(self._scratch)
        ):
            if wanted < 0:
                raise RankLost("Lost contact with a rank of this stage, which has ended.")
            self._grow(2 * wanted)

    def _grow(self, size: int) -> None:
        self._scratch = map_memory(size)
        self._address = self._scratch.ctypes.data


@dataclass(frozen=True)
class Operation:
    """Calling it runs it. A recording takes it into its tape."""

    player: Player
    address: int
    arguments: Sequence[Argument]  # the fields of its struct, in order

    def __call__(self) -> None:
        self.player.play(self.entry())

    def entry(self) -> bytes:
        fields = b"".join(map(_field, self.arguments))
        return struct.pack("Pq", self.address, len(fields)) + fields
