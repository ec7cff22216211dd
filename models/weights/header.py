"""The header of one GGUF file. A file is untrusted, so every count and offset is checked before it is used.

`gguf.GGUFReader` takes seconds and hundreds of megabytes on a large vocabulary, and believes the counts.
"""

import math
import struct
import zlib
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, Protocol

from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGUFValueType
from gguf import GGMLQuantizationType as QuantType

from models.errors import UserError
from models.weights import newer_types  # noqa: F401
from models.weights.mapped import map_file
from models.weights.metadata import Metadata

# The architectures of files that are published beside a model.
ENCODER, DRAFTERS = "clip", ("eagle3", "dflash", "dflash2", "dspark", "gemma4-assistant")

MAX_KEYS = 1 << 16
MAX_TENSORS = 1 << 17
MAX_ARRAY_ITEMS = 1 << 22
MAX_HEADER_BYTES = 1 << 28

_SLOW_TO_PARSE = 1 << 20  # bytes
_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_LENGTH = struct.Struct("<Q")


class Data(Protocol):
    """A file's bytes, which need not all be at hand."""

    def __len__(self) -> int: ...
    def __getitem__(self, span: slice, /) -> bytes: ...


@dataclass(frozen=True)
class TensorInfo:
    name: str
    type: QuantType
    shape: tuple[int, ...]  # in torch's order, the reverse of the file's
    path: Path
    offset: int  # from the start of the file

    @property
    def block(self) -> int:
        """How many values of a row are packed together."""
        return GGML_QUANT_SIZES[self.type][0]

    def bytes_of(self, values: int) -> int:
        return values // self.block * GGML_QUANT_SIZES[self.type][1]

    @property
    def nbytes(self) -> int:
        return self.bytes_of(math.prod(self.shape))


@dataclass(frozen=True)
class Header:
    metadata: Metadata
    tensors: dict[str, TensorInfo]
    length: int = 0  # in bytes, for the header of one file

    @property
    def path(self) -> Path:
        return self.metadata.path

    @property
    def paths(self) -> list[Path]:
        """The files of all its parts."""
        return sorted({self.path, *(info.path for info in self.tensors.values())})


@dataclass(frozen=True, repr=False)
class _Array:
    """Kept as bytes, because only the tokenizer reads the large ones."""

    code: str | None  # None for strings
    raw: bytes

    def __iter__(self) -> Iterator[Any]:
        if self.code:
            return (value for (value,) in struct.iter_unpack("<" + self.code, self.raw))
        return self._strings()

    def _strings(self) -> Iterator[str]:
        raw, end, size, unpack = self.raw, 0, len(self.raw), _LENGTH.unpack_from
        while end < size:
            start = end + 8
            end = start + unpack(raw, end)[0]
            yield raw[start:end].decode("utf-8", "replace")

    def __repr__(self) -> str:
        return "an array"


