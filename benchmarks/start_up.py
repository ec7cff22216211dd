"""How long ggufrun takes to start, beside `import torch`. The commands take turns, so that noise falls on all.

python benchmarks/start_up.py MODEL.gguf [KEY=VALUE ...]
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

GGUFRUN = [sys.executable, "-m", "launcher"]


def seconds(command: list[str]) -> tuple[float, float]:
    """Until the first byte of its output, and until it has ended."""
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, bufsize=0) as process:
        assert process.stdout is not None
        process.stdout.read(1)
        first = time.perf_counter() - start
        process.stdout.read()
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return first, time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--rounds", type=int, default=7)
    given = parser.parse_args()

    with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as rows:
        print('{"prompt": "Hello"}', file=rows, flush=True)
        run = [*GGUFRUN, f"model={given.model}", "sampling.max_tokens=1", *given.overrides]
        commands = {
            "import torch": [sys.executable, "-c", "import torch; print(flush=True)"],
            "--help": [*GGUFRUN, "--help"],
            "prompt=": [*run, "prompt=Hello"],
            "input=": [*run, f"input={rows.name}"],
        }
        # The first round only warms the page cache.
        _, *rounds = [{name: seconds(words) for name, words in commands.items()} for _ in range(given.rounds + 1)]

    print(f"{'median seconds':14} {'first output':>12} {'exit':>6}")
    for name in commands:
        first, end = map(statistics.median, zip(*(times[name] for times in rounds), strict=True))
        print(f"{name:14} {first:12.2f} {end:6.2f}")


if __name__ == "__main__":
    main()
