"""What a second rank gains, with one core each: python benchmarks/speed/scaling.py MODEL.gguf.

The yardstick is two separate one-rank jobs at once. Cores that share a cache, memory or execution units gain less
than 2 even so.
"""

import argparse
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from runs import WORK, Work, medians, ours

from models.families import family_of
from models.weights.parts import read_model

CASES = {
    "tp": WORK["decode"],
    "pp-prefill": Work(1, 1, 2048, 1),
    "pp-batch": Work(32, 32, 8, 48),
    "dp": Work(32, 16, 8, 48),
}


def separate_jobs(model: Path, work: Work) -> float:
    with ThreadPoolExecutor(2) as pool:
        return sum(pool.map(lambda _: ours(model, work, "threads=1"), range(2)))


def mappings(case: str, layers: int) -> list[str]:
    if not case.startswith("pp"):
        return [f"mapping.{case}_size=2"]
    # The output head is much of a decode step, and next to nothing of a prompt.
    firsts = [layers // 2] if case == "pp-prefill" else sorted({round(layers * share) for share in (0.56, 0.62)})
    return [f"mapping.pp_partition=[{first},{layers - first}]" for first in firsts]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()

    layers = family_of(read_model(given.model, {})).n_layers
    for case in given.cases:
        run = partial(ours, given.model, CASES[case])
        base = "threads=2" if case == "tp" else "threads=1"
        contestants = {mapping: partial(run, mapping, "threads=1") for mapping in mappings(case, layers)}
        contestants[base] = partial(run, base)
        if case != "tp":
            contestants["separate jobs"] = partial(separate_jobs, given.model, CASES[case])
        rates = medians(case, contestants, given.rounds)
        one = rates.pop(base)
        print(f"{case}, against one rank with {base}:", ", ".join(f"{n} {r / one:.2f}x" for n, r in rates.items()))


if __name__ == "__main__":
    main()
