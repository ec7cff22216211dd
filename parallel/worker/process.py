"""The process of every rank but 0. It runs rank 0's calls, and its own config is only compared with rank 0's.

`compare` opens a job. Each model then gets questions about its files, `survey` and `load`; any number of steps and of
calls to its worker; and `stop`.
"""

import faulthandler
import json
import logging
import reprlib
import traceback
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from models.adapters.loading import adapter_files, read_adapter
from models.changes import Watch
from models.errors import RankLost, UserError, is_out_of_memory, out_of_memory
from models.families import family_of
from models.families.prediction import add_prediction
from models.weights.damage import find_damage
from models.weights.parts import read_model
from parallel.comm.calls import remote
from parallel.comm.world import World
from parallel.job import Job
from parallel.machine import hardware
from parallel.planner import survey
from parallel.watchdog.guard import Guard
from parallel.worker.own_files import Inventory, Lent, OwnFiles, require_parts
from parallel.worker.relay import follow_steps
from parallel.worker.worker import Worker

# For each job of the command line, its keys and values; or why there are none.
Settings = list[dict[str, Any]] | str


def run_worker(guard: Guard, settings: Settings = "", folder: str | None = None) -> int:
    """Until the job is over. Gives the exit status."""
    for package in ("parallel", "models"):
        logging.getLogger(package).setLevel(logging.ERROR)  # rank 0 gives the same warnings
    faulthandler.enable(2)  # the watchdog cannot tell a crash from a kill
    guard.leave_signals_to_rank_0()
    process = None
    try:
        process = WorkerProcess(World.join(guard, folder), settings)
        process.serve()
    except RankLost as error:  # which is also how a job that went well ends
        guard.explain(error)
    except Exception as error:  # in the middle of a step, where there is no reply to carry it
        if isinstance(error, UserError):
            guard.fail(2, f"{guard.name()}: {error}")
        elif is_out_of_memory(error):
            guard.fail(1, out_of_memory(guard.name()))
        elif guard.status is None:
            traceback.print_exc()
            guard.fail(1, f"{guard.name()} failed: {error!r}")
    if process is not None:
        process.leave()
    guard.finish(1)
    return guard.status or 0


class WorkerProcess:
    def __init__(self, world: World, settings: Settings) -> None:
        self._world, self._settings = world, settings
        self._worker: Worker | None = None
        self._models: dict[str, str] = {}  # this rank's model=, for rank 0's
        self._files: dict[str, OwnFiles] = {}  # by rank 0's model=
        self._unexamined: list[Path] = []  # of the loaded model's files, those that rank 0 may not see

    def serve(self) -> NoReturn:
        while True:
            self._world.obey(lambda owner: self if owner is WorkerProcess else self._loaded.receiver(owner))

    def leave(self) -> None:
        if self._worker is not None:
            self._worker.stop(orderly=False)

    @property
    def _loaded(self) -> Worker:
        assert self._worker is not None
        return self._worker

    @remote
    def compare(self, number: int, theirs: dict[str, Any]) -> None:
        if isinstance(self._settings, str):
            raise UserError(self._settings)
        remedy = "Give every rank the same config; only model= may differ."
        if number >= len(self._settings):
            raise UserError(f"Its command line makes {len(self._settings)} job(s), and rank 0's more. {remedy}")
        ours = json.loads(json.dumps(self._settings[number]))
        self._models = {theirs.pop("model"): ours.pop("model")}
        for key in {**ours, **theirs}:
            if json.dumps(ours.get(key)) != json.dumps(theirs.get(key)):
                here, there = reprlib.repr(ours.get(key)), reprlib.repr(theirs.get(key))
                raise UserError(f"Its config differs: {key} is {here}, and {there} on rank 0. {remedy}")

    @remote
    def inventory(self, spec: str, directions: dict[str, Any]) -> Inventory:
        own = self._models.get(spec, spec)
        self._files[spec] = OwnFiles.like(spec, **directions) if own == spec else OwnFiles.at(own)
        return self._files[spec].inventory()

    @remote
    def lend(self, spec: str, wanted: list[list[int]]) -> Lent:
        return self._files[spec].lend(wanted[self._world.place.rank])

    @remote
    def borrow(self, spec: str, lent: Lent) -> None:
        self._files[spec].borrow(lent)

    @remote
    def survey(self, device: str, threads: int | None, share_gpus: bool) -> dict[str, Any]:
        return survey.describe(self._world.place, device, threads, share_gpus)

    @remote
    def load(self, job: Job) -> None:
        files = self._files.get(job.model)  # the ranks that rank 0 started itself see its files
        header = read_model(job.path, job.overrides) if files is None else files.header(job.overrides)
        family, place = family_of(header, job.context), self._world.place
        if job.mtp:
            add_prediction(family, job.overrides)
        require_parts(family, job.mapping, place.rank, files)
        adapters = [read_adapter(path, family) for path in job.adapters]
        watch, of_adapters = Watch(family.paths), [file for path in job.adapters for file in adapter_files(path)]
        self._unexamined = [] if files is None else [*header.paths, *of_adapters]
        # Adapters are copied as they load. From then on only rank 0 watches them, since training may replace them.
        with watch.reading(), Watch(of_adapters).reading():
            self._worker = Worker(replace(job, path=header.path), family, place, adapters, watch.check)

    @remote
    def find_damage(self, places: int) -> list[str]:
        return find_damage(self._unexamined, places)

    @remote
    def follow_steps(self) -> None:
        follow_steps(self._world, self._loaded)

    @remote
    def stop(self) -> None:
        if self._worker is not None:
            self._worker.stop()
        self._worker = None
        hardware.release()
