"""The one place where kernels start."""

from typing import Any

import torch
import triton
import triton.language as tl

from models.errors import UserError

PROGRAMS = 512  # enough to fill an H100, with about four on each of its 132 multiprocessors

DTYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}


def run(kernel: triton.JITFunction, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
    """Only the first axis of `grid` may grow with tokens or rows: the others end at 65,535. A grid may be empty."""
    try:
        if all(grid):
            kernel[grid](*args, enable_fp_fusion=True, **constants)  # not the default in every version of Triton
    except triton.TritonError as error:
        raise UserError(f"Triton cannot run {kernel.__name__} on this card: {error}. Use kernels=reference.") from error
