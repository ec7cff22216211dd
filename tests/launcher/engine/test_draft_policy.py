"""What drafting gains and loses, with the real scheduler and policy on a virtual clock."""

import random
from collections import deque
from contextlib import nullcontext
from functools import cache

import numpy as np
import pytest

from launcher.engine.cache.manager import CacheManager
from launcher.engine.chunking import ChunkingPolicy
from launcher.engine.draft_policy import DraftPolicy
from launcher.engine.loop import Loop
from launcher.engine.scheduler import Scheduler
from launcher.engine.speculation import Drafter, Mtp, Speculator
from launcher.engine.step_costs import StepCosts
from launcher.settings import Limits
from models.state.groups import FULL
from parallel.worker.step import StepOutput
from tests.launcher.engine.stand_in import DraftsAll, finish, generation

# What a step costs by its tokens, in steps of one.
COSTS = {
    "cpu": lambda tokens: max(0.92 + 0.08 * tokens, 0.25 * tokens),
    "small": lambda tokens: 0.7 + 0.3 * tokens,
    "moe": lambda tokens: tokens**0.7,
    "gpu": lambda tokens: 1 + 0.004 * (1 << (tokens - 1).bit_length()),
}
PASSES = {"ngram": 0.002, "mtp": 0.08, "model": 0.15}
RECORDING = {"cpu": 1.0, "small": 6.0, "moe": 1.0, "gpu": 0.0}  # on top, for the first step of a size
HOST, READING = 0.15, 0.01  # to schedule a GPU's step; for a draft model to read a token
PROMPT, RIGHT, WRONG = 30, 1, 2


class World:
    """The executor and the clock. The model always says `RIGHT`."""

    exchange = nullcontext

    def __init__(self, machine, source, stages, seed):
        self.machine, self.source, self.accuracy = machine, source, None
        self.now, self.free, self.outputs, self.recorded = 0.0, [0.0] * stages, deque(), set()
        self.noise, self.luck = random.Random(seed), random.Random(-seed).choices(range(100), k=4096)

    def guess(self, slot, position, count):
        places = range(position, position + count)
        return [RIGHT if self.luck[(at + 99 * slot) % 4096] < 100 * self.accuracy(slot, at) else WRONG for at in places]

    def submit(self, step, replica):
        seconds = COSTS[self.machine](step.n_tokens) * self.noise.lognormvariate(0, 0.05)
        seconds *= 1 + step.positions[0] / 2000  # the context grows
        if self.machine == "gpu":
            self.now += HOST
        if step.n_tokens not in self.recorded:
            self.recorded.add(step.n_tokens)
            seconds += RECORDING[self.machine]
        output = StepOutput(np.full(len(step.rows), RIGHT, np.int32), np.zeros(len(step.rows)))
        for slot, count in step.proposals.items():
            own = step.token_slots() == slot
            accepted = np.cumprod(step.tokens[own][1:] == RIGHT).sum()
            output.drafts[slot] = self.guess(slot, step.token_positions()[own][0] + accepted + 2, count)
        output.draft_seconds = PASSES["mtp"] * max(step.proposals.values(), default=0)
        arrives = max(self.now, self.outputs[-step.waits_for][0]) if step.waits_for else self.now
        for stage, free in enumerate(self.free):
            arrives = self.free[stage] = max(arrives, free) + seconds / len(self.free)
        self.free[-1] += output.draft_seconds
        self.outputs.append((self.free[-1], output))

    def collect(self, replica):
        arrives, output = self.outputs.popleft()
        self.now = max(self.now, arrives)
        return output


class Source(Drafter):
    def __init__(self, world):
        self.world, self.is_autoregressive, self.read = world, world.source == "model", {}

    def backlog(self, sequence):
        behind = len(sequence.tokens) - self.read.get(sequence, 0)
        return behind if self.is_autoregressive and behind > 4 else 0

    def __call__(self, sequences, most):
        self.world.now += PASSES[self.world.source] * (most if self.is_autoregressive else 1)
        self.world.now += READING * sum(map(self.backlog, sequences))
        self.read |= {sequence: len(sequence.tokens) + most - 1 for sequence in sequences}
        return [self.world.guess(sequence.slot, len(sequence.tokens), most) for sequence in sequences]


