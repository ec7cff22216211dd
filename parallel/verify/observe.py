"""Runs a prompt through the real stages, and notes what went into and came out of each of this rank's layers."""

import io
from base64 import b64decode, b64encode
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from models.batch import Batch, Chunk
from models.layers.base import AllReduce
from models.ops.interface import Kernels
from models.ops.operation import Operation
from models.ops.routing import route
from models.ops.sparse import choose_entries
from models.stage import Stage
from models.state.paged import pages_for
from parallel.comm.world import wait
from parallel.job import Job
from parallel.worker.loading import LoadedStage
from parallel.worker.worker import Worker

_HEAD_TOKENS = 4  # the last ones, whose logits are compared

# By name, with a row for each token. A layer has "input" unless it starts with the embedding, "term N" and "sum N"
# around each all-reduce, "router N" and "chosen N" for each routing, an indexer's "choice", and "output". A stage's
# last layer also has "passed on", from the step as it really runs, and the model's last has "logits".
Seen = dict[str, Tensor]


@torch.inference_mode()
def observe(worker: Worker, tokens: list[int]) -> dict[int, Seen]:
    """The last token is a decode step. Each step runs twice, because nothing can be seen inside a recorded one.

    Both are padded alike: a GPU's kernels and sums round by the size of the batch, and a whole stage adds that up.
    """
    job, model, runner, links = worker.job, worker.model, worker.runner, worker.links
    stage, kernels, notes = model.stage, model.kernels, _Notes(model, worker.all_reduce)
    spare = pages_for(len(tokens))  # a page, and a state slot
    cache = stage.allocate_cache(spare + 1, model.cache_dtype, model.device)
    for chunk in _chunks(job, tokens):
        count, padding = len(chunk.tokens), runner.padding([chunk])
        batch = Batch.of([chunk, *(Chunk([0] * each, 0, [spare], target=spare) for each in padding)], model.device)
        hidden = None if links.previous is None else links.receive(count, stage.width)
        with notes.taking(hidden, count):
            padded = None if hidden is None else functional.pad(hidden, (0, 0, 0, sum(padding)))
            out = stage(padded, batch, cache, kernels, notes.all_reduce)[:count]
        if stage.head is not None and (wanted := chunk.position + count + _HEAD_TOKENS - len(tokens)) > 0:
            notes.add("logits", logits_of(stage, out[-wanted:], kernels))
        notes.add("passed on", passed_on := runner([chunk], hidden, None))
        if links.next is not None:
            wait(links.post(passed_on))
    return {layer: {name: torch.cat(steps) for name, steps in seen.items()} for layer, seen in notes.layers.items()}


def chunk_of(job: Job, tokens: list[int], start: int, stop: int) -> Chunk:
    """Those tokens as a chunk. It runs with the first adapter, as input rows do."""
    return Chunk(tokens[start:stop], start, list(range(pages_for(stop))), 1 if job.adapters else 0)


def logits_of(stage: Stage, hidden: Tensor, kernels: Kernels) -> Tensor:
    """The logits of some tokens of the pass just made."""
    assert stage.head is not None
    stage.selection.adapters = stage.selection.adapters[: len(hidden)]
    return stage.head(hidden, kernels)


def _chunks(job: Job, tokens: list[int]) -> Iterator[Chunk]:
    prefill, most_at_once = len(tokens) - 1, job.max_batch_tokens
    spans = [(start, min(start + most_at_once, prefill)) for start in range(0, prefill, most_at_once)]
    for start, stop in (*spans, (prefill, len(tokens))):
        yield chunk_of(job, tokens, start, stop)


class _Notes:
    def __init__(self, model: LoadedStage, all_reduce: AllReduce) -> None:
        self.layers: dict[int, dict[str, list[Tensor]]] = {layer: defaultdict(list) for layer in model.stage.layers}
        self._stage, self._kernels, self._all_reduce = model.stage, model.kernels, all_reduce
        self._rows = 0
        self._begin(self._stage.layers[0], None)

    def add(self, name: str, values: Tensor) -> None:
        self.layers[self._layer][name].append(values[: self._rows].to("cpu", copy=True))

    def all_reduce(self, x: Tensor) -> None:
        self.add(f"term {self._sums}", x)
        self._all_reduce(x)
        self.add(f"sum {self._sums}", x)
        self._sums += 1

    @contextmanager
    def taking(self, hidden: Tensor | None, rows: int) -> Iterator[None]:
        """What follows the first `rows` is padding."""
        real_run, self._rows = self._kernels.run, rows

        def run(operation: Operation[..., Any], arguments: dict[str, Any]) -> Any:
            result = real_run(operation, arguments)
            if operation is route:
                self.add(f"router {self._routings}", arguments["logits"])
                self.add(f"chosen {self._routings}", result[0])
                self._routings += 1
            elif operation is choose_entries:
                self.add("choice", result)
            return result

        def after_block(_: object, __: object, output: Tensor) -> None:
            self.add("output", output)
            if self._layer + 1 in self.layers:
                self._begin(self._layer + 1, output)

        self._begin(self._stage.layers[0], hidden)
        with ExitStack() as stack:
            for block in self._stage.blocks:
                stack.enter_context(block.register_forward_hook(after_block))
            stack.callback(setattr, self._kernels, "run", real_run)
            self._kernels.run = run  # type: ignore[method-assign]
            yield

    def _begin(self, layer: int, hidden: Tensor | None) -> None:
        self._layer, self._sums, self._routings = layer, 0, 0
        if hidden is not None:
            self.add("input", hidden)


def to_json(seen: Seen) -> str:
    arrays: dict[str, Any] = {name: values.numpy() for name, values in seen.items()}
    np.savez(buffer := io.BytesIO(), **arrays)
    return b64encode(buffer.getvalue()).decode()


def from_json(text: str) -> Seen:
    with np.load(io.BytesIO(b64decode(text)), allow_pickle=False) as arrays:
        return {name: torch.from_numpy(values) for name, values in arrays.items()}
