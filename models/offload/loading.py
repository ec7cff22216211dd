"""Carries out a `Residency`: each weight goes to the device, or stays on the host behind a `Source`."""

import mmap

import torch

from models.offload.copies import copy_stream
from models.offload.residency import Residency
from models.offload.source import Source
from models.offload.streamer import Streamer
from models.offload.weight import Offloaded
from models.stage import Stage, weights_of
from models.weights.loader import Loader, Repack
from models.weights.packed import Repacked
from models.weights.slices import Weight


def load_weights(
    stage: Stage, residency: Residency, device: torch.device, private: bool, repack: Repack | None
) -> tuple[list[Source], Streamer | None]:
    """With `private`, a CPU rank copies its resident weights, as a GPU would, and does not use the mapped file."""
    offloaded: set[Weight] = {item.matrix for item in residency.offloaded}
    loader = Loader(device, resident=True, private=private, repack=repack)
    for weight in (*weights_of(stage), *stage.predictor_weights):
        if weight not in offloaded:
            loader.load(weight)

    sources, streamer = [], Streamer(residency.slot, device, copy_stream(device)) if offloaded else None
    on_host = {paged: Loader(torch.device("cpu"), resident=not paged) for paged in (False, True)}
    # Where some are read from the disk at each use, a quick start is worth more than a quick first step.
    read_in = not residency.offloaded_bytes(paged=True)
    for item in residency.items:
        matrix = item.matrix
        if streamer is not None and (offload := residency.offloaded.get(item)) is not None:
            on_host[offload.paged].load(matrix)
            sources.append(source := Source(item, offload, on_host[offload.paged]))
            matrix.packed = Offloaded(matrix.packed.data, matrix.packed.type, source, streamer, range(source.sizes[0]))
        if read_in and matrix.usage and matrix.packed.data.is_cpu and not isinstance(matrix.packed, Repacked):
            matrix.packed.data.flatten(-2)[..., :: mmap.PAGESIZE].sum()
    return sources, streamer
