"""A fast back end with some of its needs met by the reference."""

from typing import Any

from models.kernels.check import label
from models.kernels.interface import Kernels, Need
from models.weights.packed import Packed


def with_fallback(fast: Kernels, reference: Kernels, replaced: set[Need]) -> Kernels:
    """The result does not record, because the reference runs each operation at once."""
    labels = set(map(label, replaced))  # attention is replaced whole, whichever of its shapes failed

    def dispatcher(operation: str) -> staticmethod:
        def dispatch(*args: Any, **kwargs: Any) -> Any:
            kind = next((value.type for value in (*args, *kwargs.values()) if isinstance(value, Packed)), None)
            return getattr(reference if label((operation, kind)) in labels else fast, operation)(*args, **kwargs)

        return staticmethod(dispatch)

    return type("FallbackKernels", (Kernels,), {name: dispatcher(name) for name in Kernels.__abstractmethods__})()