@cache
def seconds(machine, source, accuracy, new, sequences=1, stages=1, fixed=None, seed=0, before=None):
    """`accuracy` is a number, or a function of a slot and a position. A request with that `before` is not timed."""
    world = World(machine, source, stages, seed)
    limits, speculator = Limits(max_seqs=64, draft=source, draft_tokens=fixed or 15), None
    if source:
        drafter = Mtp() if source == "mtp" else Source(world)
        policy = (DraftsAll if fixed else DraftPolicy)(15, 128 if machine == "gpu" else 8, drafter.is_autoregressive)
        speculator = Speculator(drafter, policy, lambda: world.now)
    pages, chunking = CacheManager([FULL], [999], 64, 999, False), ChunkingPolicy(stages, 8, machine != "gpu")
    loop = Loop(world, [Scheduler(pages, limits, chunking, speculator, looks_ahead=machine == "gpu")])
    for each in [accuracy] if before is None else [before, accuracy]:
        world.accuracy = each if callable(each) else lambda *_, share=each: share
        start, made = world.now, finish(loop, *(generation([3] * PROMPT, new) for _ in range(sequences)))
        assert all(sequence.token_ids == [RIGHT] * new for sequence in made)
    return world.now - start


def speedup(machine, source, accuracy, new, fixed=None, **options):
    return seconds(machine, None, 0, new, **options) / seconds(machine, source, accuracy, new, fixed=fixed, **options)


each_source = pytest.mark.parametrize("source", PASSES)


@each_source
@pytest.mark.parametrize("machine", COSTS)
def test_useless_drafts_lose_under_3_percent_of_a_short_run(machine, source):
    assert speedup(machine, source, 0, 128) > 0.97


@pytest.mark.parametrize(("machine", "source"), [("cpu", "model"), ("gpu", "ngram"), ("gpu", "mtp")])
def test_with_several_sequences_and_stages_too(machine, source):
    options = {"sequences": 4, "stages": 2}
    assert speedup(machine, source, 0, 100, **options) > 0.97
    assert speedup(machine, source, 0.9, 100, **options) > {"cpu": 1.1, "gpu": 1.7}[machine]


@each_source
def test_drafts_that_are_often_right_but_cost_more_than_they_gain_lose_no_more(source):
    assert speedup("moe", source, 0.4, 200) > 0.97


@pytest.mark.parametrize(
    ("machine", "source", "accuracy", "best"),
    [("cpu", "ngram", 0.95, 7), ("cpu", "model", 0.8, 3), ("moe", "mtp", 0.95, 7), ("gpu", "mtp", 0.8, 5)],
)
def test_good_drafts_gain_nearly_as_much_as_with_the_best_fixed_number(machine, source, accuracy, best):
    assert speedup(machine, source, accuracy, 400) > 0.88 * speedup(machine, source, accuracy, 400, best) > 1.2


@each_source
def test_drafting_resumes_when_the_text_turns_predictable(source):
    assert speedup("cpu", source, lambda _, position: position > 100, 400) > 1.4


@each_source
def test_drafting_stops_when_the_next_request_is_unpredictable(source):
    assert speedup("cpu", source, 0, 200, before=0.9) > 0.97


def test_a_sequence_whose_drafts_are_right_does_not_hold_up_one_whose_drafts_are_not():
    assert speedup("cpu", "ngram", lambda slot, _: slot == 0, 128, sequences=2) > 0.97


def test_step_costs_outlast_a_stray_timing_and_a_machine_that_slows_down():
    costs = StepCosts(overhead=8)
    for tokens, taken in [(1, 50), (1, 10), (1, 10), (4, 55), (4, 90), (4, 15), (4, 15), *[(4, 30)] * 30]:
        costs.add(tokens, taken)
    assert [costs.of(1), costs.of(4)] == pytest.approx([20, 30], rel=0.02)
