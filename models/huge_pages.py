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
