"""Every figure that a plan rests on, whether it was given, looked up or assumed."""

from collections.abc import Iterator

from parallel.planner import costs
from parallel.planner.cluster import A_CORE, FOR_NCCL, USABLE, Cluster, Link
from parallel.planner.plans import Plan
from parallel.planner.training import Training
from parallel.planner.words import size


def assumptions(cluster: Cluster, plan: Plan, process: int, draft: int, training: Training | None) -> Iterator[str]:
    for node in cluster.nodes:
        link = f"; between its ranks {_link(node.inner_link)}" if len(node.devices) > 1 else ""
        ram = f"{size(node.memory)} of RAM at {node.bandwidth:g} GB/s"
        yield f"{node.count} node(s) with {node.cores} cores and {ram}{link}"
        for card in dict.fromkeys(node.cards):
            count = sum(other.count for other in node.cards if other == card)
            yield (
                f"  {count} x {card.model}: {size(card.memory)} free, {card.bandwidth:g} GB/s, "
                f"{card.tflops:g} TFLOP/s, PCIe at {card.pcie:g} GB/s"
            )
    if plan.hardware[-1].node:
        yield f"between nodes {_link(cluster.network)}, which is {8 * cluster.network.bandwidth:g} Gb/s"
    on_gpus = cluster.device == "cuda"
    nccl = f", less {size(FOR_NCCL)} a GPU for NCCL" if on_gpus and len(plan.hardware) > 1 else ""
    yield f"{USABLE:.0%} of that memory is usable{nccl}; a rank's process starts at {size(process)} of RAM"
    if on_gpus:
        yield f"a GPU reaches {costs.REACHED:.0%} of its bandwidth and its TFLOP/s"
        bounds = (f"{costs.REACHED * bound:.0%} for {kind}" for kind, bound in costs.ISSUE_BOUNDS.items())
        yield f"  but of its bandwidth only {', '.join(bounds)}"
    yield (
        f"a CPU core reaches {A_CORE[0]} GB/s and {A_CORE[1]} TFLOP/s; the disk reads {costs.DISK / 1e9:g} GB/s; "
        f"each layer adds {costs.A_LAYER * 1e6:g} µs"
    )
    yield f"rank 0 takes {costs.A_STEP * 1e3:g} ms a step, and {costs.A_SEQUENCE * 1e6:g} µs for each of its sequences"
    if draft:
        yield f"the draft model takes {size(draft)} on rank 0's device, with its KV cache; speeds leave out its gain"
    if training is not None:
        most = max(footprint.budget.training for footprint in plan.footprints)
        yield f"a training pass has {training.tokens} tokens, and takes up to {size(most)} in place of a step"


def _link(link: Link) -> str:
    return f"{link.latency:g} µs and {link.bandwidth:g} GB/s"
