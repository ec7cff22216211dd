"""Count, with no GPU, what the host does to launch a step of 2,048 prompt tokens, and how often sampling reads logits.

    python -m benchmarks.gpu.steps

The engine runs on the Triton back end with launches that only count, and graphs whose replay does nothing. So the time
leaves out the driver's own, for two graphs and a few small copies. Replaying costs Python the same for any model, and
this one is narrow, with Llama-8B's vocabulary.
"""

import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks import shapes
from launcher.engine.runtime import Runtime
from launcher.settings import Config, Limits, Sampling
from models.layers.vocabulary import Logits
from models.ops.graphs import Graphs
from models.ops.operation import Result
from models.ops.triton import launch
from models.ops.triton.kernels import TritonKernels
from models.ops.triton.tiles import H100
from parallel.worker import loading
from parallel.worker.sampler import ROW, noise_of, sample
from parallel.worker.step import SAMPLE, Step
from parallel.worker.worker import Worker

_VOCABULARY, _ROWS, _ROUNDS = 128256, 32, 9
_MODEL = shapes.dense("llama", (1, 256, 2, 1, 256, _VOCABULARY), "Q4_K", "Q4_K", ("Q4_K",))


class StepCounts(NamedTuple):
    launch_ms: float  # of the thread's CPU time
    launches: int  # of Triton's kernels, from Python
    replays: int  # of graphs
    passes: int  # over the logits


class _IdleGraphs(Graphs):
    def __init__(self) -> None:
        self.replays = 0

    def capture(self, step: Callable[[], Result]) -> Callable[[], Result]:
        out = step()

        def replay() -> Result:
            self.replays += 1
            return out

        return replay


class _Passes(TorchDispatchMode):
    """Each time that a kernel or a torch operation takes or gives a tensor as large as the logits."""

    count = 0

    def note(self, *values: Any, **named: Any) -> None:
        tensors = (leaf for leaf in tree_leaves([values, named]) if isinstance(leaf, Tensor))
        self.count += sum(tensor.numel() >= _ROWS * _VOCABULARY for tensor in tensors)

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **(kwargs or {}))
        if not (operation.is_view or operation.__name__.startswith("new_")):
            self.note(args, kwargs, result)
        return result


@contextmanager
def _runtime(kernels: TritonKernels) -> Iterator[Runtime]:
    tokens = Limits().batch_tokens(on_cpu=False)
    limits = Limits(tokens, context=2 * tokens, cache_tokens=2 * tokens, prefix_cache=False)
    with ExitStack() as stack:
        shapes.write(_MODEL, path := Path(stack.enter_context(tempfile.TemporaryDirectory()), "m.gguf"))
        stack.enter_context(
            mock.patch.multiple(loading, select_kernels=lambda *_: kernels, check_kernels=lambda *_: [])
        )
        stack.enter_context(mock.patch.object(Tensor, "new_empty", Tensor.new_zeros))  # since no kernel writes
        config = Config(model=str(path), device="cpu", kernels="triton", threads=1, engine=limits)
        yield stack.enter_context(closing(Runtime(config)))


def count_steps() -> StepCounts:
    graphs, launched, steps = _IdleGraphs(), list[None](), list[tuple[float, int, int]]()
    kernels, real = TritonKernels(torch.bfloat16, H100, graphs), Worker.run

    def timed(worker: Worker, step: Step) -> Any:
        launches, replays, start = len(launched), graphs.replays, time.thread_time()
        action = real(worker, step)
        steps.append((1000 * (time.thread_time() - start), len(launched) - launches, graphs.replays - replays))
        return action

    with mock.patch.object(launch, "run", lambda *_, **__: launched.append(None)), _runtime(kernels) as runtime:
        prompt, sampling = [3] * runtime.job.max_batch_tokens, Sampling(max_tokens=1, temperature=1)
        with mock.patch.object(Worker, "run", timed):
            for seed in range(_ROUNDS):
                list(runtime.rows([runtime.generation(0, prompt, sampling, seed)]))
    times, launches, replays = zip(*steps, strict=True)
    return StepCounts(statistics.median(times), max(launches), max(replays), _count_passes(kernels))


def _count_passes(kernels: TritonKernels) -> int:
    rows, ids, passes = np.zeros(_ROWS, ROW), range(_VOCABULARY), _Passes()
    rows["given"], rows["temperature"], rows["top_p"] = SAMPLE, 1, 1
    head = mock.Mock(ids=ids, return_value=torch.empty(_ROWS, _VOCABULARY))
    with mock.patch.object(launch, "run", passes.note), passes, np.errstate(invalid="ignore"):
        logits = Logits.of(head, torch.empty(_ROWS, 0), kernels, torch.from_numpy(noise_of(rows)))
        sample(logits, ids, _VOCABULARY, rows, kernels, lambda own: own[None])
    return passes.count


if __name__ == "__main__":
    print(count_steps())
