"""Speed on made-up prompts, beside what the devices can do at best."""

import random
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from launcher.batch.prompts import Prompt
from launcher.engine.runtime import Runtime
from launcher.runs.paths import Paths
from launcher.runs.running import running
from launcher.settings import Config, Sampling
from models.errors import UserError
from parallel.worker.worker import Worker

_PROMPT, _NEW, TOGETHER = 2048, 128, 16  # tokens, tokens, sequences


class Speed(NamedTuple):
    work: str
    tokens_per_s: float
    share: float | None = None  # of the ceiling
    ceiling: str = ""


def run(config: Config) -> int:
    with running(for_timing(config), Paths(config)) as runtime:
        for index, rank in enumerate(runtime.executor.call(Worker.ceilings)):
            print(
                f"rank {index}: {rank['device']}; reads {rank['bandwidth'] / 1e9:.0f} GB/s, "
                f"multiplies {rank['dtype']} at {rank['rate'] / 1e12:.3g} TFLOP/s"
            )
        for work, rate, share, ceiling in speeds(runtime):
            print(
                f"{work:24}{rate:10.1f} tokens/s" + ("" if share is None else f"  {share:.0%} of {ceiling}"), flush=True
            )
    return 0


def for_timing(config: Config) -> Config:
    """Turns off prefix caching, since the prompts repeat, and speculative decoding, since plain steps are timed."""
    return replace(config, task="bench", engine=replace(config.engine, prefix_cache=False, draft=None))


def speeds(runtime: Runtime) -> Iterator[Speed]:
    ranks, mapping, job = runtime.executor.call(Worker.ceilings), runtime.mapping, runtime.job
    stages = [ranks[group.start : group.stop] for group in mapping.tp_groups[: mapping.pp_size]]
    # One sequence passes the stages in turn, while a prompt's chunks keep them all busy.
    decode_s = sum(max(rank["read_s"] for rank in stage) for stage in stages)
    prefill_s = max(rank["multiply_s"] for rank in ranks)

    length, new = min(_PROMPT, runtime.context - 1), min(_NEW, runtime.context - 1)
    together = min(TOGETHER, job.max_seqs)
    # Each kind of step once beforehand, so that first touches are not timed.
    _rate(runtime, "prefill", 1, min(length, job.max_batch_tokens), 1)
    _rate(runtime, "prefill", together, 1, 2)
    rate = _rate(runtime, "prefill", 1, length, 1)
    yield Speed(f"prefill, {length} tokens", rate, rate * prefill_s, f"the {ranks[0]['dtype']} matmul rate")
    rate = _rate(runtime, "decode", 1, 1, new)
    yield Speed("decode, 1 sequence", rate, rate * decode_s, "the memory bandwidth")
    yield Speed(f"decode, {together} sequences", _rate(runtime, "decode", together, 1, new))


def _rate(runtime: Runtime, phase: str, sequences: int, length: int, new: int) -> float:
    pick, before = random.Random(0), dict(runtime.loop.totals)
    prompts = [Prompt(n, ids=pick.choices(range(runtime.vocabulary), k=length)) for n in range(sequences)]
    for row in runtime.rows(runtime.generations(prompts, Sampling(max_tokens=new, ignore_eos=True))):
        if "error" in row:
            raise UserError(row["error"])
    tokens, seconds = (runtime.loop.totals[key] - before[key] for key in (f"{phase}_tokens", f"{phase}_s"))
    return tokens / seconds if tokens else 0.0
