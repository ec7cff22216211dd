"""Compare a back end with the reference on a call that a model makes.

The call keeps its layouts and a slice of its weight, so that it runs the very binaries that the model will.
Its activations become random, and a product is repeated at each size for which the back end has another kernel.
"""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from models.batch import Batch, Chunk
from models.errors import is_out_of_memory
from models.ops.calls import Call
from models.ops.fusions import FUSIONS
from models.ops.interface import Kernels, Probe
from models.ops.operation import OPERATIONS, Need, tensors_of
from models.ops.reference.kernels import ReferenceKernels
from models.ops.rotary import Rotation
from models.ops.sparse import Entries, best_entries
from models.state.paged import PAGE, LayerCache
from models.weights.packed import Packed

logger = logging.getLogger(__name__)

_TOLERANCE = 0.005  # of the error to the result, both as root mean squares. Rounding weights to bfloat16 gives 0.002
_NEGLIGIBLE = 1e-5  # an untrained token's weights may be too small for float16
_COMPARED_ROWS = 160
_DENSE = "matmul", "matmuls", "swiglu_matmul"
# The tokens and the position of each sequence: a prompt's chunk, then a context long enough to be split.
_ATTENDED = [[(4, 4 * PAGE - 2), (1, 2)], [(1, 12 * PAGE - 3), (1, 2)]]


@torch.inference_mode()
def agrees(kernels: Kernels, call: Call, device: torch.device) -> bool:
    variants = list(_Variants(kernels, device).of(call))
    try:
        results = [_outcome(variant, kernels) for variant in variants]
    except Exception as error:  # a compiler or a driver may raise anything
        if is_out_of_memory(error):
            raise
        logger.warning("The fast kernel for %s failed: %s", label(call.need), error)
        return False
    references = [_outcome(_narrowed(each), ReferenceKernels()) for each in compress(variants, results)]
    return all(map(_are_close, zip(*filter(None, results), strict=True), zip(*references, strict=True)))


def label(need: Need) -> str:
    operation, kind = need
    return " ".join([operation, *(kind if isinstance(kind, tuple) else [kind.name])])


def _outcome(call: Call, kernels: Kernels) -> list[Tensor]:
    """Its results, and what it writes to. Nothing if the back end declines a fusion that it offers."""
    given = call.arguments
    stored = [given["pages"]] if call.operation == "store" else given["cache"] if call.operation == "rope_store" else ()
    for pages in stored:  # small values stand where nothing is to be written
        pages[:] = torch.full(pages.shape, 0.1, device=pages.device)
    if call.operation in FUSIONS and kernels.offers(call.need):
        if (result := kernels.fused(call.operation, given)) is None:
            return []
    elif call.operation in OPERATIONS and not stored and (name := OPERATIONS[call.operation].writes):
        written = given[name].clone()
        result = call.with_arguments(**{name: written}).run(kernels)
        result = written if result is None else (written, result)
    else:
        result = call.run(kernels)
    parts = [*(() if result is None else tensors_of(result)), *(pages.float() for pages in stored)]
    parts = [part[..., :_COMPARED_ROWS] if call.operation in _DENSE else part for part in parts if part.numel()]
    return [part.to("cpu", torch.float64 if part.is_floating_point() else torch.int64, copy=True) for part in parts]


def _narrowed(call: Call) -> Call:
    """The reference would need much memory for all the rows that some probes have."""
    if call.operation not in _DENSE:
        return call
    return _with_weights(call, [weight[:_COMPARED_ROWS] for weight in call.weights])


def _with_weights(call: Call, parts: list[Packed]) -> Call:
    """Each part has the first rows of its weight."""

    def cut(bias: Tensor | None, part: Packed) -> Tensor | None:
        return None if bias is None else bias[: part.shape[0]].to(part.data.device)

    changes: dict[str, Any] = {"weights": parts, "weight": parts[0], "bias": cut(call.arguments.get("bias"), parts[0])}
    changes["biases"] = list(map(cut, call.arguments.get("biases", ()), parts))
    return call.with_arguments(**{name: value for name, value in changes.items() if name in call.arguments})


