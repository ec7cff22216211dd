"""From a header and a request to each rank's slices, with no weight read and no process started."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import accumulate, chain

from models.errors import UserError
from models.families.base import Family
from models.stage import Stage, weight_bytes
from parallel.mapping import Mapping
from parallel.planner.request import MappingRequest

_ALIKE = 0.9  # of the largest capacity. Like GPUs differ a little in what they find free
_FINEST_SHARE = 32  # parts of the largest shard


def plan_stage(family: Family, mapping: Mapping, rank: int) -> Stage:
    """A rank's part of the model, without weights: each of its `Weight`s holds a `Slice`."""
    return Stage(family, mapping.layers(rank), mapping.shard(rank))


def possible_mappings(
    family: Family, whole: Stage, request: MappingRequest, capacities: Sequence[int], even: bool = False
) -> list[Mapping]:
    """Each way to fill in what `request` leaves out, for ranks that can hold weights in the given proportions.

    Stages follow those proportions, and so do a stage's shards unless they are to be `even`.
    """
    mappings, refusals, costs = [], [], _layer_costs(whole)
    partition = cache(partial(balance, costs))
    for dp_size, pp_size, tp_size in _sizes(request, len(capacities)):
        if refusal := _refusal(family, request, pp_size, tp_size):
            refusals.append(refusal)
            continue
        shape = Mapping((1,) * pp_size, tp_size, request.moe_ep_size, dp_size)
        groups = [capacities[group.start : group.stop] for group in shape.tp_groups]
        shares = [[1] * tp_size if even else _shares(group, family.vocabulary) for group in groups]
        holds = list(map(_holds, groups, shares))
        budgets = tuple(min(holds[stage::pp_size]) for stage in range(pp_size))
        by_rank = tuple(chain(*shares)) if max(map(max, shares)) > 1 else ()
        mappings.append(replace(shape, pp_partition=tuple(request.pp_partition or partition(budgets)), shares=by_rank))
    if not mappings:
        raise UserError(refusals[0])
    return mappings


def _shares(capacities: Sequence[int], vocabulary: int) -> list[int]:
    """The proportions of one stage's shards. They add up to at most the vocabulary, so that each rank has logits."""
    if min(capacities) >= _ALIKE * (most := max(capacities)):
        return [1] * len(capacities)
    finest = min(_FINEST_SHARE, vocabulary // len(capacities))
    return [max(1, round(finest * capacity / most)) for capacity in capacities]


def _holds(capacities: Sequence[int], shares: Sequence[int]) -> int:
    """The weights that a stage takes before one of its ranks is full."""
    return min(capacity * sum(shares) // share for capacity, share in zip(capacities, shares, strict=True))


def _sizes(request: MappingRequest, world_size: int) -> list[tuple[int, int, int]]:
    divisors = [size for size in range(1, world_size + 1) if world_size % size == 0]
    given = {"dp_size": request.dp_size, "pp_size": request.stages, "tp_size": request.tp_size}
    splits = [(dp, world_size // (dp * tp), tp) for dp in divisors for tp in divisors if world_size % (dp * tp) == 0]
    if fitting := [s for s in splits if all(a in (None, b) for a, b in zip(given.values(), s, strict=True))]:
        return fitting
    asked = " and ".join(
        f"mapping.{key}={size}" for key, size in given.items() if size and (key, size) != ("dp_size", 1)
    )
    raise UserError(
        f"The world size is {world_size}, which does not match {asked}: dp_size × pp_size × tp_size must equal it. "
        "Change the mapping, or the number of ranks that are started."
    )


def _refusal(family: Family, request: MappingRequest, pp_size: int, tp_size: int) -> str | None:
    if pp_size > family.n_layers:
        return (
            f"mapping.pp_size={pp_size} is more than the model's {family.n_layers} layers. "
            "Lower it, and give the other ranks to mapping.tp_size."
        )
    if tp_size > family.vocabulary:
        return f"mapping.tp_size={tp_size} is more than the model's {family.vocabulary} tokens. Lower it."
    if tp_size % (request.moe_ep_size or 1):
        return f"mapping.moe_ep_size={request.moe_ep_size} must divide mapping.tp_size={tp_size}."
    if (partition := request.pp_partition) and (sum(partition) != family.n_layers or min(partition) < 1):
        return (
            f"mapping.pp_partition={partition} must add up to the model's {family.n_layers} layers, "
            "with at least 1 in each stage."
        )
    return None


def _layer_costs(whole: Stage) -> list[int]:
    """Bytes, which are what a stage has to hold and, in a dense model, what it reads for each token."""
    assert whole.embedding is not None and whole.head is not None
    costs = [weight_bytes(block) for block in whole.blocks]
    costs[0] += weight_bytes(whole.embedding)
    costs[-1] += weight_bytes(whole.head) + whole.predictor_bytes
    return costs


def balance(costs: Sequence[int], budgets: Sequence[int]) -> tuple[int, ...]:
    """How many consecutive layers each stage gets, so that the fullest is least full. Ties go to the more even."""
    ends = list(accumulate(costs, initial=0))
    # For the first n layers in the stages so far: (the largest share of a budget, their sum of squares, lengths).
    best: dict[int, tuple[float, float, tuple[int, ...]]] = {0: (0, 0, ())}
    for stage, budget in enumerate(budgets, 1):
        scale = round(budget / max(budgets), 2) or 0.01  # like ranks differ a little in what they find free
        best = {
            n: min(
                (max(largest, full := (ends[n] - ends[start]) / scale), squares + full**2, (*lengths, n - start))
                for start, (largest, squares, lengths) in best.items()
                if start < n
            )
            for n in range(stage, len(costs) - (len(budgets) - stage) + 1)
        }
    return best[len(costs)][2]
