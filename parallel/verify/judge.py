"""Works one layer out again, on the CPU with the reference kernels, from the inputs that the real one had."""

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from models.adapters.loading import attach, read_adapter
from models.batch import Batch
from models.families.base import Family
from models.stage import Stage, weights_of
from models.weights.loader import Loader
from models.weights.slices import Shard
from parallel.job import Job
from parallel.verify.following import Following, Rounding
from parallel.verify.observe import Seen, chunk_of, logits_of

_CPU = torch.device("cpu")
# Errors are shares of the reference's size. These always pass: where only the order of sums differs, and elsewhere.
_EXACT, _ROUNDED = 0.001, 0.01
_MARGIN = 3  # so does this many times the error that rounding is found to cause in the same part


class Comparison(NamedTuple):
    order: int  # within the layer
    place: str
    part: str
    rank: int
    prefill: float  # the error
    decode: float
    allowed: float

    @property
    def error(self) -> float:
        return max(self.prefill, self.decode)


class Judge:
    def __init__(self, job: Job, family: Family, tokens: list[int], dtype: str, cache_dtype: str) -> None:
        self._mapping, self._family, self._cache_dtype = job.mapping, family, getattr(torch, cache_dtype)
        self._is_exact = job.kernels == "reference" and dtype == cache_dtype == "float32"
        self._chunk = chunk_of(job, tokens, 0, len(tokens))
        self._adapters = [read_adapter(path, family) for path in job.adapters[:1]]

    def has_files(self, layer: int) -> bool:
        weights = weights_of(Stage(self._family, range(layer, layer + 1), Shard()))
        return all(path.exists() for path in {info.path for weight in weights for info in weight.slice.tensors})

    @torch.inference_mode()
    def compare(self, layer: int, group: dict[int, Seen]) -> list[Comparison]:
        """Compares each part of a layer with the reference. `group` has what some ranks of its stage saw, by rank."""
        stage = Stage(self._family, range(layer, layer + 1), Shard())

        @cache
        def whole(kind: type[Following]) -> Seen:
            return self._reference(layer, Shard(), next(iter(group.values())), kind)

        @cache
        def expected(rank: int, kind: type[Following]) -> list[tuple[str, str, str, Tensor]]:
            seen, shard = group[rank], self._mapping.shard(rank)
            own = self._reference(layer, shard, seen, kind) if shard.size > 1 else whole(kind)
            return list(_expectations(layer, stage, own, whole(kind), seen))

        comparisons = []
        for rank, seen in group.items():
            for order, (place, part, name, right) in enumerate(expected(rank, Following)):
                if name in seen:  # a user's own module need not route or reduce as the reference does
                    width = self._family.width if name in ("output", "passed on") else None
                    errors, allowed = _errors(seen[name], right, width), _EXACT if self._is_exact else _ROUNDED
                    if max(errors) > allowed and not self._is_exact:
                        rounding = max(_errors(expected(rank, Rounding)[order][-1], right, width))
                        allowed = max(allowed, _MARGIN * rounding) if rounding < torch.inf else allowed
                    comparisons.append(Comparison(order, place, part, rank, *errors, allowed))
        return comparisons

    def _reference(self, layer: int, shard: Shard, seen: Seen, kind: type[Following]) -> Seen:
        stage, loader = Stage(self._family, range(layer, layer + 1), shard), Loader(_CPU, resident=False)
        attach(stage, self._adapters, _CPU)
        for weight in weights_of(stage):
            loader.load(weight)
        kernels, pages = kind(seen), stage.allocate_cache(len(self._chunk.pages), self._cache_dtype, _CPU)
        kernels.made["output"] = stage(seen.get("input"), Batch.of([self._chunk]), pages, kernels, kernels.all_reduce)
        if stage.head is not None:
            kernels.made["logits"] = logits_of(stage, seen["output"][-len(seen["logits"]) :], kernels)
        return kernels.made


def _expectations(
    layer: int, stage: Stage, shard: Seen, whole: Seen, seen: Seen
) -> Iterator[tuple[str, str, str, Tensor]]:
    """Each is a place, its part, the name under which that was seen, and its right value."""
    here, lookups = f"layer {layer}", () if stage.embedding is None else stage.embedding.sums
    sums = [("the embedding", part) for part in lookups] + [(here, part) for part in stage.blocks[0].sums]
    for index, (place, part) in enumerate(sums):
        if index == len(sums) - 1:
            yield from ((here, "router", name, shard[name]) for name in shard if name.startswith("router"))
        yield place, part, f"term {index}", shard[f"term {index}"]
        yield place, f"{part}, summed over the ranks", f"sum {index}", whole[f"term {index}"]
    yield here, "output", "output", shard["output"]
    yield here, "the stage's output when it runs unwatched", "passed on", seen["output"]
    if "logits" in shard:
        yield "the output head", "logits", "logits", shard["logits"]


def _errors(actual: Tensor, expected: Tensor, width: int | None = None) -> tuple[float, float]:
    """The relative errors of prefill and of decode, token by token: the first's values can be 1,000 times larger.

    A token whose values happen to be small is measured against a typical one. Columns past `width`, which are carried
    for later layers, are measured apart from the residual, whose errors their size would hide.
    """
    if actual.shape != expected.shape:
        return torch.inf, torch.inf
    if width is not None and width < actual.shape[1]:
        own, carried = (_errors(actual[:, part], expected[:, part]) for part in (slice(width), slice(width, None)))
        return max(own[0], carried[0]), max(own[1], carried[1])
    sizes = expected.double().norm(dim=1)
    errors = (actual.double() - expected).norm(dim=1) / sizes.clamp(min=max(float(sizes.median()), 1e-30))
    errors = errors.nan_to_num(torch.inf, torch.inf)
    return float(errors[:-1].square().mean().sqrt()), float(errors[-1])
