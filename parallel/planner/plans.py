"""A mapping on given hardware, and the choice among mappings."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import groupby, permutations
from operator import attrgetter

import torch

from models.adapters.contents import Contents
from models.adapters.loading import attach
from models.families.base import Family
from models.offload.placement import apply_rules
from models.stage import Stage
from models.weights.slices import Shard
from parallel.budget import MemoryBudget
from parallel.job import Job
from parallel.mapping import Mapping
from parallel.planner.cluster import RankHardware
from parallel.planner.costs import Estimate, estimate
from parallel.planner.footprint import Footprint
from parallel.planner.mappings import plan_stage, possible_mappings
from parallel.planner.request import MappingRequest, MemoryRequest
from parallel.planner.training import Training

log = logging.getLogger(__name__)

# A recording that is cut keeps what passes each cut, for every size. Past this, launches no longer matter much.
_MOST_RECORDED_WITH_CUTS = 4
_WORTH_UNEVEN_BYTES = 1.1  # times the product of the batch and prefill rates


class Plan:
    """A mapping on given hardware. The `seems_` properties look only at `samples`, and so are quick."""

    def __init__(
        self, job: Job, hardware: Sequence[RankHardware], footprint: Callable[[Mapping, int, MemoryBudget], Footprint]
    ) -> None:
        self.mapping, self.hardware, self._job, self._footprint = job.mapping, hardware, job, footprint

    @cached_property
    def footprints(self) -> list[Footprint]:
        return [self._footprint(self.mapping, rank, each.budget) for rank, each in enumerate(self.hardware)]

    @cached_property
    def largest(self) -> list[Footprint]:
        """Each stage's largest shard, in the first replica."""
        return [self._tightest(group)[0] for group in self.mapping.tp_groups[: self.mapping.pp_size]]

    @cached_property
    def samples(self) -> list[Footprint]:
        """The footprints of each stage's tightest ranks: enough to compare mappings, and far fewer than all."""
        return list(dict.fromkeys(footprint for group in self.mapping.tp_groups for footprint in self._tightest(group)))

    def _tightest(self, group: range) -> list[Footprint]:
        """For each size of shard in a stage, largest first: its first rank's, in the least budget of those ranks."""
        alike: dict[int, list[int]] = {}
        for rank, share in zip(group, self.mapping.shard(group.start).proportions, strict=True):
            alike.setdefault(share, []).append(rank)
        return [
            self._footprint(self.mapping, ranks[0], min((self.hardware[rank].budget for rank in ranks), key=_capacity))
            for _, ranks in sorted(alike.items(), reverse=True)
        ]

    @cached_property
    def estimate(self) -> Estimate:
        return estimate(self.mapping, self.hardware, self.largest)

    @cached_property
    def seems_to_fit(self) -> bool:
        return not any(footprint.problem() for footprint in self.samples)

    @property
    def seems_to_offload(self) -> bool:
        return any(footprint.residency.offloaded for footprint in self.samples)

    @property
    def seems_resident(self) -> bool:
        return self.seems_to_fit and not self.seems_to_offload

    def problem(self) -> str | None:
        """Why it does not fit, for the rank that needs most, so that the budget which it names will do for all."""
        found = {rank: problem for rank, footprint in enumerate(self.footprints) if (problem := footprint.problem())}
        if not found:
            return None
        rank = max(found, key=lambda rank: found[rank].needed)
        words = f"Rank {rank}: " * (self.mapping.world_size > 1) + found[rank].words
        if training := self.footprints[rank].budget.training:
            words += f" A training pass takes {training >> 20}MiB: lower finetune.max_length and micro_batch_tokens."
        return words

    def job(self) -> Job:
        """The job to run, with the budgets and the limits on recording that all ranks must agree on."""
        job = replace(self._job, budgets=tuple(footprint.budget for footprint in self.footprints))
        if any(rule.replace for rule in job.rules):  # the user's code may do anything
            return replace(job, most_recorded=0)
        if any(footprint.residency.offloaded for footprint in self.footprints):
            return replace(job, most_recorded=_MOST_RECORDED_WITH_CUTS)
        return job


