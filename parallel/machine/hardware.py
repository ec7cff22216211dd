"""A rank's device, threads and number formats."""

import gc

import torch

from models.errors import UserError
from parallel.machine.cores import default_threads
from parallel.place import Place


def device_type(name: str, kernels: str) -> str:
    if name != "auto":
        return name
    return "cuda" if kernels != "cpu" and torch.cuda.is_available() else "cpu"


def bind(kind: str, threads: int | None, place: Place, share_gpus: bool = False) -> torch.device:
    """Take this rank's GPU, or its share of the cores."""
    torch.set_num_threads(threads or default_threads(place))
    if kind == "cpu":
        return torch.device("cpu")
    gpus = torch.cuda.device_count()
    if gpus < (1 if place.by_srun or share_gpus else place.local_size):
        raise UserError(
            f"device=cuda needs a GPU for each of this host's {place.local_size} rank(s), and PyTorch sees {gpus}. "
            + ("Use fewer ranks, share_gpus=true" if gpus else "Install a CUDA build of PyTorch")
            + ", or use device=cpu."
        )
    torch.cuda.set_device(place.local_rank % gpus)
    return torch.device("cuda", place.local_rank % gpus)


def sharers(device: torch.device, place: Place, share_gpus: bool) -> int:
    """How many ranks use this GPU."""
    if device.type != "cuda" or not share_gpus:
        return 1
    return len(range(device.index, place.local_size, torch.cuda.device_count()))


def dtypes(name: str, device: torch.device) -> tuple[torch.dtype, torch.dtype]:
    """The type of products with weights, and that of the KV cache."""
    if name != "auto":
        return getattr(torch, name), getattr(torch, name)
    if device.type == "cpu":
        return torch.float32, torch.float16
    half = torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    return half, half


def release() -> None:
    """Frees the VRAM of a model that is gone, for other processes and for the next model's NCCL."""
    if torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()


def describe(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else f"{torch.get_num_threads()} CPU thread(s)"