class _Parser:
    def __init__(self, path: Path, data: Data) -> None:
        self.path, self.data, self.at = path, data, 4

    def damaged(self, problem: str) -> UserError:
        return UserError(f"{self.path} is truncated or damaged: {problem}. Download it again.")

    def take(self, count: int) -> bytes:
        if self.at + count > len(self.data):
            raise self.damaged(f"its header needs {count} bytes at offset {self.at}, and the file has {len(self.data)}")
        if self.at + count > MAX_HEADER_BYTES:
            raise self.damaged(f"its header is over the limit of {MAX_HEADER_BYTES >> 20} MiB")
        self.at += count
        return self.data[self.at - count : self.at]

    def number(self, code: str) -> Any:
        return struct.unpack("<" + code, self.take(struct.calcsize(code)))[0]

    def count(self, code: str, what: str, limit: int) -> int:
        count: int = self.number(code)
        if count > limit:
            raise self.damaged(f"its header claims {count} {what}, and the limit is {limit}")
        return count

    def string(self) -> str:
        return self.take(self.number("Q")).decode(errors="replace")

    def scalar_code(self, kind: int) -> str:
        if kind not in _SCALARS:
            raise self.damaged(f"the value type {kind} before offset {self.at} is unknown, or an array in an array")
        return _SCALARS[kind]

    def value(self) -> Any:
        kind = self.number("I")
        if kind == GGUFValueType.STRING:
            return self.string()
        if kind != GGUFValueType.ARRAY:
            return self.number(self.scalar_code(kind))
        kind, count = self.number("I"), self.count("Q", "items in an array", MAX_ARRAY_ITEMS)
        if kind != GGUFValueType.STRING:
            code = self.scalar_code(kind)
            return _Array(code, self.take(count * struct.calcsize(code)))
        data, end, unpack = self.data, self.at, _LENGTH.unpack
        try:
            for _ in range(count):
                end += 8 + unpack(data[end : end + 8])[0]
                if end > MAX_HEADER_BYTES:
                    break
        except struct.error:
            end += 8  # past the end of the file, which `take` reports
        return _Array(None, self.take(end - self.at))

    def tensor(self) -> tuple[str, QuantType, tuple[int, ...], int]:
        name = self.string()
        shape = tuple(self.number("Q") for _ in range(self.count("I", f"dimensions for {name!r}", 4)))[::-1]
        number = self.number("I")
        if number not in GGML_QUANT_SIZES:
            raise UserError(
                f"{self.path}: the tensor {name!r} has the unknown quantization type {number}. "
                "Use another quantization of this model."
            )
        kind = QuantType(number)
        if not shape or 0 in shape or shape[-1] % GGML_QUANT_SIZES[kind][0]:
            raise self.damaged(f"the shape {list(shape)} of {name!r} is not whole {kind.name} blocks")
        return name, kind, shape, self.number("Q")

    def header(self) -> Header:
        version = self.number("I")
        if version not in (2, 3):
            found = "a big-endian GGUF file" if version in (2 << 24, 3 << 24) else f"GGUF version {version}"
            raise UserError(f"{self.path} is {found}. Use a little-endian file of version 2 or 3.")
        n_tensors, n_keys = self.count("Q", "tensors", MAX_TENSORS), self.count("Q", "keys", MAX_KEYS)
        metadata = Metadata(self.path, {self.string(): self.value() for _ in range(n_keys)})
        entries = [self.tensor() for _ in range(n_tensors)]

        alignment = metadata.positive("general.alignment", int, GGUF_DEFAULT_ALIGNMENT)
        if alignment & (alignment - 1):
            raise metadata.error("general.alignment", f"should be a power of 2, but is {alignment}")
        start = self.at + -self.at % alignment
        tensors = {name: TensorInfo(name, kind, shape, self.path, start + at) for name, kind, shape, at in entries}
        if len(metadata.values) < n_keys or len(tensors) < n_tensors:
            raise self.damaged("two keys or two tensors have the same name")
        self.check_extents(sorted(tensors.values(), key=lambda info: info.offset), alignment)
        return Header(metadata, tensors, self.at)

    def check_extents(self, tensors: list[TensorInfo], alignment: int) -> None:
        for info in tensors:
            if info.offset + info.nbytes > len(self.data):
                end = info.offset + info.nbytes
                raise self.damaged(f"the tensor {info.name!r} ends at byte {end}, and the file has {len(self.data)}")
            if info.offset % alignment:
                raise self.damaged(f"the offset of the tensor {info.name!r} is not a multiple of {alignment}")
        for first, second in pairwise(tensors):
            if first.offset + first.nbytes > second.offset:
                raise self.damaged(f"the tensors {first.name!r} and {second.name!r} overlap")


def parse_header(path: Path, data: Data) -> Header:
    if data[:4] != b"GGUF":
        raise UserError(f"{path} is not a GGUF file: {_describe(data[:64])}")
    return _Parser(path, data).header()


def stored_keys(path: Path) -> dict[str, bytes]:
    """Each key and its value as the file has them, for a copy that keeps their types. `read_header` comes first."""
    with mapped(path) as data:
        parser, entries = _Parser(path, data), {}
        parser.take(12)  # the version and the number of tensors
        for _ in range(parser.count("Q", "keys", MAX_KEYS)):
            start, name, _ = parser.at, parser.string(), parser.value()
            entries[name] = data[start : parser.at]
        return entries


_with_vocabulary: deque[tuple[Header, object]] = deque(maxlen=2)  # a model's, and its draft model's


def read_header(path: Path) -> Header:
    """Finding a model, resuming and loading each ask for it. A large one is parsed again only if it has changed."""
    with mapped(path) as data:

        def state(header: Header) -> object:
            return len(data), zlib.crc32(data[: header.length])

        for header, before in tuple(_with_vocabulary):
            if header.path == path and state(header) == before:
                return header
        header = parse_header(path, data)
        if header.length > _SLOW_TO_PARSE:
            _with_vocabulary.append((header, state(header)))
        return header


@contextmanager
def mapped(path: Path) -> Iterator[Data]:
    try:
        with path.open("rb") as file:
            yield map_file(file) if file.read(1) else b""  # mmap refuses an empty file
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path in model=.") from error


def _describe(start: bytes) -> str:
    if not start:
        return "it is empty. Download it again."
    if not any(start):
        return "it starts with zeros, so it is damaged or incomplete. Download it again."
    if start.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer. Run `git lfs pull`, or use model=hf:org/repo."
    if start.lstrip().startswith(b"<"):
        return "it is an HTML page, saved in place of the download. Download the file itself, or use model=hf:org/repo."
    return f"it starts with {start[:4]!r}. For a safetensors model, give its folder."
