"""What a plan asks of Slurm, and slurm/batch.sbatch filled in with it."""

import shlex
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

from parallel.planner.cluster import USABLE, Cluster, RankHardware

_TEMPLATE = Path(__file__).resolve().parents[2] / "slurm" / "batch.sbatch"
TIME = "4:00:00"  # a job that needs longer requeues itself, and carries on


def options_for(cluster: Cluster, hardware: Sequence[RankHardware]) -> list[str]:
    """Options for sbatch or srun. They hold for every node, so where nodes differ they suit the smallest."""
    nodes = [list(own) for _, own in groupby(hardware, lambda rank: rank.node)]
    installed = [node.memory for node in cluster.nodes for _ in range(node.count)]
    # A run keeps a margin in what it is given, and Slurm offers less than is installed.
    wanted = max(sum(rank.budget.host for rank in own) / USABLE for own in nodes)
    memory = min(wanted, USABLE * min(installed[: len(nodes)]))
    ranks = max(map(len, nodes))
    sizes = {
        "nodes": len(nodes),
        "ntasks": len(hardware),
        "ntasks-per-node": ranks,
        "gpus-per-node": ranks if cluster.device == "cuda" else None,
        "cpus-per-task": min(rank.cores for rank in hardware),
        "mem": f"{-(-int(memory) >> 20)}M",
    }
    return [f"--{option}={size}" for option, size in sizes.items() if size]


def script(options: Sequence[str], overrides: Sequence[str]) -> str:
    """Options before the script's name and keys after it still apply, and win over these."""
    header = "".join(f"#SBATCH {option}\n" for option in (*options, f"--time={TIME}"))
    _, body = _TEMPLATE.read_text().split("\n#SBATCH", 1)  # without the comment on how to give all this by hand
    arguments = " \\\n    ".join([*map(shlex.quote, overrides), '"$@"'])
    return f"#!/bin/bash\n{header}#SBATCH" + body.replace('"$@"', arguments)
