"""A cluster from its GPUs alone, as in `4x3090`, `2x8xh100` or `2x3090+4060ti`. The rest is assumed."""

import math
import re
from typing import Any

from parallel.planner.gpu_names import described

_NODES = re.compile(r"(\d{1,4}) ?[x×*] ?(?=\d{1,3} ?[x×*])", re.IGNORECASE)
_LEAST_RAM_GIB, _CORES_A_GPU = 64, 8
_SERVER_BANDWIDTH = 400  # GB/s, of the host's memory
_INFINIBAND = {"bandwidth": "200Gb/s", "latency": 15}


def document_for(text: str) -> dict[str, Any]:
    """What a cluster file would hold. Raises ValueError for a GPU that is not known."""
    nodes = _NODES.match(text := text.strip())
    names = [name.strip() for name in text[nodes.end() if nodes else 0 :].split("+")]
    cards = [described({"model": name}) for name in names]
    gpus = sum(card.get("count", 1) for card in cards)
    gib = sum(card.get("count", 1) * card["memory"] >> 30 for card in cards)
    node = {
        "count": int(nodes[1]) if nodes else 1,
        "cards": names,
        "memory": f"{2 ** math.ceil(math.log2(max(gib, _LEAST_RAM_GIB)))}GiB",
        "cores": _CORES_A_GPU * gpus,
    }
    if all(card.get("link") for card in cards):  # such GPUs come only in servers
        return {"nodes": [node | {"bandwidth": _SERVER_BANDWIDTH}], "network": _INFINIBAND}
    return {"nodes": [node]}