class Planner:
    def __init__(
        self, job: Job, family: Family, adapters: Sequence[Contents] = (), training: Training | None = None
    ) -> None:
        """The job's mapping and budgets are yet to be filled in. `adapters` are what its adapters' files hold."""
        self._job, self._family, self._whole = job, family, Stage.whole(family)
        self._adapters, self._training = adapters, training
        self._footprints: dict[tuple[range, Shard, MemoryBudget, object], Footprint] = {}
        placed = apply_rules(self._whole, job.rules)
        for number, name in placed.overreach.items():
            log.warning("Placement rule %d also matches %s. To stop at a whole number, add \\b.", number + 1, name)
        for number, rule in enumerate(job.rules):
            if number not in placed.applied:
                said = rule.match.model_dump(mode="json", exclude_none=True)
                log.warning("Placement rule %d matches no module that the rules before it leave: %s", number + 1, said)

    def check(self, request: MappingRequest, budgets: MemoryRequest, ranks: int) -> None:
        """Refuse what is wrong on any hardware, before there are ranks to ask. A run adds no replicas unasked."""
        possible_mappings(self._family, self._whole, replace(request, dp_size=request.dp_size or 1), [1] * ranks)
        budgets.of(0, ranks)

    def plans(self, request: MappingRequest, hardware: Sequence[RankHardware]) -> list[Plan]:
        """Shards follow memory. Where that would cost speed, even shards are kept if they hold every weight."""
        capacities = [_capacity(each.budget) for each in hardware]

        def planned(even: bool) -> list[Plan]:
            mappings = possible_mappings(self._family, self._whole, request, capacities, even)
            return [Plan(replace(self._job, mapping=mapping), hardware, self._footprint) for mapping in mappings]

        plans = planned(even=False)
        if not any(map(_burdens_a_slow_rank, plans)):
            return plans
        pairs = zip(plans, planned(even=True), strict=True)
        return [even if _burdens_a_slow_rank(plan) and even.seems_resident else plan for plan, even in pairs]

    def ranking(self, request: MappingRequest, hardware: Sequence[RankHardware]) -> Iterator[Plan]:
        """The plans with the fewest replicas, best first: a run takes the first. Then those with more, best first.

        Past the two smallest sizes of replica that hold the weights, replicas only get fewer, and are left out.
        """
        replicas = attrgetter("mapping.dp_size")
        fewest, *others = (
            list(same) for _, same in groupby(sorted(self.plans(request, hardware), key=replicas), replicas)
        )
        quickest = partial(self._with_quicker_stages, request)
        yield from ranked(map(quickest, fewest))
        replicated, holding = [], 0
        while others and holding < 2:
            replicated += (group := others.pop())
            holding += any(plan.seems_resident for plan in group)
        yield from ranked(map(quickest, replicated))

    def _with_quicker_stages(self, request: MappingRequest, plan: Plan) -> Plan:
        """On a GPU, a small dense layer takes about as long as one with experts. So like numbers of layers may win."""
        stages = plan.mapping.pp_size
        each, more = divmod(self._family.n_layers, stages)
        even = replace(plan.mapping, pp_partition=(each + 1,) * more + (each,) * (stages - more))
        if request.pp_partition or self._job.device != "cuda" or even == plan.mapping:
            return plan
        other = Plan(replace(self._job, mapping=even), plan.hardware, self._footprint)
        if not other.seems_resident or (new := other.estimate).sequences < (old := plan.estimate).sequences:
            return plan
        return other if new.batch * new.prefill > _WORTH_UNEVEN_BYTES * old.batch * old.prefill else plan

    def _footprint(self, mapping: Mapping, rank: int, budget: MemoryBudget) -> Footprint:
        passes, saves = mapping.pp_size - mapping.stage(rank), rank == 0
        key = mapping.layers(rank), mapping.shard(rank), budget, self._training and (passes, saves)
        if key not in self._footprints:
            stage = plan_stage(self._family, mapping, rank)
            if self._training is not None:
                budget = self._training.in_budget(budget, self._job, stage, passes, saves)
            self._footprints[key] = Footprint(self._job, stage, budget)
            if self._adapters:
                attach(stage, self._adapters, torch.device("meta"))
        return self._footprints[key]


def ranked(plans: Iterable[Plan]) -> list[Plan]:
    """Those that fit come first, and among them the best for latency and throughput alike."""
    if len(plans := list(plans)) == 1:
        return plans
    return sorted(plans, key=lambda plan: (not plan.seems_to_fit, -plan.estimate.merit))


def _burdens_a_slow_rank(plan: Plan) -> bool:
    """Whether a slower GPU has the larger shard. More RAM says nothing of a host's speed, so it counts as slower."""
    if not (shares := plan.mapping.shares):
        return False
    if any(each.budget.device_is_host for each in plan.hardware):
        return True
    stages = (
        {(shares[rank], plan.hardware[rank].device.bandwidth) for rank in group} for group in plan.mapping.tp_groups
    )
    return any(a[0] > b[0] and a[1] < b[1] for kinds in stages for a, b in permutations(kinds, 2))


def _capacity(budget: MemoryBudget) -> int:
    """Roughly how many bytes of weights the budget holds."""
    return max(1, min(limit for limit in (budget.device or budget.host, budget.weights) if limit is not None))
