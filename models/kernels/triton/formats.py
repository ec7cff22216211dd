"""How each type is unpacked, and a packed weight as the argument of a kernel."""

import math
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from gguf import GGML_QUANT_SIZES, quants
from gguf import GGMLQuantizationType as QuantType
from torch import Tensor

from models.kernels.reference.dequantize import grid_of
from models.kernels.triton import unpack_linear as linear
from models.kernels.triton import unpack_tables as tables
from models.kernels.triton.fields import plain_runs
from models.weights.packed import Packed

RUN = 16  # values that a thread unpacks together; no type changes its scale within them

FLOATS = {QuantType.F32: tl.float32, QuantType.F16: tl.float16, QuantType.BF16: tl.bfloat16}

# Each takes pointers to blocks [rows, runs], the place of each run in its block [1, runs], and the type's table.
# It gives (values [rows, runs, 16], scale [rows, runs], offset or None), and a weight is value * scale + offset.
_UNPACK = {
    QuantType.Q4_0: linear.q4_0,
    QuantType.Q4_1: linear.q4_1,
    QuantType.Q5_0: linear.q5_0,
    QuantType.Q5_1: linear.q5_1,
    QuantType.Q8_0: linear.q8_0,
    QuantType.Q2_K: linear.q2_k,
    QuantType.Q3_K: linear.q3_k,
    QuantType.Q4_K: linear.q4_k,
    QuantType.Q5_K: linear.q5_k,
    QuantType.Q6_K: linear.q6_k,
    QuantType.TQ1_0: linear.tq1_0,
    QuantType.TQ2_0: linear.tq2_0,
    QuantType.IQ4_NL: tables.iq4_nl,
    QuantType.IQ4_XS: tables.iq4_xs,
    QuantType.MXFP4: tables.mxfp4,
    QuantType.IQ2_XXS: tables.iq2_xxs,
    QuantType.IQ2_XS: tables.iq2_xs,
    QuantType.IQ2_S: tables.iq2_s,
    QuantType.IQ3_XXS: tables.iq3_xxs,
    QuantType.IQ3_S: tables.iq3_s,
    QuantType.IQ1_S: tables.iq1_s,
    QuantType.IQ1_M: tables.iq1_m,
}
TYPES = frozenset(FLOATS) | frozenset(_UNPACK)


class Matrices(NamedTuple):
    """A stack of packed matrices. Triton flattens a tuple into arguments, and compiles for each set of constants."""

    data: Tensor
    table: Tensor | None
    matrix_stride: int  # bytes
    row_stride: int
    rows: int
    columns: int
    unpack: triton.JITFunction | tl.constexpr  # a function, or the dtype of a type without blocks
    block_runs: tl.constexpr  # 0 for a type without blocks
    block_bytes: tl.constexpr

    @classmethod
    def of(cls, weight: Packed) -> "Matrices":
        """`weight` is [rows, columns], or a stack of such."""
        data, kind = weight.data, weight.type
        block, size = GGML_QUANT_SIZES[kind]
        strides = data.stride(0) if data.ndim == 3 else 0, data.stride(-2)
        # The unpacking functions count on this, and a misaligned load would end the process's CUDA context.
        assert not data.numel() or math.gcd(data.data_ptr(), *strides) % math.gcd(size, 16) == 0
        # Wrapped in a constexpr, a function would count in Triton's disk cache by its name, and not by its source.
        unpack = tl.constexpr(FLOATS[kind]) if kind in FLOATS else _UNPACK[kind]
        constants = unpack, tl.constexpr(block // RUN), tl.constexpr(size)
        return cls(data, _table(kind, data.device), *strides, weight.shape[-2], weight.shape[-1], *constants)


@cache
def _table(kind: QuantType, device: torch.device) -> Tensor | None:
    values: Any
    match kind:
        case QuantType.IQ4_NL | QuantType.IQ4_XS:
            values = quants.IQ4_NL.kvalues
        case QuantType.MXFP4:
            values = quants.MXFP4.kvalues
        case QuantType.IQ1_S | QuantType.IQ1_M:
            values = grid_of("IQ1_S") + 1
        case QuantType.IQ2_XXS | QuantType.IQ2_XS | QuantType.IQ2_S | QuantType.IQ3_XXS | QuantType.IQ3_S:
            values = grid_of(kind.name)
        case _:
            return None
    return torch.tensor(np.array(values, np.int8).ravel(), device=device)


@triton.jit
def load_runs(
    weight: Matrices, matrix: tl.tensor, rows: tl.tensor, first_run: tl.tensor, RUNS: tl.constexpr
) -> tl.tuple:
    """(values, scale, offset) of `RUNS` runs in each of `rows`.

    What lies past an edge of the matrix comes as zeros or as a repeat of the edge, so that unpacking needs no masks.
    """
    starts = weight.data + matrix.to(tl.int64) * weight.matrix_stride
    starts += tl.minimum(rows, weight.rows - 1).to(tl.int64)[:, None] * weight.row_stride
    runs = first_run + tl.arange(0, RUNS)[None, :]
    if weight.block_runs == 0:
        values = plain_runs(starts.to(tl.pointer_type(weight.unpack)), runs, weight.columns)
        return values, tl.full((1, 1), 1.0, tl.float32), None
    else:
        runs = tl.minimum(runs, weight.columns // 16 - 1)
        blocks = starts + runs // weight.block_runs * weight.block_bytes
        return weight.unpack(blocks, runs & weight.block_runs - 1, weight.table)


@triton.jit
def load_tile(
    weight: Matrices, matrix: tl.tensor, rows: tl.tensor, first_run: tl.tensor, RUNS: tl.constexpr
) -> tl.tensor:
    """Those runs as float32 weights, [rows, 16 * RUNS]."""
    values, scale, offset = load_runs(weight, matrix, rows, first_run, RUNS)
    values *= scale[:, :, None]
    if offset is not None:
        values += offset[:, :, None]
    return values.reshape(rows.shape[0], 16 * RUNS)
