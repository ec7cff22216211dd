"""Tokens a second on one rank, beside llama.cpp. The two take turns, so that noise falls on both.

python benchmarks/versus.py MODEL.gguf PATH/TO/llama-bench
"""

import argparse
import json
import random
import statistics
import subprocess
from pathlib import Path

from launcher import Engine

PROMPT, NEW = 512, 128  # tokens


def ours(model: Path, threads: int) -> dict[str, float]:
    """From a fresh engine with no warm-up, sampling included."""
    rates = {}
    for phase, length, new in (("prefill", PROMPT, 1), ("decode", 1, NEW + 1)):
        with Engine(model, device="cpu", threads=threads, kernels="cpu") as engine:
            [row] = engine.generate(
                {"prompt_ids": random.choices(range(259), k=length)}, max_tokens=new, ignore_eos=True
            )
            report = engine.report()
        assert len(row["token_ids"]) == new
        rates[phase] = report[f"{phase}_tokens"] / report[f"{phase}_s"]
    return rates


def theirs(program: Path, model: Path, threads: int) -> dict[tuple[str, int], float]:
    """With and without flash attention."""
    options = ["-m", model, "-t", threads, "-p", PROMPT, "-n", NEW, "-fa", "0,1", "-r", 1, "-o", "json"]
    done = subprocess.run([program, *map(str, options)], capture_output=True, check=True)
    runs = json.loads(done.stdout)
    return {("prefill" if run["n_prompt"] else "decode", run["flash_attn"]): run["avg_ts"] for run in runs}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("llama_bench", type=Path)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()

    rounds = [
        (ours(given.model, given.threads), theirs(given.llama_bench, given.model, given.threads))
        for _ in range(given.rounds)
    ]
    for phase in ("prefill", "decode"):
        own = statistics.median(rates[phase] for rates, _ in rounds)
        peer = max(statistics.median(rates[key] for _, rates in rounds) for key in rounds[0][1] if key[0] == phase)
        print(f"{given.model.stem} {phase}: ggufrun {own:.1f}, llama.cpp {peer:.1f}, {own / peer:.2f}x")


if __name__ == "__main__":
    main()
