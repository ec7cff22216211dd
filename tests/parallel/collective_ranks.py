"""Four ranks, forked to share one import of torch, that sum and gather as if they were on the hosts of each layout."""

import math
import multiprocessing
import os
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from models.errors import RankLost
from models.ops.cpu import all_reduce
from models.ops.cpu.kernels import CpuKernels
from models.ops.cpu.library import installed_library
from parallel.comm.collectives import CpuCollectives
from parallel.machine.stopwatch import Stopwatch

FOLDER = Path(sys.argv[1])
SIZES = [0, 1, 4097, 3 * 65536 + 5]


def term(rank, size):
    return torch.randn(size, generator=torch.Generator().manual_seed(size + rank))


def check(rank, hosts, messages):
    collectives, sent, isend = CpuCollectives(dist.group.WORLD, Stopwatch(torch.device("cpu")), hosts), [], dist.isend
    for size in SIZES:
        collectives.summing(x := term(rank, size))()
        assert torch.allclose(x, sum(term(other, size) for other in range(4)), atol=1e-5)
        assert all(torch.equal(x, theirs) for theirs in collectives.gather(x))
    odd = torch.tensor([[-math.inf, math.nan, -0.0, 1e-310 * other] for other in range(4)], dtype=torch.float64)
    dist.isend = lambda *arguments, **options: sent.append(1) or isend(*arguments, **options)
    assert torch.equal(collectives.gather(odd[rank]).view(torch.int64), odd.view(torch.int64))
    dist.isend = isend
    assert len(sent) == messages[rank]
    collectives.close()
    return collectives.warning


def check_recording_and_loss(rank):
    kernels, stopwatch = CpuKernels(installed_library()), Stopwatch(torch.device("cpu"))
    collectives, x = CpuCollectives(dist.group.WORLD, stopwatch, "aaaa"), torch.zeros(2, 5)

    def step():
        out = x
        for _ in range(3):
            kernels.on_host(collectives.summing(out := kernels.add(out, x)))
        return out

    replay = kernels.record(step)
    assert len(replay.func.__self__.segments) == 1
    stopwatch.keep_marks(100)
    for value in (1, 2):
        x.fill_(value)
        with stopwatch.running():
            assert replay().eq(148 * value).all()
    assert [activity for _, activity in stopwatch.marks()].count("all-reduce") == 6
    if rank == 2:
        os._exit(0)
    with pytest.raises(RankLost):
        replay()


def main(rank):
    torch.set_num_threads(1 + rank % 2)
    dist.init_process_group("gloo", rank=rank, world_size=4, store=dist.FileStore(str(FOLDER / "store"), -1))
    all_reduce._FOLDER = FOLDER
    for hosts, messages in {"aaaa": [0] * 4, "aabb": [1, 0, 1, 0], "abbc": [2, 2, 0, 2], "abcd": [3] * 4}.items():
        assert check(rank, hosts, messages) is None
    all_reduce._FOLDER = FOLDER / "absent" if rank == 1 else FOLDER
    assert ("absent" in (check(rank, "aaaa", [3] * 4) or "")) == (rank == 1)
    all_reduce._FOLDER = Path(__file__)  # where even removing a file that is not there fails
    assert "Not a directory" in check(rank, "aaaa", [3] * 4)
    all_reduce._FOLDER = FOLDER
    check_recording_and_loss(rank)


os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
ranks = [multiprocessing.get_context("fork").Process(target=main, args=[rank], daemon=True) for rank in range(4)]
for process in ranks:
    process.start()
for process in ranks:
    process.join(120)
sys.exit(any(process.exitcode != 0 for process in ranks))
