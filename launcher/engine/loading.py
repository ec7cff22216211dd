"""From a `Config` to a model that is ready on its ranks."""

import logging
from contextlib import ExitStack

import torch

from launcher.engine.adapters import read_adapters
from launcher.engine.capacity import size_cache
from launcher.engine.jobs import job_for
from launcher.settings import Config, flatten
from launcher.text.tokenizer import Tokenizer
from models.errors import UserError
from models.families import family_of
from models.sources.locate import locate
from models.weights.parts import read_model
from parallel.machine import hardware
from parallel.messages.world import World
from parallel.pipeline import Pipeline, survey_ranks
from parallel.planner.plans import Plan, Planner
from parallel.planner.survey import cluster_of, process_bytes
from parallel.planner.words import offloading, overrides_for
from parallel.starting.launch import expected_place, open_world
from parallel.starting.model_files import model_header
from parallel.starting.place import Place

log = logging.getLogger(__name__)


class Loaded:
    def __init__(self, config: Config, alone: bool = False) -> None:
        """`alone` keeps the model in this process, whatever job that is a rank of."""
        overrides = flatten(config.metadata)
        header = read_model(locate(config.model), overrides) if alone else model_header(config.model, overrides)
        family = family_of(header)
        self.family, self.tokenizer = family, Tokenizer(header.metadata)
        if config.prompt is not None and config.chat_template:
            self.tokenizer.expect_chat()
        adapters = read_adapters(config.lora, family)
        self.adapters = adapters.by_name

        place = Place() if alone else expected_place(config.mapping.fewest_ranks)
        device = hardware.device_type(config.device, config.kernels)
        planner = Planner(job_for(config, family, device, adapters.paths), family, adapters.contents)
        planner.check(config.mapping, config.memory, place.size)
        header.metadata.check_overrides()

        with ExitStack() as stack:
            world = World(place) if alone else stack.enter_context(open_world(place.size))
            answers = survey_ranks(world, device, config.threads)
            seats = cluster_of(answers, world.place.hosts).seats(place.size, config.memory, process_bytes(answers))
            plan = next(planner.ranking(config.mapping, seats))
            if problem := plan.problem():
                raise UserError(problem)
            _announce(plan, device)
            self.plan, self.job = plan, plan.job()
            self.pipeline = Pipeline(world, self.job)
            stack.callback(self.pipeline.close)
            most_pages = self.pipeline.load(family, adapters.contents)
            adapters.contents.clear()  # or the plan would keep their files in memory
            self.pages, self.context, self.more_context = size_cache(config.engine, family.context, most_pages)
            self.pipeline.start(self.pages)
            self.close = stack.pop_all().close


def _announce(plan: Plan, device: str) -> None:
    if (ranks := plan.mapping.world_size) > 1:
        log.info("%d ranks on %s: %s", ranks, device, " ".join(overrides_for(plan.mapping, prefix="")))
    if offloaded := offloading(plan):
        log.info("Offloading %s.", offloaded)
        if device == "cuda" and (cards := torch.cuda.device_count()) > ranks:
            log.info("This host has %d cards. task=plan gives the command that uses them all.", cards)
