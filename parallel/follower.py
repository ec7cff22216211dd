"""Every rank but 0. A follower reads no config and prints nothing: it does what rank 0's messages say.

A message is [verb, argument]. For each model they come as load, start, any number of step, figures and spans, and
stop; a load that failed anywhere is followed by stop. The last is exit.
"""

import logging
import signal
import sys
from dataclasses import replace
from typing import Any

from pydantic import TypeAdapter

from models.errors import RankLost, UserError
from models.families import family_of
from models.sources.locate import locate
from models.weights.parts import read_model
from parallel.rank import Job, Rank
from parallel.step import Step
from parallel.world import World

JOB = TypeAdapter(Job)


def follow(world: World) -> int:
    """Serve rank 0 until it says to exit, and return its status."""
    logging.getLogger("models").setLevel(logging.ERROR)  # rank 0 gives the same warnings
    try:
        while True:
            verb, argument = world.receive(0)
            if verb == "exit":
                world.leave()
                return int(argument)
            if verb == "load":
                _serve(world, JOB.validate_python(argument))
            elif verb == "ending":
                # torchrun ends the others once one rank fails, which would turn their status into a signal.
                signal.signal(signal.SIGTERM, signal.SIG_IGN)
                world.send(None, [0])
    except (RankLost, KeyboardInterrupt):
        return 1
    except Exception:
        print(f"Rank {world.place.rank} failed:", file=sys.stderr)
        raise


def _serve(world: World, job: Job) -> None:
    try:
        if not job.path.exists():  # on another host, a download has its own place
            job = replace(job, path=locate(job.model))
        rank = Rank(job, family_of(read_model(job.path, job.overrides)), world.place)
    except UserError as error:
        world.send({"error": str(error)}, [0])
        world.receive(0)
        return
    world.send({"most_pages": rank.most_pages, "fallbacks": rank.fallbacks}, [0])
    verb, pages = world.receive(0)
    if verb == "start":
        rank.start(pages)
        while (message := world.receive(0))[0] != "stop":
            _obey(world, rank, *message)
        rank.stop()


def _obey(world: World, rank: Rank, verb: str, argument: Any) -> None:
    if verb == "step":
        choices = rank.run(Step.from_json(argument))
        if world.place.rank == rank.mapping.reporter:
            rank.keep(world.post(choices, [0]))
    else:
        world.send(rank.figures() if verb == "figures" else list(rank.spans), [0])
