"""slurm/batch.sbatch, filled in for one job."""

import shlex
from collections.abc import Sequence
from pathlib import Path

_TEMPLATE = Path(__file__).resolve().parent.parent / "slurm" / "batch.sbatch"


def script(nodes: int, ranks_per_node: int, gpus_per_node: int, overrides: Sequence[str]) -> str:
    """Keys given after the script's name still apply, and win over `overrides`."""
    sizes = {"nodes": nodes, "ntasks-per-node": ranks_per_node, "gpus-per-node": gpus_per_node}
    options = "".join(f"#SBATCH --{option}={size}\n" for option, size in sizes.items() if size)
    _, body = _TEMPLATE.read_text().split("\n#SBATCH", 1)  # without the comment on how to give all this by hand
    arguments = " \\\n    ".join([*map(shlex.quote, overrides), '"$@"'])
    return f"#!/bin/bash\n{options}#SBATCH" + body.replace('"$@"', arguments)
