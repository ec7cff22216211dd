"""The pipeline-parallel schedule of training (1F1B): micro-batches go down the stages and back.

torch.distributed.pipelining wants micro-batches of shapes that are known ahead, and ours differ in every step.

Neighbours name their transfers in the same order, so the schedule would finish even if every send blocked. On a GPU
it may: NCCL runs a pair's transfers one after the other, and allocating memory or loading a kernel can wait for them.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import torch
import torch.distributed as dist
from torch import Tensor

from models.ops.interface import Kernels
from models.stage import Stage
from parallel.comm.links import Links
from parallel.comm.world import wait
from parallel.machine.stopwatch import Stopwatch
from parallel.training.loss import Scored, score
from parallel.training.messages import Example, Objective
from parallel.training.passes import MicroBatch


def one_forward_one_backward(count: int, later_stages: int) -> Iterator[tuple[bool, int]]:
    """Whether each turn goes forward, and its micro-batch. A stage holds at most `later_stages` + 1 at a time."""
    for index in range(count + later_stages):
        if index < count:
            yield True, index
        if index >= later_stages:
            yield False, index - later_stages


@dataclass
class Schedule:
    stage: Stage
    kernels: Kernels
    links: Links
    stopwatch: Stopwatch
    pp_size: int
    later_stages: int
    recompute: bool

    @torch.no_grad()
    def run(
        self,
        work: Sequence[Sequence[Example]],
        objective: Objective,
        learn: bool,
        adapter: int = 1,
        references: Sequence[Tensor] = (),
    ) -> list[Scored]:
        """The last stage gives each micro-batch's scores. If it is to `learn`, side paths gain their gradients."""
        stage, links = self.stage, self.links
        under_way: deque[MicroBatch] = deque()
        sending: deque[list[dist.Work]] = deque()
        scores: list[Scored] = []

        def arrival(index: int) -> Tensor | None:
            if links.previous is None or index >= len(work):
                return None
            return links.receive(sum(example.targets[-1] for example in work[index]), stage.width)

        arrived: Tensor | None = None
        for forward, index in one_forward_one_backward(len(work), self.later_stages):
            if forward:
                under_way.append(micro := MicroBatch(work[index], adapter, stage, self.kernels, links))
                hidden, arrived = arrival(index) if arrived is None else arrived, None
                with self.stopwatch.running():
                    hidden = micro.forward(hidden, learn, self.recompute)
                    if stage.head is not None:
                        wanted = work[index], objective, references[index] if references else None, learn
                        scored, grad = score(hidden, *wanted, stage.head, self.kernels, links.all_gather)
                        scores.append(scored)
                if stage.head is None:
                    sending.append(links.post(hidden))
            else:
                micro = under_way.popleft()
                if not learn:
                    continue
                if stage.head is None:
                    grad = links.receive(micro.batch.n_tokens, stage.width, backward=True)
                with self.stopwatch.running():
                    grad = micro.backward(grad)
                if links.previous is not None:
                    arrived = arrival(index + self.later_stages + 1)  # which that stage sends before it takes `grad`
                    sending.append(links.post(grad, backward=True))
            if len(sending) > 2 * self.pp_size + 2:  # so old that waiting for it holds up nobody
                wait(sending.popleft())
        wait(chain.from_iterable(sending))
        return scores
