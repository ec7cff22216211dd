"""Gives weights their data. A part of a split set is opened only if a slice lies in it."""

import math
import mmap
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from models.errors import BadModelFile
from models.weights.dequantize import dequantize
from models.weights.header import TensorInfo
from models.weights.mapped import map_file
from models.weights.packed import Packed
from models.weights.slices import Indices, Matrix, Slice, Vector, Weight
from models.weights.staging import Staging

_READ_AHEAD = 1 << 20  # Linux reads little more than this for one call, however much it is asked for
_COPIED_AT_ONCE = 32 << 20  # of the file, which counts as the process's memory while it is mapped
_MAPPED_AROUND = 2 << 20  # a fault can map this much of the page cache next to it

Repack = Callable[[Packed, Callable[[], None]], Packed | None]


class Loader:
    """On a CPU, weights are views of the mapped file, which ranks and later runs share through the page cache.

    `resident` says that the rank's slice fits in memory. Only then are column cuts copied, so that they are contiguous
    and the pages of other ranks' columns can be let go. With `private`, every weight is copied, as it is to a GPU.
    `repack` is a back end's, and is offered each matrix that every step reads.
    """

    def __init__(
        self, device: torch.device, resident: bool, private: bool = False, repack: Repack | None = None
    ) -> None:
        self.device, self.resident, self._private = device, resident, private or device.type != "cpu"
        self._repack = repack
        self._transfer = Tensor.copy_ if device.type == "cpu" else Staging(device).copy
        self._files: dict[Path, mmap.mmap] = {}
        self._wholes: dict[tuple[Path, int, int], Tensor] = {}

    def load(self, weight: Weight) -> None:
        part = weight.slice
        if isinstance(weight, Indices):
            weight.values, info = self._copy(part).view(torch.int32), part.tensors[0]
            if weight.values.min() < 0 or weight.values.max() >= weight.bound:
                raise BadModelFile(
                    f"{info.path}: the tensor {info.name} has a number outside 0 to {weight.bound - 1}. "
                    "Download or convert the model again."
                )
        elif isinstance(weight, Vector):
            weight.values = dequantize(Packed(self._copy(part), part.type))
        elif isinstance(weight, Matrix):
            weight.packed = self._repacked(weight) or Packed(self._matrix(weight), part.type)

    def read_ahead(self, info: TensorInfo, view: Tensor) -> None:
        """Have the disk start on a view that `load` gave."""
        start, length = info.offset + int(view.storage_offset()), _extent(view)
        for at in range(0, length, _READ_AHEAD):
            self._advise(info.path, mmap.MADV_WILLNEED, start + at, min(_READ_AHEAD, length - at))

    def release(self, info: TensorInfo) -> None:
        """Unmap a tensor's pages. They stay in the page cache for as long as the host can spare them."""
        lead = info.offset % _MAPPED_AROUND
        self._advise(info.path, mmap.MADV_DONTNEED, info.offset - lead, lead + info.nbytes + _MAPPED_AROUND)

    def _repacked(self, weight: Matrix) -> Packed | None:
        part, info = weight.slice, weight.slice.tensors[0]
        if self._repack is None or not weight.usage or len(part.tensors) > 1 or not part.nbytes:
            return None
        return self._repack(Packed(self._view(info, part.shape, part.ranges), part.type), partial(self.release, info))

    def _matrix(self, weight: Matrix) -> Tensor:
        part = weight.slice
        columns_cut = len(part.ranges[-1]) < part.shape[-1]
        if self._private or len(part.tensors) > 1 or not part.nbytes or (columns_cut and self.resident):
            return self._copy(part)
        return self._view(part.tensors[0], part.shape, part.ranges)

    def _copy(self, part: Slice) -> Tensor:
        *leading, columns = map(len, part.ranges)
        data = torch.empty(*leading, part.tensors[0].bytes_of(columns), dtype=torch.uint8, device=self.device)
        if not part.nbytes:
            return data
        if len(part.tensors) == 1:
            self._read(data, part.tensors[0], part.shape, part.ranges)
        else:
            for destination, expert in zip(data, part.ranges[0], strict=True):
                self._read(destination, part.tensors[expert], part.shape[1:], part.ranges[1:])
        return data

    def _read(self, destination: Tensor, info: TensorInfo, shape: tuple[int, ...], ranges: tuple[range, ...]) -> None:
        view = self._view(info, shape, ranges)
        count = max(1, _COPIED_AT_ONCE // view.stride(0))
        for pair in zip(destination.split(count), view.split(count), strict=True):
            self._transfer(*pair)
            self._advise(info.path, mmap.MADV_DONTNEED, info.offset, info.nbytes)

    def _advise(self, path: Path, advice: int, offset: int, length: int) -> None:
        lead = offset % mmap.PAGESIZE
        self._files[path].madvise(advice, offset - lead, lead + length)

    def _view(self, info: TensorInfo, shape: tuple[int, ...], ranges: tuple[range, ...]) -> Tensor:
        if info.path not in self._files:
            with info.path.open("rb") as file:
                self._files[info.path] = map_file(file)
            # With other advice on the slices, a fault in one cannot map the megabytes of another rank's next to it.
            self._files[info.path].madvise(mmap.MADV_RANDOM)
        assert info.bytes_of(math.prod(shape)) == info.nbytes
        # Slices share their tensor's storage. Triton's interpreter would copy one of two at an address onto the other.
        if (whole := self._wholes.get(place := (info.path, info.offset, info.nbytes))) is None:
            with warnings.catch_warnings(action="ignore", category=UserWarning):  # that no tensor is read-only
                whole = torch.frombuffer(self._files[info.path], dtype=torch.uint8, count=place[2], offset=place[1])
            self._wholes[place] = whole
        *leading, columns = ranges
        index = [slice(span.start, span.stop) for span in leading]
        view = whole.view(*shape[:-1], -1)[*index, info.bytes_of(columns.start) : info.bytes_of(columns.stop)]
        self._advise(info.path, mmap.MADV_NORMAL, info.offset + int(view.storage_offset()), _extent(view))
        return view


def _extent(view: Tensor) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(view.shape, view.stride(), strict=True))
