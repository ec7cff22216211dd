"""Under torchrun: run the command lines of one JSON file on the same ranks, and write what they gave to another.

Some models are damaged on one rank, by the word in their file's name.
"""

import io
import json
import logging
import os
import sys
import time
from contextlib import redirect_stdout
from functools import wraps
from pathlib import Path

from launcher.cli import _run_task
from launcher.config import for_each_job
from models.weights.packed import Packed
from parallel.launch.ranks import work_unless_first
from parallel.verify.judge import Judge
from parallel.worker.worker import Worker

RANK = int(os.environ["RANK"])


def scramble(matrix):
    matrix.packed = Packed(matrix.packed.data.flip(-2), matrix.packed.type)


def spoil(owner, method):
    real = getattr(owner, method)
    setattr(owner, method, lambda *given: real(*given).mul_(1.5))


def spoil_sums(links):
    summing = links.summing
    links.summing = lambda x, **named: lambda: summing(x, **named)() or x.mul_(1.5)


def spoil_recordings(kernels):
    record = kernels.record
    kernels.record = lambda step: (lambda replay: lambda: replay() * 1.5)(record(step))


DAMAGE = {  # word: (rank, what happens to it)
    "attention": (1, lambda worker: scramble(worker.model.stage.blocks[0].attention.v)),
    "experts": (3, lambda worker: scramble(worker.model.stage.blocks[-1].feed_forward.routed.up)),
    "router": (2, lambda worker: scramble(worker.model.stage.blocks[-1].feed_forward.router.weight)),
    "embedding": (1, lambda worker: scramble(worker.model.stage.embedding.table)),
    "head": (3, lambda worker: scramble(worker.model.stage.head.output.weight)),
    "sum": (3, lambda worker: spoil_sums(worker.links)),
    "link": (2, lambda worker: spoil(worker.links, "receive")),
    "recording": (0, lambda worker: spoil_recordings(worker.model.kernels)),
}


@wraps(Worker.start)
def start(worker, *arguments, real=Worker.start):
    words = Path(worker.job.model).stem.split("-")
    for word, (victim, damage) in DAMAGE.items():
        if word in words and victim == RANK:
            damage(worker)
    Judge.has_files = (lambda *_: False) if "elsewhere" in words else has_files
    return real(worker, *arguments)


has_files, Worker.start = Judge.has_files, start
if RANK == 3:  # as on a host whose clock is an hour ahead
    time.time = lambda real=time.time: real() + 3600
work_unless_first()

commands, results = json.loads(Path(sys.argv[1]).read_text()), {}
answers = Path(sys.argv[2])
(logger := logging.getLogger("launcher")).setLevel(logging.INFO)
for name, arguments in commands.items():
    sys.argv[1:], logger.handlers = arguments, [logging.StreamHandler(err := io.StringIO())]
    with redirect_stdout(io.StringIO()) as out:
        results[name] = for_each_job(_run_task), out.getvalue(), err.getvalue()
answers.write_text(json.dumps(results))
