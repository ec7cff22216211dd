"""From a `Config` to a model that is ready on its ranks."""

import logging
from contextlib import ExitStack

from launcher.engine.adapters import check_adapters
from launcher.engine.capacity import size_cache
from launcher.settings import Config, flatten
from launcher.text.tokenizer import Tokenizer
from models.families import family_of
from models.sources.locate import locate
from models.weights.parts import read_model
from parallel import hardware
from parallel.job import Job
from parallel.launch import expected_place, open_world
from parallel.model_files import model_header
from parallel.pipeline import Pipeline
from parallel.place import Place
from parallel.plan import plan_mapping
from parallel.world import World

log = logging.getLogger(__name__)


class Loaded:
    def __init__(self, config: Config, alone: bool = False) -> None:
        """`alone` keeps the model in this process, whatever job that is a rank of."""
        overrides = flatten(config.metadata)
        header = read_model(locate(config.model), overrides) if alone else model_header(config.model, overrides)
        family = family_of(header)
        self.family, self.tokenizer = family, Tokenizer(header.metadata)
        self.adapters, adapter_paths = check_adapters(config.lora, family)  # by name, in the order given

        place = Place() if alone else expected_place(config.mapping.fewest_ranks)
        device = hardware.device_type(config.device, config.kernels)
        mapping = plan_mapping(family, config.mapping, place.size, place.local_size if device == "cuda" else 1)
        header.metadata.check_overrides()
        if place.size > 1:
            shape = f"pp_size={mapping.pp_size} tp_size={mapping.tp_size} pp_partition={list(mapping.pp_partition)}"
            log.info("%d ranks on %s: %s", place.size, device, shape)

        limits = config.engine
        self.job = job = Job(
            model=config.model,
            path=header.path.absolute(),
            overrides=overrides,
            mapping=mapping,
            device=device,
            threads=config.threads,
            dtype=config.dtype,
            kernels=config.kernels,
            max_batch_tokens=limits.max_batch_tokens,
            max_seqs=limits.max_seqs,
            context=limits.context or family.context,
            adapters=adapter_paths,
        )
        with ExitStack() as stack:
            self.pipeline = Pipeline(World(place) if alone else stack.enter_context(open_world(place.size)), job)
            stack.callback(self.pipeline.close)
            most_pages = self.pipeline.load(family)
            self.pages, self.context, self.more_context = size_cache(limits, family.context, most_pages)
            self.pipeline.start(self.pages)
            self.close = stack.pop_all().close
