"""Compare a back end with the reference on small random input, one need at a time."""

import logging
from collections.abc import Callable

import torch
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as QuantType
from torch import Tensor

from models.batch import Batch, Chunk
from models.cache import BLOCK, PAGE, CacheShape
from models.errors import is_out_of_memory
from models.kernels.interface import AttentionShape, Kernels, Need, Rotation, Routing
from models.kernels.reference.kernels import ReferenceKernels
from models.kernels.samples import random_weight
from models.weights.packed import Packed

logger = logging.getLogger(__name__)

# Of the error's norm to the result's. Rounding activations to 8 bits gives 0.007.
_QUANTIZED_TOLERANCE, _TOLERANCE = 0.02, 0.005
_TOKENS, _HEADS, _SIZE, _ROWS, _COLUMNS = 5, 2, 32, 19, 512
_PREFILL = [Chunk([0] * (_TOKENS - 1), 4 * PAGE - 2, [3, 0, 5, 1, 4]), Chunk([0], 2, [2])]
_DECODE = [Chunk([0], 12 * PAGE - 3, [3, 0, 5, 1] * 3), Chunk([0], 2, [2])]


def agrees(kernels: Kernels, need: Need, cache_dtype: torch.dtype, device: torch.device) -> bool:
    operation, kind = need

    def run(back_end: Kernels, place: torch.device) -> list[Tensor]:
        if kind is None:
            return _run_plain(operation, cache_dtype, back_end, place)
        if isinstance(kind, AttentionShape):
            return _run_attention(kind, cache_dtype, back_end, place)
        counts = kernels.token_counts
        return [part for tokens in counts for part in _run_weighted(operation, kind, tokens, back_end, place)]

    try:
        results = [result.cpu() for result in run(kernels, device)]
    except Exception as error:  # a compiler or a driver may raise anything
        if is_out_of_memory(error):
            raise
        logger.warning("The fast kernel for %s failed: %s", label(need), error)
        return False
    tolerance = _QUANTIZED_TOLERANCE if isinstance(kind, QuantType) and GGML_QUANT_SIZES[kind][0] > 1 else _TOLERANCE
    return all(
        ours.shape == expected.shape and (ours - expected).norm() <= tolerance * expected.norm()
        for ours, expected in zip(results, run(ReferenceKernels(), torch.device("cpu")), strict=True)
    )


def label(need: Need) -> str:
    operation, kind = need
    return f"{operation} {kind.name}" if isinstance(kind, QuantType) else operation


def _random_source(device: torch.device) -> Callable[..., Tensor]:
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator).to(device)


def _run_weighted(operation: str, kind: QuantType, tokens: int, kernels: Kernels, device: torch.device) -> list[Tensor]:
    random = _random_source(device)
    weight = Packed(random_weight(kind, _HEADS, _ROWS, _COLUMNS).data.to(device), kind)
    x = random(tokens, _HEADS, _COLUMNS)
    choices = [[1, 2], [0, 1], [1, 3], [3, 1], [1, 0]]  # of the experts held, one gets 5 tokens and one gets 1
    chosen = torch.tensor((choices * tokens)[:tokens], dtype=torch.int32, device=device)
    match operation:
        case "embed":
            return [kernels.embed(chosen.flatten(), weight[0], 1)]
        case "matmul":
            return [kernels.matmul(x[:, 0], weight[0], random(_ROWS)), kernels.matmul(x[:, 1], weight[1])]
        case "head_matmul":
            return [kernels.head_matmul(x, weight, False), kernels.head_matmul(x[..., :_ROWS], weight, True)]
        case "to_experts":
            return [kernels.to_experts(x[:, 0], weight, chosen, 1)]
        case "from_experts":
            return [kernels.from_experts(x, weight, chosen, 1, random(tokens, _HEADS))]
    raise AssertionError(f"no check for {operation}")


def _run_plain(operation: str, cache_dtype: torch.dtype, kernels: Kernels, device: torch.device) -> list[Tensor]:
    random = _random_source(device)
    x, y = random(2, _TOKENS, _HEADS, _SIZE)
    rotations = [Rotation(random(_TOKENS, 12), random(_TOKENS, 12), pairs) for pairs in (False, True)]
    match operation:
        case "route":
            routings = Routing(3), Routing(3, True, True, 2.5, 4, 2)
            return [part.float() for routing in routings for part in kernels.route(x[:, 0], y[0, 0], routing)]
        case "norm":
            return [kernels.norm(x, y[0, 0], None, 1e-5, False), kernels.norm(x, y[0], y[1], 1e-5, True)]
        case "swiglu":
            return [kernels.swiglu(x, y)]
        case "add":
            return [kernels.add(x[:, 0], y[:, 0]), kernels.add(x[:, 0], y[:, 0], y[:, 1, :1])]
        case "concat":
            return [kernels.concat(x, y)]
        case "rope":
            return [kernels.rope(x, rotation) for rotation in rotations]
        case "store":
            return [_run_store(cache_dtype, transient, rotations[0], kernels, device) for transient in (False, True)]
    raise AssertionError(f"no check for {operation}")


def _run_store(
    dtype: torch.dtype, transient: bool, rotation: Rotation, kernels: Kernels, device: torch.device
) -> Tensor:
    """Rows of two blocks and a half, whose values are large beside those that must be left as they are."""
    random, size = _random_source(device), 5 * BLOCK // 2
    keys = CacheShape(_HEADS, size, size, transient=transient).allocate(6, dtype, device).keys
    keys[:] = random(*keys.shape)
    kernels.store(10 * random(_TOKENS, _HEADS, size), keys, Batch.of(_PREFILL, device).slots, rotation)
    return keys.float()


def _run_attention(shape: AttentionShape, dtype: torch.dtype, kernels: Kernels, device: torch.device) -> list[Tensor]:
    """At the model's own sizes, because they decide whether a kernel fits a card."""
    random, cache = _random_source(device), shape.cache.allocate(6, dtype, device)
    for part in (cache.keys, cache.values):
        part[:] = random(*part.shape)
    q, scale = random(_TOKENS, shape.heads, shape.cache.key_size), shape.cache.key_size**-0.5
    batches = Batch.of(_PREFILL, device), Batch.of(_DECODE, device)
    return [kernels.attention(q[: step.n_tokens], cache, step, scale, shape.group, shape.offset) for step in batches]
