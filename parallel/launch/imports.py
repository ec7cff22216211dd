"""A program's first heavy imports."""

import ctypes
import gc
import importlib.util
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def preload_torch() -> None:
    """Load torch's largest library on another core: an eighth of `import torch`, and the only part without Python.

    The library reads the environment, so set no variable before torch is imported. What fails is left to that import.
    """
    if "torch" in sys.modules or (spec := importlib.util.find_spec("torch")) is None or spec.origin is None:
        return
    _set_up_openmp()
    folder = Path(spec.origin).with_name("lib")
    dlopen = ctypes.CDLL(None).dlopen  # unlike `CDLL(path)`, it lets other threads run
    dlopen.restype = ctypes.c_void_p

    def load() -> None:  # in torch's own order and modes
        if dlopen(bytes(folder / "libtorch_global_deps.so"), os.RTLD_NOW | os.RTLD_GLOBAL):
            dlopen(bytes(folder / "libtorch_cpu.so"), os.RTLD_NOW)

    threading.Thread(target=load, name="preload").start()


@contextmanager
def importing_torch() -> Iterator[None]:
    """Left on, the collector walks torch's objects again and again, and once more at exit: a third of a short run."""
    if "torch" in sys.modules:
        yield
        return
    _set_up_openmp()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _set_up_openmp() -> None:
    """OpenMP reads these variables once, when torch loads it."""
    # Ranks share out the cores themselves. OpenMP would bind them all to the first one.
    for name in ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY"):
        os.environ.pop(name, None)
    # By default a waiting thread spins for milliseconds. On a busy host it may be in the way of the one it waits for.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "1000")
