"""Drafts from the model's prediction block. The last stage makes them as soon as it has sampled a step."""

import math
import time

import numpy as np
import torch
from torch import Tensor

from models.batch import FORMS, Layout
from models.layers.base import AllReduce
from models.runner import Runner
from models.state.paged import PAGE
from parallel.worker.loading import LoadedStage
from parallel.worker.sampler import AllGather, sample_from
from parallel.worker.slots import RequestSlots
from parallel.worker.step import SAMPLE, Step, StepOutput

LEAST_SURE = math.log(0.4)  # a draft ends with the first token that its drafter thinks less likely
_MOST_DEFERRED = 64  # tokens


class Proposer:
    def __init__(
        self,
        model: LoadedStage,
        runner: Runner,
        slots: RequestSlots,
        all_reduce: AllReduce,
        all_gather: AllGather,
        step_tokens: int,
    ) -> None:
        assert model.stage.predictor is not None
        self._predictor, self._kernels, pages = model.stage.predictor, model.kernels, runner.tables.pool_sizes[0]
        self._runner, self._slots, self._all_reduce, self._all_gather = runner, slots, all_reduce, all_gather
        self._draws, self._most_deferred = model.draws, min(_MOST_DEFERRED, step_tokens)
        self._deferred: list[tuple[Layout, Tensor]] = []  # decode steps that the block has yet to read
        self._cache = self._predictor.allocate(pages, model.cache_dtype, model.device)
        # The model's final state at each page's latest token. Its sequence goes on from there, as do others.
        self._latest = torch.empty(pages, self._predictor.width, device=model.device)

    def before(self, step: Step) -> None:
        """Before the step changes the page tables, which the deferred tokens need as they were."""
        if step.admissions or len(step.table_changes):
            self._catch_up()

    def propose(self, step: Step, layout: Layout, states: Tensor, output: StepOutput) -> None:
        """Puts drafts in `output`. `states` are the model's final ones, for all the step's tokens.

        The block must read every token to keep its KV cache whole. While no drafts are wanted, it reads those of
        several steps in one pass.
        """
        slots = step.token_slots()
        can_wait = not step.proposals and layout.is_plain_decode and len(set(slots.tolist())) == len(slots)
        if not can_wait or step.n_tokens + sum(len(each) for _, each in self._deferred) > self._most_deferred:
            self._catch_up()
        if can_wait:
            self._deferred.append((layout, states))
            return
        positions, kept = step.token_positions(), np.flatnonzero(_accepted(step, slots, output))
        self._read(layout, positions, states, kept)
        if step.proposals:
            start, last = time.perf_counter(), dict(zip(slots[kept].tolist(), kept.tolist(), strict=True))
            ends = np.array([last[slot] for slot in step.proposals])
            tokens = output.tokens[np.searchsorted(step.rows, ends)]
            output.drafts = self._draft(step.proposals, positions[ends] + 1, tokens, states[ends.tolist()])
            output.draft_seconds = time.perf_counter() - start

    def _catch_up(self) -> None:
        if not self._deferred:
            return
        layouts, states = zip(*self._deferred, strict=True)
        self._deferred = []
        parts = [np.concatenate(each, -1) for each in zip(*(layout[:-1] for layout in layouts), strict=True)]
        order = np.argsort(parts[-1][0], kind="stable")  # each sequence's tokens together, as in a step with drafts
        layout = Layout._make([*(part[..., order] for part in parts), self._runner.tables.host])
        self._read(layout, layout.positions, torch.cat(states)[order.tolist()], np.arange(len(order)))

    def _read(self, layout: Layout, positions: np.ndarray, states: Tensor, kept: np.ndarray) -> None:
        """Adds the tokens to the block's KV cache. All but the `kept` ones are rejected drafts."""
        tables = np.repeat(layout.page_starts[0], layout.counts)

        def places(at: np.ndarray) -> np.ndarray:
            return layout.pages[tables + at // PAGE] * PAGE + at % PAGE

        own = places(positions)
        self._run(layout, self._states_before(states, own, places(np.maximum(positions - 1, 0)), positions), [])
        if pages := dict(zip((own[kept] // PAGE).tolist(), kept.tolist(), strict=True)):
            self._latest[list(pages)] = states[list(pages.values())]

    def _states_before(self, states: Tensor, own: np.ndarray, before: np.ndarray, positions: np.ndarray) -> Tensor:
        """`own` and `before` are places in the cache: each token's, and that of the token before it."""
        in_step = {place: index for index, place in enumerate(own.tolist())}
        sources = np.array([in_step.get(place, -1) for place in before.tolist()])
        result = states[sources.tolist()]
        earlier = np.flatnonzero(sources < 0)
        result[earlier.tolist()] = self._latest[(before[earlier] // PAGE).tolist()]
        result[np.flatnonzero(positions == 0).tolist()] = 0
        return result

    def _draft(
        self, most: dict[int, int], positions: np.ndarray, tokens: np.ndarray, states: Tensor
    ) -> dict[int, list[int]]:
        """With the noise that the model will have, so that the two agree even at a high temperature."""
        drafts: dict[int, list[int]] = {slot: [] for slot in most}
        slots, left, head = np.array(list(most), np.int32), np.array(list(most.values())), self._predictor.head
        while len(slots):
            ones, tables = np.ones_like(slots), self._runner.tables
            unused = 0 * ones  # adapters and recurrent state
            layout = Layout(
                *(tokens, ones, positions, unused, FORMS[False] * ones, unused, unused),
                *(tables.starts(slots), tables.host),
            )
            hidden = self._run(layout, states, None)
            rows = self._slots.plain_rows(slots, positions)
            output = sample_from(hidden, head, self._kernels, rows, self._all_gather, self._draws)
            is_finite = np.isfinite(output.logprobs)
            for slot, token in zip(slots[is_finite].tolist(), output.tokens[is_finite].tolist(), strict=True):
                drafts[slot].append(token)
            going = np.flatnonzero(is_finite & (left > 1) & (output.logprobs >= LEAST_SURE))
            slots, left, positions, tokens = slots[going], left[going] - 1, positions[going] + 1, output.tokens[going]
            states = self._predictor.final_state(head, hidden, self._kernels)[going.tolist()]
        return drafts

    def _run(self, layout: Layout, before: Tensor, rows: list[int] | None) -> Tensor:
        batch = self._runner.batch(layout)
        hidden: Tensor = self._predictor(before, batch, self._cache, self._kernels, self._all_reduce, rows)
        return hidden


def _accepted(step: Step, slots: np.ndarray, output: StepOutput) -> np.ndarray:
    """For each token, whether it stays. One that follows a sampled row of its own sequence is a draft."""
    accepted = np.ones(step.n_tokens, bool)
    is_followed = (step.given == SAMPLE) & (np.diff(slots, append=-1)[step.rows] == 0)
    for at, token in zip(step.rows[is_followed].tolist(), output.tokens[is_followed].tolist(), strict=True):
        accepted[at + 1] = accepted[at] and step.tokens[at + 1] == token
    return accepted
