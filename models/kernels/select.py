"""Choose a back end."""

import torch

from models.kernels.interface import Kernels, Need
from models.kernels.reference.kernels import ReferenceKernels


def select_kernels(
    name: str, device: torch.device, dtype: torch.dtype, cache_dtype: torch.dtype, needs: set[Need]
) -> tuple[Kernels, list[str]]:
    """The kernels called `name`, and the needs that wanted a fast kernel but run on the reference."""
    labels = sorted(operation if kind is None else f"{operation} {kind.name}" for operation, kind in needs)
    return ReferenceKernels(dtype), [] if name == "reference" else labels
