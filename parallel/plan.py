"""From a header and a request to each rank's slices, with no weight read and no process started."""

from collections.abc import Sequence
from itertools import accumulate

from models.errors import UserError
from models.families.base import Family
from models.stage import Stage, weight_bytes
from parallel.mapping import Mapping
from parallel.request import MappingRequest


def plan_stage(family: Family, mapping: Mapping, rank: int) -> Stage:
    """A rank's part of the model, without weights: each of its `Weight`s holds a `Slice`."""
    return Stage(family, mapping.layers(rank), mapping.shard(rank))


def plan_mapping(family: Family, request: MappingRequest, world_size: int, fast_peers: int = 1) -> Mapping:
    """Fill in what `request` leaves out. `fast_peers` ranks at a time have links fast enough for all-reduces."""
    whole = Stage.whole(family)
    pp_size, tp_size = _sizes(request, world_size // (request.dp_size or 1), family.n_layers, fast_peers)
    if pp_size > family.n_layers:
        raise UserError(
            f"mapping.pp_size={pp_size} is more than the model's {family.n_layers} layers. "
            "Lower it, and give the other ranks to mapping.tp_size."
        )
    if tp_size > family.vocabulary:
        raise UserError(f"mapping.tp_size={tp_size} is more than the model's {family.vocabulary} tokens. Lower it.")
    if tp_size % (request.moe_ep_size or 1):
        raise UserError(f"mapping.moe_ep_size={request.moe_ep_size} must divide mapping.tp_size={tp_size}.")

    partition = request.pp_partition or balance(_layer_costs(whole), pp_size)
    if sum(partition) != family.n_layers or min(partition) < 1:
        raise UserError(
            f"mapping.pp_partition={list(partition)} must add up to the model's {family.n_layers} layers, "
            "with at least 1 in each stage."
        )
    return Mapping(tuple(partition), tp_size, request.moe_ep_size, request.dp_size or 1)


def _sizes(request: MappingRequest, world_size: int, n_layers: int, fast_peers: int) -> tuple[int, int]:
    fitting = [
        (world_size // tp, tp)
        for tp in range(1, world_size + 1)
        if world_size % tp == 0 and request.tp_size in (None, tp) and request.stages in (None, world_size // tp)
    ]
    if not fitting:
        given = {"pp_size": request.stages, "tp_size": request.tp_size}
        asked = " and ".join(f"mapping.{key}={value}" for key, value in given.items() if value)
        raise UserError(
            f"The world size is {world_size}, which does not match {asked}: pp_size × tp_size must equal it. "
            "Change the mapping, or the number of ranks that torchrun starts."
        )

    def badness(sizes: tuple[int, int]) -> tuple[bool, bool, int]:
        pp, tp = sizes
        return pp > n_layers, tp % (request.moe_ep_size or 1) != 0, abs(tp - fast_peers)

    return min(fitting, key=badness)


def _layer_costs(whole: Stage) -> list[int]:
    """Bytes, which are what a stage has to hold and, in a dense model, what it reads for each token."""
    assert whole.embedding is not None and whole.head is not None
    costs = [weight_bytes(block) for block in whole.blocks]
    costs[0] += weight_bytes(whole.embedding)
    costs[-1] += weight_bytes(whole.head)
    return costs


def balance(costs: Sequence[int], stages: int) -> tuple[int, ...]:
    """Lengths of consecutive runs whose largest sum is the least possible; ties go to the more even."""
    ends = list(accumulate(costs, initial=0))
    # For the first n layers in the stages so far: (largest sum, sum of squares, lengths).
    best: dict[int, tuple[int, int, tuple[int, ...]]] = {0: (0, 0, ())}
    for stage in range(1, stages + 1):
        best = {
            n: min(
                (max(largest, ends[n] - ends[start]), squares + (ends[n] - ends[start]) ** 2, (*lengths, n - start))
                for start, (largest, squares, lengths) in best.items()
                if start < n
            )
            for n in range(stage, len(costs) - (stages - stage) + 1)
        }
    return best[len(costs)][2]
