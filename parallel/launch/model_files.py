"""Rank 0's questions about a model, whose parts may be spread over the hosts of a job."""

import hashlib
from itertools import chain
from typing import TYPE_CHECKING, Any

from models.errors import UserError
from models.sources.locate import locate
from models.weights.fingerprint import fingerprint
from models.weights.header import Header
from models.weights.parts import read_model, read_parts
from parallel.place import given_place

if TYPE_CHECKING:
    from parallel.comm.world import World
    from parallel.worker.own_files import OwnFiles


def model_header(spec: str, overrides: dict[str, Any] | None = None) -> Header:
    """Its paths are this host's, and a part that another rank has may be absent."""
    return _gather(spec)[0].header(overrides) if _spread() else read_model(locate(spec), overrides)


def model_fingerprint(spec: str) -> str:
    prints = _gather(spec)[1] if _spread() else map(fingerprint, read_parts(locate(spec)))
    return hashlib.sha256("".join(prints).encode()).hexdigest()[:32]


def _spread() -> bool:
    return (place := given_place()) is not None and place.size > 1


def _gather(spec: str) -> tuple["OwnFiles", list[str]]:
    """Check that the ranks have the same model, and give each the headers that it lacks. Gives the fingerprints too."""
    from parallel.comm.calls import Call
    from parallel.launch.ranks import given_world  # which imports torch
    from parallel.worker.own_files import OwnFiles
    from parallel.worker.process import WorkerProcess

    world, files = given_world(), OwnFiles.at(spec)
    inventories = world.ask(Call.of(WorkerProcess.inventory, spec, files.directions()), files.inventory)
    holders = _holders(world, inventories)
    lacked = [index for index in range(len(holders)) if not all(parts[index][1] for parts in inventories)]
    if lacked:
        wanted = [[index for index in lacked if holders[index] == rank] for rank in range(world.place.size)]
        lent = list(chain(*world.ask(Call.of(WorkerProcess.lend, spec, wanted), lambda: files.lend(wanted[0]))))
        world.ask(Call.of(WorkerProcess.borrow, spec, lent), lambda: files.borrow(lent))
    return files, [inventories[rank][index][1] or "" for index, rank in enumerate(holders)]


def _holders(world: "World", inventories: list[list[Any]]) -> list[int]:
    """For each part, the first rank that has it."""

    def differs(rank: int, other: int, index: int) -> UserError:
        return UserError(
            f"{world.name(rank)} has another model: the fingerprint of its {inventories[rank][index][0]} differs from "
            f"that of rank {other}'s {inventories[other][index][0]}. Give every host the same files."
        )

    for rank, parts in enumerate(inventories):
        if len(parts) != len(inventories[0]):
            raise differs(rank, 0, 0)
    holders = []
    for index, (path, _) in enumerate(inventories[0]):
        prints = {rank: parts[index][1] for rank, parts in enumerate(inventories) if parts[index][1]}
        if not prints:
            raise UserError(f"{path} is missing, and no other host has that part. Put it on the host that needs it.")
        holders.append(first := min(prints))
        for rank in prints:
            if prints[rank] != prints[first]:
                raise differs(rank, first, index)
    return holders
