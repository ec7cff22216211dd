"""A loaded model for the length of a task, and what the user is told at its end: report, trace and summary."""

import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager
from statistics import fmean
from typing import Any

from launcher.engine.runtime import Runtime
from launcher.runs.paths import Paths
from launcher.runs.trace import tracing
from launcher.settings import Config

log = logging.getLogger(__name__)

_CLEARLY_MORE = 1.1  # times the mean of the other ranks' compute time
_MOSTLY = 0.5
_LONG_S = 20


@contextmanager
def running(config: Config, paths: Paths) -> Iterator[Runtime]:
    with closing(Runtime(config)) as runtime:
        with tracing(runtime.executor, runtime.mapping, paths):
            yield runtime
            report = runtime.report()
            paths.write_report(report)
        if has_bottleneck(report, traced=paths.trace is not None):
            log.info("%s", summary(report["ranks"]))


def has_bottleneck(report: dict[str, Any], traced: bool) -> bool:
    """Whether the ranks' times are worth showing. A short run mostly warmed up, and an idle one waited for its user."""
    ranks = report["ranks"]
    if len(ranks) < 2 or not (computed_s := max(rank["compute_s"] for rank in ranks)):
        return False
    busy_s = max(report["prefill_s"] + report["decode_s"], computed_s)  # training has neither kind of step
    return traced or busy_s >= max(_LONG_S, _MOSTLY * (ranks[0]["compute_s"] + ranks[0]["wait_s"]))


def summary(ranks: list[dict[str, Any]]) -> str:
    lines = ["rank   layers  compute s     wait s"]
    for rank in ranks:
        lines.append(f"{rank['rank']:4} {_layers(rank):>8} {rank['compute_s']:10.2f} {rank['wait_s']:10.2f}")
    busiest = max(ranks, key=lambda rank: rank["compute_s"])
    share = busiest["compute_s"] / (busiest["compute_s"] + busiest["wait_s"])
    verdict = f"Bottleneck: rank {busiest['rank']} (layers {_layers(busiest)}), which computed {share:.0%} of the time."
    if busiest["compute_s"] < _CLEARLY_MORE * fmean(rank["compute_s"] for rank in ranks if rank is not busiest):
        verdict += " The others are close behind."
    if share < _MOSTLY:
        verdict += " Every rank mostly waited: for the links, or for more sequences to work on."
    return "\n".join([*lines, verdict])


def _layers(rank: dict[str, Any]) -> str:
    first, last = rank["layers"][0], rank["layers"][-1]
    return f"{first}-{last}" if first < last else str(first)
