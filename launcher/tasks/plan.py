"""What fits where, and which mapping is best. It reads headers only, and starts no rank."""

import gc
import shlex
from dataclasses import replace
from typing import Any

from launcher.engine.adapters import read_adapters
from launcher.engine.jobs import job_for
from launcher.engine.training_memory import training_for
from launcher.planning import sbatch
from launcher.planning.assumptions import assumptions
from launcher.planning.cluster import cluster_for
from launcher.planning.draft import draft_bytes
from launcher.planning.tables import show_ranking, show_ranks
from launcher.planning.verdict import Verdict, fits_in
from launcher.runs.paths import Paths
from launcher.settings import Config, flatten, leaves
from launcher.settings.unused import ONLY_FOR_PLANNING, among, planned_task, set_keys
from launcher.spelling import as_argument
from models.errors import UserError
from models.families import family_of
from models.families.prediction import add_prediction
from models.sources.remote import header_of
from parallel.machine import memory
from parallel.planner.cluster import Cluster
from parallel.planner.plans import Plan, Planner
from parallel.planner.request import MappingRequest
from parallel.planner.words import offloading, overrides_for

_MOST_LISTED = 16


def run(config: Config) -> int:
    gc.disable()  # it would walk the stages of every mapping again and again, and they all live to the end
    try:
        return _plan(config)
    finally:
        gc.enable()


def _plan(config: Config) -> int:
    paths = Paths(replace(config, input=None, output=None))  # those belong to the run that is planned
    family = family_of(header_of(config.model, flatten(config.metadata)))
    if config.engine.draft == "mtp":
        add_prediction(family, flatten(config.metadata))
    cluster, process = cluster_for(config), memory.rss()
    task, left_out = planned_task(config)
    adapters = read_adapters(config.lora, family)
    training, draft = training_for(config, family, adapters.paths, task), draft_bytes(config, cluster.device)
    planner = Planner(job_for(config, family, cluster.device, adapters.paths), family, adapters.contents, training)
    hardware = cluster.hardware(_world_size(config.mapping, cluster), config.memory, process, config.threads, draft)
    best, *_ = plans = list(planner.ranking(config.mapping, hardware))
    fastest = max(plans, key=lambda plan: (plan.seems_to_fit, plan.estimate.batch))

    print("Assumed; cluster= and its file change the hardware:")
    print(*(f"  {line}" for line in assumptions(cluster, best, process, draft, training)), "", sep="\n")
    show_ranks(best)
    if offloaded := offloading(best):
        print(f"Offloaded {offloaded}.")
    try:
        verdict = Verdict.of(best, config.engine, family.context)
        print(verdict.words(), end="\n\n")
    except UserError as refusal:
        verdict = None
        print(f"It does not fit. {refusal}\n")
    show_ranking(plans[:_MOST_LISTED])
    options = sbatch.options_for(cluster, hardware)
    if verdict:
        print(f"The best mapping:\n  {_command(config, best, options)}")
        if left_out:
            print(f"No one task uses all of the keys, so that leaves out {', '.join(left_out)}.")
        if fastest.mapping.dp_size > best.mapping.dp_size:
            print(f"For the most throughput:\n  {_command(config, fastest, options)}")
    paths.write_report(_report(best, verdict))
    if config.sbatch is not None:
        if not verdict:
            raise UserError(f"sbatch={config.sbatch} was not written, since the model does not fit. See above.")
        paths.write_sbatch(sbatch.script(options, _overrides(config, best)))
        print(f"{config.sbatch} asks for {' '.join(options)} --time={sbatch.TIME}.")
    return 0


def _world_size(request: MappingRequest, cluster: Cluster) -> int:
    """The whole cluster, unless the mapping leaves nothing open or does not divide it."""
    if (fewest := request.fewest_ranks) > cluster.size:
        raise UserError(f"The mapping has {fewest} ranks, and the cluster {cluster.size}. Name a larger cluster=.")
    return fewest if (request.stages and request.tp_size) or cluster.size % fewest else cluster.size


def _report(plan: Plan, verdict: Verdict | None) -> dict[str, Any]:
    return {
        "fits": verdict is not None,
        "fits_in": verdict and fits_in(plan.footprints),
        "sequences": verdict.sequences(verdict.context) if verdict else 0,
        "ranks": [
            {**footprint.figures(rank), "peak_rss_bytes": footprint.peak_rss_bytes}
            for rank, footprint in enumerate(plan.footprints)
        ],
    }


def _command(config: Config, plan: Plan, slurm_options: list[str]) -> str:
    start = ["srun", *slurm_options, "python", "-m", "launcher"] if plan.hardware[-1].node else ["ggufrun"]
    return shlex.join([*start, *_overrides(config, plan)])


def _overrides(config: Config, plan: Plan) -> list[str]:
    """What the user has set, with the plan's mapping."""
    task, left_out = planned_task(config)
    overrides = [] if task == Config.task else [f"task={task}"]
    wanted = {key for key in set_keys(replace(config, task=task)) if not among(key, (*ONLY_FOR_PLANNING, *left_out))}
    for key, value, _ in leaves(config):
        if key in wanted:
            items = flatten({key: value}) if key == "metadata" else {key: value}
            overrides += [f"{name}={as_argument(name, item)}" for name, item in items.items()]
    return overrides + overrides_for(plan.mapping)
