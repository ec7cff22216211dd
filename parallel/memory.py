"""What memory a rank has, and how much of it the cache may take."""

import re
import resource
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from parallel.place import Place

_LIMIT_FILES = {"": "sys/fs/cgroup{}/memory.max", "memory": "sys/fs/cgroup/memory{}/memory.limit_in_bytes"}  # v2, v1
_CARD_MARGIN = 0.04  # of a card, for graphs, fragmentation, and kernels that load later


def host_share(place: Place) -> int:
    """This rank's share of the host's available memory."""
    return min([psutil.virtual_memory().available, *cgroup_limits()]) // place.local_size


def cgroup_limits(root: Path = Path("/")) -> Iterator[int]:
    """What Slurm or a container allows: the memory limits of this process's control groups and their parents."""
    own = root / "proc/self/cgroup"
    for line in own.read_text().splitlines() if own.exists() else []:
        _, controllers, group = line.split(":", 2)
        if controllers in _LIMIT_FILES:
            for folder in (Path(group), *Path(group).parents):
                with suppress(OSError, ValueError):  # absent, or "max"
                    yield int((root / _LIMIT_FILES[controllers].format(folder)).read_text())


def left_on_host(share: int, weight_bytes: int) -> int:
    # Mapped weights give way when memory is short, so some is left for the cache however large they are.
    return max((share - weight_bytes) // 2, share // 8)


def left_on_card(worst_step: Callable[[], None]) -> int:
    """What stays free while the heaviest step runs."""
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    worst_step()
    torch.cuda.synchronize()
    step = torch.cuda.max_memory_reserved() - before
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    return max(0, free - step - int(_CARD_MARGIN * total))


def peak_rss() -> int:
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # Linux's ru_maxrss also counts the process that started this one.
    return int(re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]) << 10
