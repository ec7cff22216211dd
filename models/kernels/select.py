"""Choose a back end."""

import logging

import torch

from models.errors import UserError
from models.kernels.check import agrees
from models.kernels.cpu.kernels import CpuKernels
from models.kernels.cpu.library import NotBuiltError, installed_library
from models.kernels.fallback import with_fallback
from models.kernels.interface import Kernels, Need
from models.kernels.reference.kernels import ReferenceKernels

logger = logging.getLogger(__name__)

_REMEDY = "Install a C compiler (gcc or clang), then install ggufrun again"


def select_kernels(
    name: str, device: torch.device, dtype: torch.dtype, cache_dtype: torch.dtype, needs: set[Need]
) -> tuple[Kernels, list[str]]:
    """The kernels called `name`, and the needs that wanted a fast kernel but run on the reference."""
    reference = ReferenceKernels(dtype)
    if name == "reference":
        return reference, []
    if device.type != "cpu":
        if name == "cpu":
            raise UserError(f"kernels=cpu cannot run on {device.type}. Use device=cpu or kernels=auto.")
        return reference, _labels(needs)

    try:
        fast = CpuKernels(installed_library())
    except NotBuiltError as error:
        if name == "cpu":
            raise UserError(f"kernels=cpu needs the C kernels, but {error}. {_REMEDY}, or use kernels=auto.") from None
        logger.warning("This run will be slow: it cannot use the C kernels, because %s. %s.", error, _REMEDY)
        return reference, _labels(needs)

    failed = {need for need in needs if not (fast.offers(need) and agrees(fast, need, cache_dtype))}
    if not failed:
        return fast, []
    if name == "cpu":
        raise UserError(
            f"kernels=cpu ({fast.path}) has no kernel that agrees with the reference for {', '.join(_labels(failed))}. "
            "Use kernels=auto, which runs those on the reference."
        )
    return with_fallback(fast, reference, failed), _labels(failed)


def _labels(needs: set[Need]) -> list[str]:
    return sorted(operation if kind is None else f"{operation} {kind.name}" for operation, kind in needs)
