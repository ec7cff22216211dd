"""Tokens a second on one rank, beside llama.cpp and its forks.

python benchmarks/speed/versus.py MODEL.gguf --peers FOLDER...    each holds llama-bench and llama-batched-bench
"""

import argparse
from functools import partial
from pathlib import Path

from runs import WORK, best_settings, medians, ours, theirs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--peers", type=Path, nargs="+", required=True)
    parser.add_argument("--work", nargs="+", choices=WORK, default=["decode", "few", "batch", "prefill"])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()

    for name in given.work:
        work = WORK[name]
        contestants = {"ggufrun": partial(ours, given.model, work, f"threads={given.threads}")}
        for folder in given.peers:
            for flags in best_settings(folder, work):
                measure = partial(theirs, folder, given.model, work, "-t", given.threads, *flags)
                contestants[" ".join([str(folder), *flags])] = measure
        rates = medians(name, contestants, given.rounds)
        print(f"{given.model.stem} {name}: {rates.pop('ggufrun') / max(rates.values()):.2f}x the best peer", flush=True)


if __name__ == "__main__":
    main()
