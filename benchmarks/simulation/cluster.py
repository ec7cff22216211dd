"""The real scheduler at full load on simulated H100 nodes. All that it prints is an estimate, but rank 0's CPU time.

python -m benchmarks.shapes r1 r1.gguf --hollow
python benchmarks/simulation/cluster.py r1.gguf
"""

import argparse
import gc
from dataclasses import replace
from pathlib import Path

import numpy as np
from rich.console import Console
from rich.table import Table
from sends import Sends
from virtual import VirtualDriver, VirtualExecutor

from launcher.engine.jobs import job_for
from launcher.engine.loop import Loop, schedulers_for
from launcher.engine.sequences import Generation
from launcher.settings import Config, Limits, Sampling
from launcher.settings.presets import read_document
from launcher.text.tokenizer import Tokenizer
from models.families import family_of
from models.families.base import Family
from models.weights.parts import read_model
from parallel.planner.cluster import Cluster, Network
from parallel.planner.plans import Plan, Planner
from parallel.planner.request import MappingRequest, MemoryRequest

MAPPINGS = ["1x2x8", "1x4x4", "1x8x2", "2x1x8", "16", "1x8x8", "1x16x4", "4x2x8", "8x1x8", "64"]
_INFINIBAND = Network(bandwidth=50, latency=15)  # 400 Gb/s
_CONTEXT = 8192
_PROMPT, _ANSWER, _SPREAD = 600, 400, 0.8  # medians and the deviation of log-normal lengths
_COLUMNS = (
    "ranks",
    "dp x pp x tp",
    "tokens/s",
    "ms a step",
    "least busy",
    "mean",
    "most",
    "own ms",
    "sends",
    "own share",
)


def plan_for(name: str, family: Family, sequences: int) -> tuple[Plan, Limits]:
    """`name` is DPxPPxTP, or a number of ranks, whose mapping the planner chooses as it does for a run."""
    sizes = [int(size) for size in name.split("x")]
    dp_size, pp_size, tp_size = sizes if len(sizes) == 3 else (1, None, None)
    ranks, limits = int(np.prod(sizes)), Limits(max_seqs=sequences // dp_size, context=_CONTEXT)
    [node] = read_document("cluster", "8xh100", Cluster)[0].nodes
    cluster = Cluster(nodes=[node] * -(-ranks // len(node.devices)), network=_INFINIBAND)
    planner = Planner(job_for(Config(engine=limits), family, "cuda", ()), family)
    request = MappingRequest(pp_size, tp_size, dp_size=dp_size)
    return next(planner.ranking(request, cluster.hardware(ranks, MemoryRequest(), 0))), limits


def simulate(
    plan: Plan, family: Family, limits: Limits, tokenizer: Tokenizer, cost: Sends, given: argparse.Namespace
) -> list[str]:
    pages = min(footprint.pages_in(footprint.cache_bytes) for footprint in plan.largest)
    schedulers = schedulers_for(plan, family, limits, pages)
    executor = VirtualExecutor(plan, schedulers, tokenizer.vocab_size, cost, given.host_time)
    loop, pick = Loop(executor, schedulers, driver=VirtualDriver), np.random.default_rng(0)
    sampling = Sampling(temperature=given.temperature, ignore_eos=True)

    def request(under_way: bool) -> Generation:
        """One that is found under way is likelier to be long, and has a part of its answer behind it."""
        with executor.paused():
            lengths = np.array([_PROMPT, _ANSWER]) * pick.lognormal([0, under_way * _SPREAD**2], _SPREAD)
            prompt, answer = lengths.clip(1, _CONTEXT // 2).astype(int).tolist()
            done = under_way * int(pick.integers(answer))
            ids = pick.integers(tokenizer.vocab_size, size=prompt + done).tolist()
        return Generation(0, ids, replace(sampling, max_tokens=answer - done), 0, tokenizer, _CONTEXT)

    def run(tokens: int) -> np.ndarray:
        made = 0
        while made < tokens:
            made += len(advanced := loop.step())
            for sequence in advanced:
                if sequence.finished:
                    loop.add(request(False))
        with executor.paused():
            return np.array([executor.now, executor.steps, executor.own, executor.sending, *executor.busy])

    for sequence in (first := [request(True) for _ in range(given.sequences)]):
        loop.add(sequence)
    for _ in range(given.sequences):  # so that there is always one that waits for a request slot
        loop.add(request(False))
    while not all(sequence.token_ids for sequence in first):
        run(given.sequences)
    before, tokens = run(given.rounds // 4 * given.sequences), given.rounds * given.sequences
    seconds, steps, own, sending, *busy = run(tokens) - before
    mapping, shares = plan.mapping, np.array(busy) / seconds
    each = 1000 * mapping.dp_size / steps  # for a step of one replica
    return [
        f"{tokens / seconds:.0f}",
        f"{seconds * each:.1f}",
        *(f"{share:.0%}" for share in (shares.min(), shares.mean(), shares.max())),
        *(f"{part * each:.2f}" for part in (own, sending)),
        f"{own / seconds:.1%}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("mappings", nargs="*", default=MAPPINGS, help="DPxPPxTP, or ranks for the planner's choice")
    parser.add_argument("--sequences", type=int, default=256, help="at once, in the whole job")
    parser.add_argument("--rounds", type=int, default=600, help="tokens to make for each request slot")
    parser.add_argument("--temperature", type=float, default=0.6)
    parser.add_argument("--host-time", type=float, default=1, help="scales measured times; 0 leaves only the schedule")
    given = parser.parse_args()

    cost, header = Sends.measure(), read_model(given.model, {})
    family, tokenizer = family_of(header), Tokenizer(header.metadata)
    table = Table(*_COLUMNS, title=f"Estimates for {given.sequences} sequences", box=None)
    for name in given.mappings:
        plan, limits = plan_for(name, family, given.sequences)
        mapping = plan.mapping
        gc.collect()  # the mappings that lost
        sizes = f"{mapping.dp_size}x{mapping.pp_size}x{mapping.tp_size}" + " (planner)" * ("x" not in name)
        table.add_row(str(mapping.world_size), sizes, *simulate(plan, family, limits, tokenizer, cost, given))
    Console(width=120).print(table)


if __name__ == "__main__":
    main()
