"""Compare a back end with the reference on small random input, one need at a time."""

import logging
from collections.abc import Callable

import torch
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as QuantType
from torch import Tensor

from models.batch import Batch, Chunk
from models.cache import PAGE, LayerCache
from models.kernels.interface import Kernels, Need, Rotation, Routing
from models.kernels.reference.kernels import ReferenceKernels
from models.kernels.samples import random_weight
from models.weights.packed import Packed

logger = logging.getLogger(__name__)

# Of the error's norm to the result's. Rounding activations to 8 bits gives 0.007.
_QUANTIZED_TOLERANCE, _TOLERANCE = 0.02, 0.005
_TOKENS, _HEADS, _SIZE, _ROWS, _COLUMNS = 5, 2, 32, 19, 512


def agrees(kernels: Kernels, need: Need, cache_dtype: torch.dtype, device: torch.device) -> bool:
    operation, kind = need

    def run(back_end: Kernels, place: torch.device) -> list[Tensor]:
        if kind is None:
            return _run_plain(operation, cache_dtype, back_end, place)
        counts = kernels.token_counts
        return [part for tokens in counts for part in _run_weighted(operation, kind, tokens, back_end, place)]

    try:
        results = [result.cpu() for result in run(kernels, device)]
    except Exception as error:  # a compiler or a driver may raise anything
        logger.warning("The fast kernel for %s failed: %s", label(need), error)
        return False
    tolerance = _TOLERANCE if kind is None or GGML_QUANT_SIZES[kind][0] == 1 else _QUANTIZED_TOLERANCE
    return all(
        ours.shape == expected.shape and (ours - expected).norm() <= tolerance * expected.norm()
        for ours, expected in zip(results, run(ReferenceKernels(), torch.device("cpu")), strict=True)
    )


def label(need: Need) -> str:
    operation, kind = need
    return operation if kind is None else f"{operation} {kind.name}"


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
    batch = Batch.of([Chunk([0] * (_TOKENS - 1), 4 * PAGE - 2, [3, 0, 5, 1, 4]), Chunk([0], 2, [2])], device)
    keys, values = random(2, 6, _HEADS, PAGE, _SIZE).to(cache_dtype)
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
            kernels.store(x, keys, batch.slots, rotations[0])
            return [keys.float()]
        case "attention":
            decode = Batch.of([Chunk([0], 12 * PAGE - 3, [3, 0, 5, 1] * 3), Chunk([0], 2, [2])], device)
            latents, queries = random(6, 1, PAGE, 576).to(cache_dtype), random(_TOKENS, _HEADS, 576)
            grouped, latent = LayerCache(keys, values), LayerCache(latents, latents[..., :512])
            return [
                kernels.attention(q[: step.n_tokens], cache, step, q.shape[2] ** -0.5, 2, offset)
                for q, cache, offset in ((x, grouped, 1), (queries, latent, 0))
                for step in (batch, decode)
            ]
    raise AssertionError(f"no check for {operation}")
