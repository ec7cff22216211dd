"""Under torchrun: run the cases of one JSON file on the same ranks, and write their answers to another."""

import json
import sys
from pathlib import Path

from launcher import Engine

cases, answers = json.loads(Path(sys.argv[1]).read_text()), {}
for name, case in cases.items():
    with Engine(threads=1, **case["settings"]) as engine:
        answers[name] = {
            "scored": engine.score(case["score"]),
            "greedy": engine.generate(case["generate"]),
            "drawn": engine.generate(case["generate"], temperature=1.2, top_p=0.9, seed=0),
            "report": engine.report(),
        }
Path(sys.argv[2]).write_text(json.dumps(answers))
