"""A worker's part in training. All ranks answer each call together."""

from functools import wraps
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor

from models.adapters.contents import Contents
from models.adapters.differentiable import Differentiable
from models.adapters.fusing import fuse, unfuse
from models.adapters.loading import attach, read_adapter
from models.layers.linear import Linear
from models.ops.calls import Call
from models.ops.select import check_kernels, select_kernels
from models.stage import Stage, side_paths, weights_of
from models.weights.slices import Matrix
from parallel.comm.calls import Method, remote
from parallel.training import checkpoint
from parallel.training.messages import Example, Objective, Pair, unflatten
from parallel.training.schedule import Schedule
from parallel.training.state import State
from parallel.worker.worker import Worker


def _training_call(method: Method) -> Method:
    @wraps(method)
    def call(trainer: "Trainer", *arguments: Any) -> Any:
        remedy = "Lower finetune.micro_batch_tokens, finetune.max_length or finetune.rank"
        with trainer._model.memory_for("training", remedy):
            return method(trainer, *arguments)

    return remote(cast(Method, call))


class Trainer:
    def __init__(self, worker: Worker) -> None:
        self._job, self._family, self._rank = worker.job, worker.family, worker.place.rank
        self._model, self._links, self._stopwatch = worker.model, worker.links, worker.stopwatch
        self._fused: list[Linear] = []
        self._grad = torch.empty(0)

    @_training_call
    def begin(self, layout: list[Pair], seed: int, recompute: bool) -> list[str]:
        """Gives the operations of the backward pass that run on the reference kernels."""
        job, model, mapping = self._job, self._model, self._job.mapping
        self._links.open_for_training()
        self._state = State(layout, mapping, self._rank)
        self._state.start(read_adapter(job.adapters[0], self._family).factors if job.adapters else {}, seed)

        dtype = torch.float32 if model.dtype == torch.float16 else model.dtype  # gradients are too small for float16
        backward = select_kernels(job.kernels, model.device, dtype)
        fallbacks = check_kernels(backward, job.kernels, model.device, dtype, _backward_calls(model.stage))
        kernels, later = Differentiable(model.kernels, backward), mapping.pp_size - 1 - mapping.stage(self._rank)
        self._schedule = Schedule(model.stage, kernels, self._links, self._stopwatch, mapping.pp_size, later, recompute)
        return fallbacks

    @_training_call
    def enter(self) -> None:
        """Switches from generating to training: takes the adapter out of the weights that it was fused into."""
        torch.cuda.empty_cache()  # what outlasts this phase must not settle in blocks that the cache will want back
        unfuse(self._fused, self._model.device)
        self._fused = []

    @_training_call
    def leave(self, fusing: bool) -> None:
        """Switches to generating with the adapter as it now is. With `fusing`, it is added into float weights."""
        torch.cuda.empty_cache()
        self._attach(self._state.tensor[0])
        self._fused = fuse(self._model.stage) if fusing else []

    @_training_call
    def compute(self, work: list[list[list[Example]]], aim: Objective, learn: bool) -> dict[str, float]:
        """`work` has each replica's micro-batches. The ranks' results add up to those of the whole step."""
        mapping, rank = self._job.mapping, self._rank
        own = work[mapping.replica(rank)]
        values = self._state.tensor[0].to(self._model.device).detach().requires_grad_(learn)
        with torch.enable_grad():
            self._attach(values)
        # Micro-batches add up their gradients in the shards, which pass them on to `values` once.
        paths = [path for path in side_paths(self._model.stage) if path]
        shards = [weight.values for path in paths for weight in (path.first, path.second)]
        leaves = [shard.detach().requires_grad_(learn) for shard in shards]
        for path, first, second in zip(paths, leaves[::2], leaves[1::2], strict=True):
            path.hold(first, second, path.selection)

        references = [s.logprobs for s in self._schedule.run(own, aim, learn=False, adapter=0)] if aim.kl else []
        scores = self._schedule.run(own, aim, learn, references=references)
        results = {"loss": 0.0, "kl": 0.0, "squared_norm": 0.0}
        if rank == mapping.reporter(mapping.replica(rank)):
            results |= {"loss": sum(float(s.loss) for s in scores), "kl": sum(float(s.divergence) for s in scores)}
        if learn:
            self._grad = self._summed(values, shards, leaves)
            if rank < mapping.replica_size and rank % mapping.tp_size == 0:
                results["squared_norm"] = sum(float(part.square().sum()) for part in self._grad.split(1 << 18))
        return results

    def _summed(self, values: Tensor, shards: list[Tensor], leaves: list[Tensor]) -> Tensor:
        reached = {shard: leaf.grad for shard, leaf in zip(shards, leaves, strict=True) if leaf.grad is not None}
        torch.autograd.backward(list(reached), list(reached.values()))
        for leaf in leaves:
            leaf.grad = None
        grad = torch.zeros_like(values) if values.grad is None else values.grad
        self._links.sum_copies(grad)
        return grad.cpu()

    @_training_call
    def update(self, step: int, learning_rate: float, weight_decay: float, clipping: float) -> None:
        self._state.update(self._grad.mul_(clipping), step, learning_rate, weight_decay)
        self._grad = torch.empty(0)

    @_training_call
    def gather(self, what: str) -> Tensor | None:
        """The whole state or gradient, on rank 0. The others give None, so no tensor has to travel as JSON."""
        return self._state.gather({"state": self._state.tensor, "gradient": self._grad}[what])

    @_training_call
    def restore(self, path: str) -> None:
        self._state.scatter(None if self._rank else checkpoint.read_state(Path(path)))

    def _attach(self, values: Tensor) -> None:
        attach(
            self._model.stage, [Contents(Path("training"), unflatten(values, self._state.layout))], self._model.device
        )


def _backward_calls(stage: Stage) -> list[Call]:
    """A gradient passes a weight the other way round, and latent attention passes some both ways."""
    calls = []
    for matrix in (weight for weight in weights_of(stage) if isinstance(weight, Matrix)):
        stack = matrix.packed.part(slice(None) if matrix.packed.data.ndim == 3 else None)
        for transposed in (True, False) if "head_matmul" in matrix.operations else (True,):
            x = torch.empty(1, stack.shape[0], stack.shape[1 if transposed else 2])
            calls.append(Call.of("head_matmul", x, stack, transposed))
    return list({call.layout: call for call in calls}.values())
