"""Find and load the compiled kernels."""

import ctypes
from functools import cache
from importlib.util import find_spec

import torch  # noqa: F401 (loaded first, so that the library shares its OpenMP threads)

from models.ops.cpu.build import INSTRUCTION_SETS, LIBRARY, source_hash


class NotBuiltError(Exception):
    """The library cannot be used. The message says why."""


class Library:
    def __init__(self, file: str) -> None:
        try:
            self._c = ctypes.CDLL(file)
        except OSError as error:
            raise NotBuiltError(f"they cannot be loaded ({error})") from None
        self._c.ggufrun_source_hash.restype = ctypes.c_char_p
        if self._c.ggufrun_source_hash().decode() != source_hash():
            raise NotBuiltError(f"{file} was built from other sources")
        self.run = self._c.ggufrun_run
        pointer, integer = ctypes.c_void_p, ctypes.c_int64
        self.run.argtypes = [pointer, ctypes.POINTER(integer), integer, ctypes.c_int, pointer, integer]
        self.run.restype = integer

    def paths(self) -> list[str]:
        """The instruction sets that the library holds and this CPU runs, fastest first."""
        held = [each.name for each in INSTRUCTION_SETS if hasattr(self._c, f"ggufrun_{each.name}_has_type")]
        return [path for path in held if self._ask(f"runs_{path}")]

    def has_type(self, path: str, number: int) -> bool:
        return self._ask(f"{path}_has_type", number)

    def repacks(self, path: str, number: int) -> bool:
        return self._ask(f"{path}_repacks", number)

    def address(self, operation: str) -> int:
        return ctypes.cast(getattr(self._c, f"ggufrun_{operation}"), ctypes.c_void_p).value or 0

    def _ask(self, question: str, *arguments: int) -> bool:
        function = getattr(self._c, f"ggufrun_{question}")
        function.restype = ctypes.c_bool
        return function(*arguments)


@cache
def installed_library() -> Library:
    spec = find_spec(LIBRARY)
    if spec is None or spec.origin is None:
        raise NotBuiltError("they were not built when ggufrun was installed")
    return Library(spec.origin)
