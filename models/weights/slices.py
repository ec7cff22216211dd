"""Which part of each tensor a rank holds. All of it follows from the header; no weight is read here."""

import math
from dataclasses import dataclass
from typing import Self

from gguf import GGMLQuantizationType as QuantType
from torch import Tensor, nn

from models.errors import OTHER_CONVERSION, UserError
from models.weights.dequantize import TYPES
from models.weights.header import Header, TensorInfo
from models.weights.packed import Packed


@dataclass(frozen=True)
class Shard:
    """A rank's place in its tensor-parallel group."""

    index: int = 0
    size: int = 1
    expert_groups: int | None = None  # None leaves it to each layer
    shares: tuple[int, ...] = ()  # each rank's, in proportion; none means even shards

    def cut(self, total: int, unit: int = 1) -> range:
        """This rank's share of `total`, in whole units. Early ranks take the spare ones, so the first is not empty."""
        units = -(-total // unit)
        before = (sum(self.proportions[:index]) for index in (self.index, self.index + 1))
        start, stop = (min(total, -(-units * part // sum(self.proportions)) * unit) for part in before)
        return range(start, stop)

    @property
    def proportions(self) -> tuple[int, ...]:
        return self.shares or (1,) * self.size


def widen(span: range, size: int) -> range:
    """From a range of heads to the range of their values, `size` each."""
    return range(span.start * size, span.stop * size)


@dataclass(frozen=True)
class Slice:
    tensors: tuple[TensorInfo, ...]  # one, or one for each expert
    shape: tuple[int, ...]  # of the whole, as the layer sees it
    ranges: tuple[range, ...]  # one for each dimension; the last falls on blocks

    @property
    def type(self) -> QuantType:
        return self.tensors[0].type

    @property
    def nbytes(self) -> int:
        return self.tensors[0].bytes_of(math.prod(map(len, self.ranges)))


class Weight(nn.Module):
    """A slice, and once the loader has run, its data."""

    def __init__(self, part: Slice) -> None:
        super().__init__()
        self.slice = part


class Matrix(Weight):
    """A weight that stays packed. `operations` are the kernels that read it, and `usage` the share a token reads."""

    packed: Packed

    def __init__(self, part: Slice, operation: str, usage: float = 1.0) -> None:
        super().__init__(part)
        self.operations, self.usage = {operation}, usage


class Vector(Weight):
    """A norm's weight or a bias: small enough to hold as float32."""

    values: Tensor


class Indices(Vector):
    """A table of int32, each from 0 and below `bound`."""

    def __init__(self, part: Slice, bound: int) -> None:
        super().__init__(part)
        self.bound = bound


@dataclass(frozen=True)
class Catalog:
    """Hands layers their slices of a file's tensors, and refuses those that are missing or misshapen."""

    header: Header
    shard: Shard
    prefix: str = ""

    def under(self, prefix: str) -> Self:
        return type(self)(self.header, self.shard, f"{self.prefix}{prefix}.")

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.header.tensors

    def info(self, name: str) -> TensorInfo:
        if name not in self:
            raise self.error(name, "is missing")
        info = self.header.tensors[self.prefix + name]
        if info.type not in TYPES:
            raise UserError(
                f"{info.path}: the tensor {info.name} has the type {info.type.name}, which is not supported. "
                "Use another quantization of this model."
            )
        return info

    def slice(self, name: str, shape: tuple[int, ...], *ranges: range | None) -> Slice:
        """The leading dimensions are cut to `ranges`; None, or none given, keeps one whole."""
        info = self.info(name)
        if [n for n in info.shape if n != 1] != [n for n in shape if n != 1] or shape[-1] % info.block:
            raise self.error(name, f"has the shape {list(info.shape)}, where the model needs {list(shape)}")
        spans = [*ranges, *[None] * (len(shape) - len(ranges))]
        whole = tuple(range(size) if span is None else span for span, size in zip(spans, shape, strict=True))
        return Slice((info,), shape, whole)

    def heads(self, output: str, count: int, size: int) -> range:
        """A rank's heads. A cut must also fall on a block of the columns of their `output` projection."""
        block = self.info(output).block
        return self.shard.cut(count, block // math.gcd(block, size))

    def vector(self, name: str, shape: tuple[int, ...], *ranges: range | None) -> Vector:
        if ranges and self.info(name).block > 1:
            raise self.error(name, "is quantized, which a norm or a bias never is")
        return Vector(self.slice(name, shape, *ranges))

    def optional_vector(self, name: str, shape: tuple[int, ...], *ranges: range | None) -> Vector | None:
        return self.vector(name, shape, *ranges) if name in self else None

    def indices(self, name: str, shape: tuple[int, ...], bound: int) -> Indices:
        info = self.header.tensors.get(self.prefix + name) or self.info(name)
        if info.type != QuantType.I32 or [n for n in info.shape if n != 1] != [n for n in shape if n != 1]:
            raise self.error(name, f"is {info.type.name} {list(info.shape)}, where the model needs I32 {list(shape)}")
        return Indices(Slice((info,), shape, tuple(map(range, shape))), bound)

    def error(self, name: str, problem: str) -> UserError:
        return UserError(f"{self.header.path}: the tensor {self.prefix}{name} {problem}. {OTHER_CONVERSION}")
