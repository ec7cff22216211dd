"""A rank's side of looking inside a run. Rank 0 asks with `pipeline.call("inspect", question, ...)`."""

import time
from dataclasses import dataclass
from typing import Any

from models.families.base import Family
from models.layers.base import AllReduce
from models.runner import Runner
from parallel.holding import Holding
from parallel.job import Job
from parallel.links import Links
from parallel.stopwatch import Stopwatch


@dataclass
class Inspector:
    job: Job
    family: Family
    rank: int
    holding: Holding
    runner: Runner
    links: Links
    all_reduce: AllReduce
    stopwatch: Stopwatch

    def answer(self, question: str, *arguments: Any) -> Any:
        answers: dict[str, Any] = {
            "clock": time.time,
            "keep_marks": self.stopwatch.keep_marks,
            "marks": self.stopwatch.marks,
        }
        return answers[question](*arguments)
