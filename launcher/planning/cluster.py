"""What `cluster=` names: a file, a preset, its GPUs, or this machine."""

import os

from launcher.settings import Config
from launcher.settings.presets import presets_of, read_document
from models.disk import user_path
from models.errors import UserError
from parallel.machine import hardware
from parallel.planner.cluster import Cluster
from parallel.planner.shorthand import document_for
from parallel.planner.survey import this_machine


def cluster_for(config: Config) -> Cluster:
    if config.cluster is None:
        device = hardware.device_type(config.device, config.kernels)
        return this_machine(device, config.threads, config.mapping.fewest_ranks, config.share_gpus)
    cluster, _ = read_document("cluster", _document(config.cluster), Cluster)
    if config.device not in ("auto", cluster.device):
        raise UserError(
            f"device={config.device} does not match the cluster, which runs on {cluster.device}. Leave it out."
        )
    return cluster


def _document(given: object) -> object:
    """Expands a shorthand such as 4x3090 into a cluster document. Anything else is returned as it is."""
    if not isinstance(given, str | int):
        return given
    text, presets = str(given), presets_of("cluster")
    is_path = "/" in text or text.endswith((".yaml", ".yml")) or os.path.isfile(user_path(text))  # noqa: PTH113
    if is_path or text.lower() in presets:
        return text
    try:
        return document_for(text)
    except ValueError as error:
        raise UserError(
            f"cluster={text} is not a file, a preset ({', '.join(presets)}), or GPUs as in 4x3090, 2x8xh100 and "
            f"2x3090+4060ti: {error}. A GPU's memory may follow its name, as in 2xmine-48gb."
        ) from error
