"""Where this process stands among the ranks. The one place that reads it from the environment."""

import os
from dataclasses import dataclass

from models.errors import UserError


@dataclass(frozen=True)
class Place:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    hosts: tuple[str, ...] = ()  # of every rank, once they have met. A host's ranks are neighbours.


def given_place() -> Place | None:
    """What torchrun says, or None if it did not start this process."""
    env = os.environ
    if "RANK" not in env or "WORLD_SIZE" not in env:
        return None
    if env["WORLD_SIZE"] != "1" and not {"MASTER_ADDR", "MASTER_PORT"} <= env.keys():
        raise UserError(
            "RANK and WORLD_SIZE are set, but not MASTER_ADDR and MASTER_PORT. Use torchrun, or unset them."
        )
    try:
        rank, size = int(env["RANK"]), int(env["WORLD_SIZE"])
        return Place(rank, size, int(env.get("LOCAL_RANK", 0)), int(env.get("LOCAL_WORLD_SIZE", 1)))
    except ValueError as error:
        raise UserError(f"RANK, WORLD_SIZE and their LOCAL_ forms must be numbers ({error}). Unset them.") from error
