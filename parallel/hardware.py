"""A rank's device, threads, number formats and memory."""

import re
import resource
import sys
from pathlib import Path

import psutil
import torch

from models.errors import UserError
from parallel.place import Place

_CUDA_RESERVE = 2 << 30  # bytes kept from the cache, for activations, unpacked weights and NCCL


def device_type(name: str) -> str:
    return name if name != "auto" else "cuda" if torch.cuda.is_available() else "cpu"


def bind(kind: str, threads: int | None, place: Place) -> torch.device:
    """Take this rank's card, or its share of the cores."""
    if threads is None:
        import joblib  # slow to import, and needed only here

        threads = max(1, joblib.cpu_count(only_physical_cores=True) // place.local_size)
    torch.set_num_threads(threads)
    if kind == "cpu":
        return torch.device("cpu")
    if place.local_size > (cards := torch.cuda.device_count()):
        raise UserError(
            f"device=cuda needs a card for each of this host's {place.local_size} rank(s), and PyTorch sees {cards}. "
            "Use fewer ranks, or device=cpu."
        )
    torch.cuda.set_device(place.local_rank)
    return torch.device("cuda", place.local_rank)


def dtypes(name: str, device: torch.device) -> tuple[torch.dtype, torch.dtype]:
    """For products with weights, and for the cache."""
    if name != "auto":
        return getattr(torch, name), getattr(torch, name)
    if device.type == "cpu":
        return torch.float32, torch.float16
    half = torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    return half, half


def host_memory(place: Place) -> int:
    """This rank's share of the host's available memory."""
    return psutil.virtual_memory().available // place.local_size


def cache_memory(device: torch.device, host_share: int, weight_bytes: int) -> int:
    """The most that the cache may take, once the weights are loaded."""
    if device.type == "cuda":
        free = torch.cuda.mem_get_info(device)[0]
        return max(free - _CUDA_RESERVE, free // 2)
    # Mapped weights give way when memory is short, so some is left for the cache however large they are.
    return max((host_share - weight_bytes) // 2, host_share // 8)


def peak_rss() -> int:
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # Linux's ru_maxrss also counts the process that started this one.
    return int(re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]) << 10
