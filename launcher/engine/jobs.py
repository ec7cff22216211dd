"""From a `Config` to the `Job` that the planner completes."""

from pathlib import Path
from typing import Any

from launcher.engine.capacity import cache_tokens
from launcher.settings import Config, flatten
from launcher.settings.presets import read_document
from models.families.base import Family
from models.offload.rules import Rule
from models.plugins import anchored
from parallel.job import Job
from parallel.mapping import Mapping


def job_for(config: Config, family: Family, device: str, adapters: tuple[Path, ...]) -> Job:
    limits = config.engine
    return Job(
        model=config.model,
        path=family.header.path.absolute(),
        overrides=flatten(config.metadata),
        mapping=Mapping((family.n_layers,)),
        device=device,
        threads=config.threads,
        dtype=config.dtype,
        kernels=config.kernels,
        max_batch_tokens=limits.batch_tokens(on_cpu=device == "cpu"),
        max_seqs=limits.decode_rows,
        most_running=limits.max_seqs,
        draft_rows=limits.decode_rows if limits.draft else 0,
        mtp=limits.draft == "mtp",
        context=limits.context or family.context,
        cache_tokens=cache_tokens(limits, family.context),
        cache_type=limits.cache_type,
        cache_key="engine.cache_tokens" if limits.cache_tokens else "engine.context",
        rules=_rules(config.placement),
        adapters=adapters,
        share_gpus=config.share_gpus,
        all_reduce=config.all_reduce,
        repack=config.repack,
        measure=config.task == "bench",
    )


def _rules(placement: Any) -> tuple[Rule, ...]:
    if placement is None:
        return ()
    rules, folder = read_document("placement", placement, list[Rule])
    for rule in rules:
        if rule.replace is not None:
            rule.replace.kind = anchored(rule.replace.kind, folder)
    return tuple(rules)
