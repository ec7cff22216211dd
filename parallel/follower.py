"""Every rank but 0. A follower reads no config: it does what rank 0's messages say.

A message is [verb, argument]. For each model they are "load", then any number of "step" and of "call", which names a
method of `Rank`, then "stop". At the very end come "ending" and "exit".
"""

import logging
import signal
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from models.errors import RankLost, UserError
from models.families import family_of
from models.sources.locate import locate
from models.weights.parts import read_model
from parallel import hardware, survey
from parallel.job import Job
from parallel.rank import Rank
from parallel.step import Step
from parallel.world import World


def attempt(action: Callable[..., Any], *arguments: Any) -> dict[str, Any]:
    """A rank's reply: rank 0 gathers them all, and tells the user of the first error."""
    try:
        return {"value": action(*arguments)}
    except UserError as error:
        return {"error": str(error)}


class Follower:
    def __init__(self, world: World) -> None:
        self._world = world
        self._rank: Rank | None = None

    def serve(self) -> int:
        """Until rank 0 says to exit. Gives the exit status."""
        logging.getLogger("models").setLevel(logging.ERROR)  # rank 0 gives the same warnings
        try:
            while (message := self._world.receive(0))[0] != "exit":
                self._obey(*message)
            self._world.leave()
            return int(message[1])
        except UserError as error:  # in the middle of a step, where there is no reply to carry it
            print(f"ggufrun: error: {error}", file=sys.stderr)
            return 2
        except (RankLost, KeyboardInterrupt):
            return 1
        except Exception:
            print(f"Rank {self._world.place.rank} failed:", file=sys.stderr)
            raise
        finally:
            if self._rank is not None:
                self._rank.stop(orderly=False)

    def _obey(self, verb: str, argument: Any) -> None:
        world, rank = self._world, self._rank
        match verb:
            case "step" if rank is not None:
                choices = rank.run(Step.from_json(argument))
                if world.place.rank == rank.mapping.reporter(rank.mapping.replica(world.place.rank)):
                    rank.keep(world.post(choices, [0]))
            case "survey":
                world.send(attempt(survey.describe, world.place, *argument), [0])
            case "load":
                world.send(attempt(self._load, Job.from_json(argument)), [0])
            case "call" if argument[0] in Rank.CALLS:
                world.send(attempt(getattr(rank, argument[0]), *argument[1:]), [0])
            case "stop":
                if rank is not None:
                    rank.stop()
                self._rank = rank = None
                hardware.release()
            case "ending":
                # torchrun ends the others once one rank fails, which would turn their status into a signal.
                signal.signal(signal.SIGTERM, signal.SIG_IGN)
                world.send(None, [0])
            case _:
                raise UserError(f"Rank 0 sent the unknown message {verb!r}. Install the same ggufrun on every host.")

    def _load(self, job: Job) -> None:
        if not job.path.exists():  # on another host, a download has its own place
            job = replace(job, path=locate(job.model))
        self._rank = Rank(job, family_of(read_model(job.path, job.overrides)), self._world.place)
