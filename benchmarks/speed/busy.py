"""Decoding and training beside busy processes: python benchmarks/speed/busy.py MODEL.gguf.

With a fair scheduler, n threads on n cores beside b busy processes get n / (n + b) of the machine. The CPU time shows
whether the job also wastes what it gets.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from runs import GGUFRUN, WORK, ours, run

ROWS = Path(__file__).parents[2] / "examples/finetune/pirate.jsonl"


@contextmanager
def busy_processes(count: int) -> Iterator[None]:
    with ExitStack() as stack:
        for _ in range(count):
            process = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            stack.callback(process.kill)
        yield


def train(model: Path) -> tuple[float, float]:
    """The wall-clock and the CPU seconds of a whole command."""
    before, start = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]), time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        files = f"model={model}", f"input={ROWS}", f"output={folder}/adapter"
        run(*GGUFRUN, "task=finetune", *files, "device=cpu", "finetune.steps=3", "finetune.batch_size=1")
    return time.perf_counter() - start, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="with a chat template")
    parser.add_argument("--busy", type=int, nargs="+", default=[0, 1, 2, 4])
    given = parser.parse_args()

    cores = len(os.sched_getaffinity(0))
    for count in given.busy:
        with busy_processes(count):
            rate, (wall, cpu) = ours(given.model, WORK["decode"]), train(given.model)
        share = cores / (cores + count)
        print(f"{count} busy, fair share {share:.2f}: {rate:.1f} tokens/s; training {wall:.1f} s, {cpu:.1f} s of CPU")


if __name__ == "__main__":
    main()
