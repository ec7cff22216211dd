"""What a decode step costs beside the model, in CPU time: python -m benchmarks.host_time.

First with no model, at several contexts. Then a whole step on a toy model of one layer.
"""

import argparse
import random
import statistics
import tempfile
import time
from collections import deque
from contextlib import closing, nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from benchmarks.shapes import dense, write
from launcher.engine.loop import Loop, schedulers_for
from launcher.engine.runtime import Runtime
from launcher.engine.sequences import Generation
from launcher.settings import Config, Limits, Sampling
from models.page_tables import PageTables
from models.state.paged import PAGE, pages_for
from parallel.worker.slots import RequestSlots
from parallel.worker.step import Step, StepOutput

_TOY = dense("llama", (1, 64, 2, 1, 128, 512), "Q8_0", "Q8_0", ("Q8_0",))
_ROUNDS = 9  # of a page's steps each, since a sequence costs most where it starts a page
_NEW = (_ROUNDS + 2) * PAGE


class NoModel:
    """In the place of an `Executor`. It makes and reads the messages, and lays out the batch as a worker does."""

    exchange = nullcontext

    def __init__(self, pages: int, sequences: int, context: int) -> None:
        self._slots = RequestSlots(PageTables([pages], sequences, pages_for(context), torch.device("cpu")), False)
        self._replies: deque[bytes] = deque()
        self.worker_s = 0.0

    def submit(self, step: Step, replica: int) -> None:
        step.encode()
        start = time.thread_time()
        self._slots.apply(step).pack()
        self._replies.append(StepOutput(np.full(len(step.rows), 7, np.int32), np.zeros(len(step.rows))).encode())
        self.worker_s += time.thread_time() - start

    def collect(self, replica: int) -> StepOutput:
        return StepOutput.decode(self._replies.popleft())


def start_decoding(runtime: Runtime, loop: Loop, count: int, length: int, sampling: Sampling) -> None:
    prompts = (random.choices(range(3, 256), k=PAGE) + [3] * (length - PAGE + n % PAGE) for n in range(count))
    sequences = [Generation(0, ids, sampling, n, runtime.tokenizer, 1 << 30) for n, ids in enumerate(prompts)]
    for sequence in sequences:
        loop.add(sequence, streaming=False)
    while not all(sequence.token_ids for sequence in sequences):
        loop.step()


def step_ms(loop: Loop) -> float:
    def a_round() -> float:
        start = time.thread_time()
        for _ in range(PAGE):
            loop.step()
        return (time.thread_time() - start) / PAGE

    return 1000 * statistics.median(a_round() for _ in range(_ROUNDS))


def without_model(runtime: Runtime, limits: Limits, length: int, sampling: Sampling) -> None:
    context = length + PAGE + sampling.max_tokens
    pages, limits = limits.max_seqs * (pages_for(context) + 1), replace(limits, max_batch_tokens=1 << 20)
    executor = NoModel(pages, limits.max_seqs, context)
    loop = Loop(executor, schedulers_for(runtime.plan, runtime.family, limits, pages))
    start_decoding(runtime, loop, limits.max_seqs, length, sampling)
    executor.worker_s = 0.0
    whole, worker = step_ms(loop), 1000 * executor.worker_s / (_ROUNDS * PAGE)
    print(f"context {length}: rank 0 takes {whole:.2f} ms a step, {worker:.2f} of them as a worker")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sequences", type=int, default=256)
    parser.add_argument("--contexts", type=int, nargs="*", default=[128, 4000, 32000])
    parser.add_argument("--temperature", type=float, default=0)
    given = parser.parse_args()

    sampling = Sampling(_NEW, given.temperature, ignore_eos=True)
    limits = Limits(max_batch_tokens=2 * PAGE * given.sequences, max_seqs=given.sequences, context=2 * _NEW)
    with tempfile.TemporaryDirectory() as folder:
        write(_TOY, path := Path(folder, "toy.gguf"))
        with closing(Runtime(Config(model=str(path), device="cpu", threads=1, engine=limits))) as runtime:
            for length in given.contexts:
                without_model(runtime, limits, length, sampling)
            start_decoding(runtime, runtime.loop, given.sequences, PAGE, sampling)
            print(f"a whole step on the toy model: {step_ms(runtime.loop):.2f} ms")


if __name__ == "__main__":
    main()
