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


@contextmanager
def running(config: Config, paths: Paths) -> Iterator[Runtime]:
    with closing(Runtime(config)) as runtime:
        with tracing(runtime.pipeline, runtime.mapping, paths):
            yield runtime
            report = runtime.report()
            paths.write_report(report)
        if len(report["ranks"]) > 1 and any(rank["compute_s"] for rank in report["ranks"]):
            log.info("%s", summary(report["ranks"]))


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
