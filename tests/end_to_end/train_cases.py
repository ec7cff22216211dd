"""Under torchrun: for each case of a JSON file, save the adapter's gradient as a PEFT folder, with the loss."""

import json
import sys
from pathlib import Path

from launcher import Engine
from launcher.training.examples import by_token
from launcher.training.hybrid import SUPERVISED
from models.adapters import peft_folder
from parallel.training.messages import unflatten


def run_case(settings, rows, folder):
    with Engine(threads=1, **settings) as engine:
        scored = engine.score({"prompt_ids": rows[0]["prompt_ids"] + rows[0]["token_ids"]})[0]["logprobs"]
        hybrid = engine.train()._hybrid
        results = hybrid.compute(by_token(hybrid.encoder.encode(rows)), SUPERVISED, learn=True)
        folder.mkdir()
        gradient = unflatten(hybrid.gather("gradient"), hybrid.layout)
        peft_folder.write(folder, gradient, hybrid.runtime.loaded.family, None)
    (folder / "results.json").write_text(json.dumps(results | {"scored": scored}))


if __name__ == "__main__":
    for case in json.loads(Path(sys.argv[1]).read_text()):
        run_case(case["settings"], case["rows"], Path(case["folder"]))
