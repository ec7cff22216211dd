"""The roofline of `task=bench`: what a rank's device can do at best, and what its stage asks of it."""

import math
import time
from collections.abc import Callable
from typing import NamedTuple

import torch

from models.stage import Stage, weights_of
from models.weights.slices import Matrix
from parallel.machine import hardware

_READ_BYTES = 1 << 29  # well past any cache
_ROUNDS = 5


class Rates(NamedTuple):
    bandwidth: float  # bytes a second
    rate: float  # operations a second


def measure(device: torch.device, dtype: torch.dtype) -> Rates:
    """Takes 512 MiB, so it comes before the weights are loaded."""
    rates = Rates(_bandwidth(device), _matmul_rate(device, dtype))
    hardware.release()
    return rates


def _bandwidth(device: torch.device) -> float:
    data = torch.ones(_READ_BYTES // 4, device=device).view(-1, 1 << 13)
    # A sum is the faster on a GPU. A CPU needs the several streams of a product to fill its memory queues.
    return _READ_BYTES / min(best_seconds(data.sum, device), best_seconds(lambda: data @ data[0], device))


def _matmul_rate(device: torch.device, dtype: torch.dtype) -> float:
    size = 8192 if device.type == "cuda" else 1024
    square = torch.randn(size, size, dtype=dtype, device=device)
    return 2 * size**3 / best_seconds(lambda: square @ square, device)


def least_seconds(stage: Stage, rates: Rates) -> dict[str, float]:
    """Lower bounds on a token's time: reading the weights once, and multiplying by them."""
    matrices = [weight for weight in weights_of(stage) if isinstance(weight, Matrix)]
    read = sum(matrix.usage * matrix.slice.nbytes for matrix in matrices)
    # A prompt's tokens pass the blocks, but not the head. Attention's own products are left out.
    matrices = [weight for weight in weights_of(stage.blk) if isinstance(weight, Matrix)]
    operations = sum(2 * matrix.usage * math.prod(map(len, matrix.slice.ranges)) for matrix in matrices)
    return {"read_s": read / rates.bandwidth, "multiply_s": operations / rates.rate}


def best_seconds(action: Callable[[], object], device: torch.device) -> float:
    synchronize = torch.get_device_module(device).synchronize
    repeats = 20 if device.type == "cuda" else 1  # to hide the launch
    times = []
    for _ in range(_ROUNDS):
        synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            action()
        synchronize()
        times.append((time.perf_counter() - start) / repeats)
    return min(times)
