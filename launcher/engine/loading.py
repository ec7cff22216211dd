"""From a `Config` to a model that is ready on its ranks."""

import logging
from collections.abc import Callable
from contextlib import ExitStack, suppress

import torch

from launcher.engine.adapters import adapter_paths, read_adapters
from launcher.engine.capacity import size_cache
from launcher.engine.jobs import job_for
from launcher.engine.training_memory import training_for
from launcher.settings import Config, flatten
from launcher.text.tokenizer import Tokenizer
from models.adapters.loading import adapter_files
from models.changes import Watch
from models.errors import UserError
from models.families import family_of
from models.families.prediction import add_prediction
from models.sources.locate import locate
from models.weights.damage import QUICK, THOROUGH, find_damage, warn_of_damage
from models.weights.parts import read_model
from parallel.comm.world import World
from parallel.launch.model_files import model_header
from parallel.launch.ranks import expected_place, open_world
from parallel.machine import hardware
from parallel.place import Place
from parallel.planner.plans import Plan, Planner
from parallel.planner.survey import cluster_of, process_bytes
from parallel.planner.words import offloading, overrides_for
from parallel.worker.executor import Executor, survey_ranks
from parallel.worker.worker import Worker

log = logging.getLogger(__name__)


class LoadedModel:
    def __init__(self, config: Config, watch: Watch, alone: bool = False) -> None:
        """Its files join `watch`. `alone` keeps the model in this process, whatever job that is a rank of."""
        overrides, self.watch = flatten(config.metadata), watch
        header = read_model(locate(config.model), overrides) if alone else model_header(config.model, overrides)
        files = header.paths
        for path in adapter_paths(config.lora).values():
            with suppress(OSError):  # reading it says what is wrong
                files += adapter_files(path)
        watch.add(files)
        family = family_of(header, config.engine.context)
        if config.engine.draft == "mtp":
            add_prediction(family, overrides)
            files += [path for path in family.paths if path not in files]
            watch.add(files)
        self.family, self.tokenizer = family, Tokenizer(header.metadata, config.chat_template)
        if config.prompt is not None and config.chat_template:
            self.tokenizer.expect_chat()
        adapters = read_adapters(config.lora, family)
        self.adapters = adapters.by_name

        place = Place() if alone else expected_place(config.mapping.fewest_ranks)
        device = hardware.device_type(config.device, config.kernels)
        training = training_for(config, family, adapters.paths, config.task)
        planner = Planner(job_for(config, family, device, adapters.paths), family, adapters.contents, training)
        planner.check(config.mapping, config.memory, place.size)
        header.metadata.check_overrides()

        places = THOROUGH if config.task == "verify" else QUICK
        self.damage = warn_of_damage(find_damage(files, places))

        with ExitStack() as stack:
            world = World(place) if alone else stack.enter_context(open_world(place.size))
            answers = survey_ranks(world, device, config.threads, config.share_gpus)
            ranks = cluster_of(answers, world.place.hosts).hardware(place.size, config.memory, process_bytes(answers))
            plan = next(planner.ranking(config.mapping, ranks))
            if problem := plan.problem():
                raise UserError(problem)
            _announce(plan, device)
            self.plan, self.job = plan, plan.job()
            self.executor = Executor(world, self.job)
            stack.callback(self.executor.close)
            with watch.reading():
                most_pages = self.executor.load(family, adapters.contents)
            self.damage += warn_of_damage(_damage_elsewhere(world, self.executor.find_damage(places), self.damage))
            adapters.contents.clear()  # or the plan would keep their files in memory
            self.pages, self.context, self.more_context = size_cache(config.engine, family.context, most_pages)
            self.executor.start(self.pages)
            self.check_files()
            self.close: Callable[[], None] = stack.pop_all().close

    def check_files(self) -> None:
        """On every rank, after work other than the loop's steps, which check for themselves."""
        self.watch.check()
        self.executor.call(Worker.check_files)


def _damage_elsewhere(world: World, by_rank: list[list[str]], known: list[str]) -> list[str]:
    first_ranks: dict[str, int] = {}
    for rank, found in enumerate(by_rank):
        first_ranks = dict.fromkeys(found, rank) | first_ranks
    return [f"{world.name(rank)}: {message}" for message, rank in first_ranks.items() if message not in known]


def _announce(plan: Plan, device: str) -> None:
    if (ranks := plan.mapping.world_size) > 1:
        log.info("%d ranks on %s: %s", ranks, device, " ".join(overrides_for(plan.mapping, prefix="")))
    if offloaded := offloading(plan):
        log.info("Offloading %s.", offloaded)
        if device == "cuda" and (gpus := torch.cuda.device_count()) > ranks:
            log.info("This host has %d GPUs. task=plan gives the command that uses them all.", gpus)
