"""Holds the simulation against real runs on two CPU ranks. Its step times come from runs on one rank alone.

python -m benchmarks.shapes llama-1b llama-1b.gguf
python benchmarks/simulation/check.py llama-1b.gguf
"""

import argparse
import random
import statistics
import time
from collections import defaultdict
from contextlib import closing
from functools import partial
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
from rich.console import Console
from rich.table import Table
from sends import Sends
from virtual import VirtualDriver, VirtualExecutor, work_of

from launcher.engine.loop import Loop, schedulers_for
from launcher.engine.runtime import Runtime
from launcher.settings import Config, Limits, Sampling
from parallel.planner.costs import StageCost, Work, stage_costs
from parallel.planner.request import MappingRequest
from parallel.worker.step import Step, StepOutput

Requests = list[tuple[int, int]]  # the tokens of a prompt, and of its answer


class Outcome(NamedTuple):
    seconds: float
    busy: float  # the ranks' mean share of them, which a machine whose speed drifts changes less


class Calibration:
    """The time of a step on one rank: measured by size for decoding, and a linear fit for steps with prompts."""

    def __init__(self, timed: list[tuple[Work, float]]) -> None:
        by_size = defaultdict(list)
        for work, seconds in timed:
            if work.tokens == work.sequences:
                by_size[work.tokens].append(seconds)
        self._decoding = np.array([(size, statistics.median(by_size[size])) for size in sorted(by_size)]).T
        relative = np.array([_terms(work) / seconds for work, seconds in timed if work.tokens > work.sequences])
        self._weights = np.linalg.lstsq(relative, np.ones(len(relative)), rcond=None)[0]

    def stage_times(self, costs: list[StageCost], work: Work) -> list[float]:
        """The planner's model shares it out among the stages."""
        is_decode = work.tokens == work.sequences
        whole = np.interp(work.tokens, *self._decoding) if is_decode else _terms(work) @ self._weights
        shares = [cost.compute(work) for cost in costs]
        return [float(whole) * share / sum(shares) for share in shares]


def _terms(work: Work) -> np.ndarray:
    return np.array([1, work.tokens, work.rows, work.pairs])


def run(runtime: Runtime, loop: Loop, requests: Requests) -> float:
    pick, start = random.Random(0), time.perf_counter()
    sequences = (
        runtime.generation(0, pick.choices(range(3, 256), k=prompt), Sampling(max_tokens=new, ignore_eos=True), 0)
        for prompt, new in requests
    )
    for sequence in loop.finish_in_order(sequences):
        assert sequence.error is None, sequence.error
    return time.perf_counter() - start


def on_one_rank(
    config: Config, works: dict[str, Requests], more: list[Requests]
) -> tuple[dict[str, float], Calibration]:
    timed = []
    with closing(Runtime(config)) as runtime:
        run(runtime, runtime.loop, [(8, 2)])
        submit, collect, started = runtime.executor.submit, runtime.executor.collect, []

        def timed_submit(step: Step, replica: int) -> None:
            started.append((work_of(step), time.perf_counter()))
            submit(step, replica)

        def timed_collect(replica: int) -> StepOutput:
            output, (work, start) = collect(replica), started.pop()
            timed.append((work, time.perf_counter() - start))
            return output

        with patch.multiple(runtime.executor, submit=timed_submit, collect=timed_collect):
            seconds = {name: run(runtime, runtime.loop, requests) for name, requests in works.items()}
            for requests in more:
                run(runtime, runtime.loop, requests)
    return seconds, Calibration(timed)


def real(runtime: Runtime, requests: Requests) -> Outcome:
    def computed() -> float:
        return statistics.fmean(rank["compute_s"] for rank in runtime.report()["ranks"])

    before, seconds = computed(), run(runtime, runtime.loop, requests)
    return Outcome(seconds, (computed() - before) / seconds)


def simulated(runtime: Runtime, limits: Limits, requests: Requests, fit: Calibration, cost: Sends) -> Outcome:
    plan = runtime.plan
    times = partial(fit.stage_times, stage_costs(plan.mapping, plan.hardware, plan.largest))
    schedulers = schedulers_for(plan, runtime.family, limits, runtime.pages)
    executor = VirtualExecutor(plan, schedulers, runtime.vocabulary, cost, times=times)
    run(runtime, Loop(executor, schedulers, driver=VirtualDriver), requests)
    return Outcome(executor.now, statistics.fmean(executor.busy) / executor.now)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--prompt", type=int, default=2048, help="tokens of the long prompt")
    parser.add_argument("--new", type=int, default=24, help="tokens for each of the 32 sequences")
    parser.add_argument("--partition", type=int, nargs=2, action="append", help="layers of the two stages; repeatable")
    given = parser.parse_args()

    pick, short = random.Random(0), max(4, given.prompt // 20)
    works = {
        "one long prompt": [(given.prompt, 1)],
        "32 sequences": [(2, given.new)] * 32,
        "mixed": [(pick.randint(2, short), pick.randint(1, given.new)) for _ in range(10)],
    }
    # Steps of the sizes that two ranks will take.
    more = [[(2, 6)] * 16, *([(size, 1)] for size in (short // 2, short, short))]
    limits = Limits(context=given.prompt + given.new + 8, prefix_cache=False)
    config = partial(Config, model=given.model, device="cpu", threads=1, engine=limits)
    cost = Sends.measure()
    alone, fit = on_one_rank(config(), works, more)

    mappings = [MappingRequest(pp_size=2, pp_partition=layers) for layers in given.partition or [None]]
    table = Table("mapping", "work", "one rank, s", "real, s", "simulated, s", "real busy", "simulated busy", box=None)
    for mapping in [*mappings, MappingRequest(dp_size=2)]:
        with closing(Runtime(config(mapping=mapping))) as runtime:
            run(runtime, runtime.loop, [(8, 2)] * 2)
            name = "dp=2" if mapping.dp_size else f"pp={runtime.mapping.pp_partition}"
            for work, requests in works.items():
                if len(requests) >= runtime.mapping.dp_size:
                    both = real(runtime, requests), simulated(runtime, limits, requests, fit, cost)
                    times = (f"{seconds:.2f}" for seconds in (alone[work], *(each.seconds for each in both)))
                    table.add_row(name, work, *times, *(f"{each.busy:.0%}" for each in both))
    Console(width=120).print(table)


if __name__ == "__main__":
    main()
