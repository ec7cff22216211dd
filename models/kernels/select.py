"""Choose a back end."""

import logging
from typing import TYPE_CHECKING

import torch

from models.errors import UserError
from models.kernels.check import agrees, label
from models.kernels.cpu.kernels import CpuKernels
from models.kernels.cpu.library import NotBuiltError, installed_library
from models.kernels.fallback import with_fallback
from models.kernels.graphs import Graphs
from models.kernels.interface import Kernels, Need
from models.kernels.reference.kernels import ReferenceKernels

if TYPE_CHECKING:
    from models.kernels.triton.kernels import TritonKernels

logger = logging.getLogger(__name__)


class _UnavailableError(Exception):
    """Why a back end cannot run here, and the remedy."""


def select_kernels(
    name: str, device: torch.device, dtype: torch.dtype, cache_dtype: torch.dtype, needs: set[Need]
) -> tuple[Kernels, list[str]]:
    """The kernels called `name`, and the needs that wanted a fast kernel but run on the reference."""
    reference = ReferenceKernels(dtype)
    if name == "reference":
        return reference, []
    wanted = name if name != "auto" else "cpu" if device.type == "cpu" else "triton"
    try:
        fast = _cpu_kernels(device) if wanted == "cpu" else _triton_kernels(device, dtype)
    except _UnavailableError as error:
        cause, remedy = error.args
        if name != "auto":
            raise UserError(f"kernels={name} cannot run, because {cause}. {remedy}, or use kernels=auto.") from None
        logger.warning("This run will be slow: it cannot use the %s kernels, because %s. %s.", wanted, cause, remedy)
        return reference, _labels(needs)

    failed = {need for need in needs if not (fast.offers(need) and agrees(fast, need, cache_dtype, device))}
    if not failed:
        return fast, []
    if name != "auto":
        raise UserError(
            f"kernels={name} has no kernel that agrees with the reference for {', '.join(_labels(failed))}. "
            "Use kernels=auto, which runs those on the reference."
        )
    return with_fallback(fast, reference, failed), _labels(failed)


def _cpu_kernels(device: torch.device) -> CpuKernels:
    if device.type != "cpu":
        raise _UnavailableError(f"the device is {device.type}", "Use device=cpu")
    try:
        return CpuKernels(installed_library())
    except NotBuiltError as error:
        raise _UnavailableError(error, "Install a C compiler (gcc or clang), then install ggufrun again") from None


def _triton_kernels(device: torch.device, dtype: torch.dtype) -> "TritonKernels":
    try:
        import triton  # slow to import, and absent from PyTorch's builds for the CPU
    except ImportError as error:
        raise _UnavailableError(f"triton cannot be imported ({error})", "Install the triton package") from None
    if device.type == "cpu" and not triton.knobs.runtime.interpret:
        raise _UnavailableError("the device is cpu", "Use device=cuda, or set TRITON_INTERPRET=1 to test it slowly")
    from models.kernels.triton.kernels import TritonKernels

    return TritonKernels(dtype, Graphs() if device.type == "cuda" else None)


def _labels(needs: set[Need]) -> list[str]:
    return sorted(set(map(label, needs)))