def _are_close(results: Sequence[Tensor], references: Sequence[Tensor]) -> bool:
    """The scale is that of all the variants, since one may have a single value. A damaged weight's NaN is no fault."""
    if [result.shape for result in results] != [reference.shape for reference in references]:
        return False
    if not references[0].is_floating_point():
        return all(map(torch.equal, results, references))
    limit = _TOLERANCE * _size(torch.cat([each[each.isfinite()] for each in references])) + _NEGLIGIBLE
    return all(
        _size((ours - theirs)[theirs.isfinite()]) <= limit for ours, theirs in zip(results, references, strict=True)
    )


def _size(values: Tensor) -> float:
    return float(values.norm()) / max(1, len(values)) ** 0.5


class _Variants:
    """Makes the small calls with random inputs that stand for one call of the model."""

    def __init__(self, kernels: Kernels, device: torch.device) -> None:
        self._kernels, self._device, self._generator = kernels, device, torch.Generator().manual_seed(0)

    def of(self, call: Call) -> Iterator[Call]:
        given = call.arguments
        if call.operation == "embed":
            table = self._slice(given["table"], Probe(1).rows)
            yield call.with_arguments(tokens=self._ids(table.shape[0], 5, 1)[:, 0], table=table, first=1)
        elif call.weights:
            yield from self._products(call)
        elif call.operation == "attention":
            yield from self._attentions(call, given["q"], given["cache"])
        elif call.operation in ("store", "rope_store"):
            pages = given["pages"] if "pages" in given else given["cache"].keys
            slots = torch.randperm(len(pages) * pages.shape[2], generator=self._generator)[: len(given["slots"])] - 1
            kept = {name: given[name] for name in given.keys() & {"pages"}}
            yield self._refill(call).with_arguments(**kept, slots=slots.to(self._device, torch.int32))
        elif any(isinstance(value, Entries) for value in given.values()):
            yield from self._over_entries(call)
        elif "batch" in given:
            yield from (
                self._refill(call).with_arguments(batch=each) for each in self._batches(given["batch"].n_tokens)
            )
        else:
            yield self._refill(call)

    def _batches(self, tokens: int) -> Iterator[Batch]:
        """A new prompt and a chunk that goes on from its state, then a decode step. The tracer has three slots."""
        prompt = [
            Chunk([0] * (tokens - 1), 0, [0], source=-1, target=1),
            Chunk([0], tokens - 1, [0], source=1, target=2),
        ]
        yield Batch.of(prompt, self._device)
        yield Batch.of([Chunk([0], 1, [n], source=n % 3, target=n % 3) for n in range(tokens)], self._device)

    def _products(self, call: Call) -> Iterator[Call]:
        given, x = call.arguments, call.arguments["x"]
        slots = given["chosen"].shape[1] if "chosen" in given else min(2, x.shape[1]) if x.ndim == 3 else 1
        stacks = [each.part(slice(slots if each.data.ndim == 3 else None)) for each in call.weights]
        matrices = stacks[0].shape[0] if stacks[0].data.ndim == 3 else 1
        for tokens, rows in self._kernels.probes(max(1, slots), max(1, matrices)):
            if rows > _COMPARED_ROWS and (call.operation not in _DENSE or rows > stacks[0].shape[0]):
                continue
            parts = [self._slice(stack, rows) for stack in stacks]
            shape = tokens, *(slots,) * (x.ndim - 2), parts[0].shape[-2 if given.get("transposed") else -1]
            changes: dict[str, Any] = {"x": self._exact(x, shape)}
            if "chosen" in given:
                changes |= {"chosen": self._ids(matrices, tokens, slots), "first": 1}
            if "shares" in given:
                changes["shares"] = self._random(given["shares"], (tokens, slots))
            yield _with_weights(call, parts).with_arguments(**changes)

    def _exact(self, like: Tensor, shape: Sequence[int]) -> Tensor:
        """Activations that no back end rounds, so that a small probe cannot fail by chance. Their scales differ."""
        x = self._random(like, shape, signs=True)
        distinct = x[:, None] if x.ndim == 2 else x[:, :1] if x.stride(1) == 0 else x
        distinct[1::2] *= 2
        distinct[..., 256:512] *= 2
        return x

    def _attentions(self, call: Call, q: Tensor, cache: LayerCache) -> Iterator[Call]:
        cache = LayerCache(cache.keys[:, :2], cache.values[:, :2])
        for pages in cache.keys, cache.values:
            pages[:] = torch.randn(pages.shape, generator=self._generator).to(self._device)
        heads = min(q.shape[1], 2 * call.arguments["group"] - call.arguments["offset"])
        table = [(3 + 2 * n + n // 3) % len(cache.keys) for n in range(12)]
        variant: dict[str, Any] = {}
        if "sinks" in call.arguments:
            variant["sinks"] = self._random(call.arguments["sinks"], (heads,))
        for spans, pages_seen in zip(_ATTENDED, (2, 10), strict=True):
            for name in call.arguments.keys() & {"window", "chunk"}:  # it hides some of the context
                variant[name] = min(call.arguments[name], pages_seen * PAGE + call.arguments[name] % 16)
            batch = Batch.of([Chunk([0] * tokens, position, table) for tokens, position in spans], self._device)
            queries = self._random(q, (batch.n_tokens, heads, q.shape[2]))
            yield call.with_arguments(q=queries, cache=cache, batch=batch, scale=q.shape[2] ** -0.5, **variant)

    def _over_entries(self, call: Call) -> Iterator[Call]:
        """No back end rounds these values or their scores, so all must choose alike."""
        given = call.arguments
        caches = {name: value for name, value in given.items() if isinstance(value, Entries)}
        for cache in caches.values():
            signs = torch.randn(cache.pages.shape, generator=self._generator).sign()
            cache.pages[:] = (127 / 64 * signs).to(self._device)
        table = [(3 + 2 * n + n // 3) % min(len(cache.pages) for cache in caches.values()) for n in range(12)]
        for spans in [(4, 8 * PAGE - 2), (1, 2)], _ATTENDED[1]:  # the first completes a block of any size
            batch = Batch.of([Chunk([0] * tokens, position, table) for tokens, position in spans], self._device)
            own: dict[str, Any] = {name: replace(cache, batch=batch) for name, cache in caches.items()}
            for name in sorted(given.keys() & {"q", "weights"}):
                own[name] = self._random(given[name], (batch.n_tokens, *given[name].shape[1:]), signs=True)
            if "count" in given:  # few enough to leave some out
                own["count"] = min(given["count"], 16 + given["count"] % 16)
            if given.get("chosen") is not None:
                own["chosen"] = self._chosen(given["chosen"], own["entries"], given.get("block", 1))
            if "scale" in given:
                own["scale"] = given["q"].shape[2] ** -0.5 / 3
            yield self._refill(call).with_arguments(**own)

    def _chosen(self, like: Tensor, entries: Entries, block: int) -> Tensor:
        count = min(like.shape[1], 128 // block + like.shape[1] % 16)
        entries = replace(entries, every=entries.every * block)
        seen = [entries.seen(chunk)[1] for _, chunk in entries.batch.chunks()]
        scores = (self._random(like.new_empty(own.shape), own.shape).masked_fill(~own, -torch.inf) for own in seen)
        chosen = torch.cat([best_entries(own, count) for own in scores])
        return self._random(like, chosen.shape).copy_(chosen)

    def _slice(self, weight: Packed, rows: int) -> Packed:
        """A back end may have other code for a multiple of 16 rows, so the slice has the whole's remainder."""
        leading = [slice(None)] * (weight.data.ndim - 2)
        return weight.part((*leading, slice(rows + weight.shape[-2] % 16))).to(self._device)

    def _ids(self, held: int, tokens: int, slots: int) -> Tensor:
        """Distinct in each row. They are the ids from 1 that are held, and a few around them that are not."""
        order = torch.rand(tokens, max(held + 2, slots), generator=self._generator).argsort(1)[:, :slots]
        order[0] = torch.arange(1, slots + 1)
        return order.to(self._device, torch.int32).contiguous()

    def _refill(self, call: Call) -> Call:
        return call.with_arguments(**{name: self._refilled(value) for name, value in call.arguments.items()})

    def _refilled(self, value: Any) -> Any:
        if isinstance(value, Rotation):
            return replace(value, cos=self._refilled(value.cos), sin=self._refilled(value.sin))
        if not isinstance(value, Tensor):
            return value
        return self._random(value, value.shape) if value.dtype == torch.float32 else value.to(self._device)

    def _random(self, like: Tensor, shape: Sequence[int], signs: bool = False) -> Tensor:
        """With the strides and the alignment of `like`."""
        lead = like.data_ptr() % 16 // like.itemsize
        extent = 1 + sum(max(0, size - 1) * stride for size, stride in zip(shape, like.stride(), strict=True))
        values = torch.randn(lead + extent, generator=self._generator)
        return (1.5 * values.sign() if signs else values).to(self._device).as_strided(shape, like.stride(), lead)
