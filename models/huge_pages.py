"""Host memory in huge pages, which are many times quicker to touch first. Untouched ones cost nothing."""

import mmap
from contextlib import suppress

import numpy as np


def map_memory(size: int, purpose: str = "the CPU kernels") -> np.ndarray:
    try:
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"cannot allocate {size:,} bytes for {purpose}: {error}") from None
    with suppress(AttributeError, OSError):  # only Linux has them, and not every build
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8)


def give_back(memory: np.ndarray) -> None:
    """Frees what `map_memory` gave, whoever still refers to it. Its contents are lost."""
    assert isinstance(memory.base, memoryview) and isinstance(memory.base.obj, mmap.mmap)
    memory.base.obj.madvise(mmap.MADV_DONTNEED)
