"""What memory a rank has, and what it uses."""

import math
import re
import resource
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch

from models.errors import UserError, is_out_of_memory
from parallel.machine.cgroups import control_groups
from parallel.place import Place

_SAFE_MARGIN, _LEAST_MARGIN = 0.04, 0.01  # of a GPU, for graphs, fragmentation, and kernels that load later


@contextmanager
def needed_for(
    device: str, what: str, remedy: str = "Lower engine.max_batch_tokens or engine.context"
) -> Iterator[None]:
    """Turns running out of memory inside into a user's error that names `what`."""
    try:
        yield
    except (RuntimeError, MemoryError, OSError) as error:
        if not is_out_of_memory(error):
            raise
        raise UserError(f"There is no memory on {device} for {what}. {remedy}.") from error


def free_on(device: torch.device) -> int | None:
    """Free VRAM in bytes, or None for a CPU."""
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else None


def host_share(place: Place) -> int:
    """This rank's share of the host's memory, with what it has already taken."""
    return min([psutil.virtual_memory().available + place.local_size * rss(), *cgroup_limits()]) // place.local_size


def cgroup_limits(root: Path = Path("/")) -> Iterator[int]:
    """What Slurm or a container allows."""
    for folder in control_groups("memory", root):
        for name in ("memory.max", "memory.limit_in_bytes"):
            with suppress(OSError, ValueError):  # absent, or "max"
                yield int((folder / name).read_text())


def vram_left(worst_step: Callable[[], None], planned: int, sharers: int = 1) -> int:
    """This rank's share of the VRAM that stays free during the profile run, `worst_step`.

    The safety margin shrinks if the `planned` KV cache needs it. Asking for a smaller cache would not help, since
    weights would take its place.
    """
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    worst_step()
    torch.cuda.synchronize()
    step = torch.cuda.max_memory_reserved() - before
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    safe, most = ((free - int(margin * total)) // sharers - step for margin in (_SAFE_MARGIN, _LEAST_MARGIN))
    return max(0, safe, min(planned, most))


def address_space_left() -> float:
    """Under `ulimit -v` or `-d`, memory counts as soon as it is reserved, used or not."""
    used, left = psutil.Process().memory_info(), math.inf
    for kind, taken in (resource.RLIMIT_AS, used.vms), (resource.RLIMIT_DATA, getattr(used, "data", 0)):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            left = min(left, limit - taken)
    return left


def rss() -> int:
    return psutil.Process().memory_info().rss


def peak_rss() -> int:
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # Linux's ru_maxrss also counts the process that started this one.
    return int(re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]) << 10
