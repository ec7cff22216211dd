"""What each rank says of its hardware before a mapping is chosen, and the cluster that their answers describe."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import torch

from parallel.machine import hardware, memory
from parallel.place import Place
from parallel.planner.cluster import Card, Cluster, Node


def describe(place: Place, kind: str, threads: int | None, share_gpus: bool = False) -> dict[str, Any]:
    with memory.needed_for(kind, "starting", "Stop what else is using the GPU"):
        device = hardware.bind(kind, threads, place, share_gpus)
        free = memory.free_on(device)
    sharers = hardware.sharers(device, place, share_gpus)
    card = None if free is None else {"model": hardware.describe(device), "memory": max(1, free // sharers)}
    return {"card": card, "host": memory.host_share(place), "process": memory.rss(), "cores": torch.get_num_threads()}


def cluster_of(answers: Sequence[dict[str, Any]], hosts: Sequence[str]) -> Cluster:
    nodes = []
    for _, ranks in groupby(range(len(answers)), lambda rank: hosts[rank] if hosts else ""):
        own = [answers[rank] for rank in ranks]
        cards = [Card.model_validate(answer["card"]) for answer in own if answer["card"]]
        host, cores = (len(own) * min(answer[key] for answer in own) for key in ("host", "cores"))
        nodes.append(Node(cards=cards, ranks=len(own), memory=host, cores=cores))
    return Cluster(nodes=nodes)


def process_bytes(answers: Sequence[dict[str, Any]]) -> int:
    return max(answer["process"] for answer in answers)


def this_machine(kind: str, threads: int | None, wanted_ranks: int, share_gpus: bool = False) -> Cluster:
    """This host as local ranks would find it, without starting any."""
    ranks = torch.cuda.device_count() or 1 if kind == "cuda" and not share_gpus else wanted_ranks
    places = (Place(rank, ranks, rank, ranks) for rank in range(ranks))
    return cluster_of([describe(place, kind, threads, share_gpus) for place in places], ())
