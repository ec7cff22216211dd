"""Under torchrun: one seeded batch on each of several settings, which come from a JSON file and leave in another."""

import json
import random
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from launcher.batch.prompts import Prompt
from launcher.engine import loop
from launcher.engine.runtime import Runtime
from launcher.settings import Config, Sampling, validate
from parallel.launch.ranks import work_unless_first
from tests.launcher.engine.stand_in import DraftsAll

SAMPLING = Sampling(12, temperature=1.1, top_p=0.95, seed=5, frequency_penalty=0.4, repetition_penalty=1.2)
GRAMMAR = 'start: ("yes " | "no "){3}'


def draw(settings, first=0):
    """Two samples for each row from `first` on, then one that keeps to a grammar."""
    pick = random.Random(0)
    shared = pick.choices(range(3, 290), k=40)
    prompts = [Prompt(n, ids=shared[: pick.randint(0, 40)] + pick.choices(range(3, 290), k=n + 1)) for n in range(9)]
    with closing(Runtime(validate(Config, settings))) as runtime:
        sequences = list(runtime.generations(prompts[first:], SAMPLING, first_index=first, samples=2))
        options = {"grammar": runtime.grammars.lark(GRAMMAR), "top_logprobs": 3}
        sequences.append(runtime.generation("grammar", shared, replace(SAMPLING, max_tokens=30), 0, **options))
        rows = [[row["id"], row["token_ids"]] for row in runtime.rows(sequences)]
        listed = [[token for token, _ in pairs] for pairs in sequences[-1].top_logprobs]
        worked = [rank["compute_s"] > 0 for rank in runtime.report()["ranks"]]
        return {"rows": rows, "listed": listed, "worked": all(worked), "accepted": runtime.loop.counts().accepted}


if __name__ == "__main__":
    loop.DraftPolicy = DraftsAll  # a tiny model gains nothing from drafts
    work_unless_first()
    Path(sys.argv[2]).write_text(json.dumps([draw(case) for case in json.loads(Path(sys.argv[1]).read_text())]))
