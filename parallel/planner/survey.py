"""What each rank says of its hardware before a mapping is chosen, and the cluster that their answers describe."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import torch

from parallel.machine import hardware, memory
from parallel.planner.cluster import Card, Cluster, Link, Node
from parallel.starting.place import Place

_NVLINK = Link(bandwidth=200, latency=5)
_NVLINKED = ("SXM", "HBM3", "H200", "B200")  # in the names of cards that come on such boards


def describe(place: Place, kind: str, threads: int | None) -> dict[str, Any]:
    with memory.needed_for(kind, "starting", "Stop what else is using the card"):
        device = hardware.bind(kind, threads, place)
        free = memory.free_on(device)
    card = None if free is None else {"model": hardware.describe(device), "memory": max(1, free)}
    return {"card": card, "host": memory.host_share(place), "process": memory.rss(), "cores": torch.get_num_threads()}


def cluster_of(answers: Sequence[dict[str, Any]], hosts: Sequence[str]) -> Cluster:
    nodes = []
    for _, ranks in groupby(range(len(answers)), lambda rank: hosts[rank] if hosts else ""):
        own = [answers[rank] for rank in ranks]
        cards = [Card.model_validate(answer["card"]) for answer in own if answer["card"]]
        linked = cards and all(any(sign in card.model for sign in _NVLINKED) for card in cards)
        host, cores = (len(own) * min(answer[key] for answer in own) for key in ("host", "cores"))
        nodes.append(Node(cards=cards, ranks=len(own), memory=host, cores=cores, link=_NVLINK if linked else None))
    return Cluster(nodes=nodes)


def process_bytes(answers: Sequence[dict[str, Any]]) -> int:
    return max(answer["process"] for answer in answers)


def this_machine(kind: str, threads: int | None, ranks_on_cpu: int) -> Cluster:
    """As local ranks would find it, without starting any."""
    ranks = torch.cuda.device_count() or 1 if kind == "cuda" else ranks_on_cpu
    return cluster_of([describe(Place(rank, ranks, rank, ranks), kind, threads) for rank in range(ranks)], ())
