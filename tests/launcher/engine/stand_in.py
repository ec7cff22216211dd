"""Workers with no model, behind the real messages and request slots. They check every read of every kind of state."""

from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch

from launcher.engine.cache.manager import CacheManager
from launcher.engine.chunking import ChunkingPolicy
from launcher.engine.draft_policy import DraftPolicy
from launcher.engine.drivers import Driver
from launcher.engine.loop import Loop
from launcher.engine.scheduler import Scheduler
from launcher.engine.sequences import Generation
from launcher.engine.speculation import Drafter, Speculator
from launcher.settings import Limits, Sampling
from models.batch import NO_STATE
from models.page_tables import PageTables
from models.state.groups import FULL, RECURRENT, StateGroup
from models.state.paged import PAGE
from parallel.pools import pool_sizes, request_slots
from parallel.worker.relay import StepsInFlight
from parallel.worker.slots import RequestSlots
from parallel.worker.step import Step, StepOutput

TOKENIZER = SimpleNamespace(
    end_ids=frozenset({0}), suppressed_ids=(), piece=lambda token: b"x", spelling=lambda token: ""
)
HYBRIDS = {
    "window": [FULL, StateGroup(window=20)],
    "recurrent": [FULL, RECURRENT],
    "all": [FULL, StateGroup(window=1), StateGroup(window=32), RECURRENT],
}


def states(context, adapter=0):
    """What a layer holds after each token: a hash of all that came before."""
    chain = [adapter]
    for token in context:
        chain.append(hash((chain[-1], token)))
    return chain[1:]


def answer(context, adapter=0, penalized=()):
    return _answer(states(context, adapter)[-1], penalized)


def _answer(state, penalized):
    return hash((state, *sorted(penalized))) % 50


def solo(sequence, new):
    """What follows its tokens, with a penalty on those that it made."""
    tokens = list(sequence.tokens)
    for _ in range(new):
        tokens.append(answer(tokens, sequence.adapter.index, set(tokens[sequence.prompt_end :])))
    return tokens[len(sequence.tokens) :]


class Replica:
    def __init__(self, groups, sizes, slots):
        self.windows = [group.window for group in groups if not group.recurrent]
        tables = PageTables(sizes[: len(self.windows)], slots, sizes[0], torch.device("cpu"))
        self.slots, self.in_flight = RequestSlots(tables, samples=True), StepsInFlight(slots)
        self.paged = [np.zeros((size, PAGE, 2), np.int64) for size in tables.pool_sizes]  # a token, and its state
        self.recurrent = [None] * sizes[-1] if RECURRENT in groups else None

    def run(self, step):
        chunks, made = self.slots.apply(step).chunks(), []
        for chunk in chunks:  # like a layer, it stores all of a step before it attends
            at = chunk.position
            before = int(self.entries(chunk, 0, at - 1, at)[0, 1]) if at else chunk.adapter
            made += (own := states(chunk.tokens, before))
            for group, cache in enumerate(self.paged):
                cache[_places(chunk, group, at, at + len(own))] = list(zip(chunk.tokens, own, strict=True))
            if self.recurrent is not None:
                assert (chunk.adapter if chunk.source == NO_STATE else self.recurrent[chunk.source]) == before
                self.recurrent[chunk.target] = own[-1]
        for chunk in chunks:
            end = chunk.position + len(chunk.tokens)
            whole = self.entries(chunk, 0, 0, end)
            assert whole[:, 1].tolist() == states(whole[:, 0].tolist(), chunk.adapter)
            for group, window in enumerate(self.windows[1:], 1):
                first = max(0, chunk.position - window + 1)
                assert (self.entries(chunk, group, first, end) == whole[first:]).all()
        rows = zip(step.rows, self.slots.rows(step), strict=True)
        tokens = np.array([_answer(made[at], row["changes"].biases if row["changes"] else ()) for at, row in rows])
        return StepOutput(tokens.astype(np.int32), -tokens.astype(np.float64))

    def entries(self, chunk, group, start, stop):
        return self.paged[group][_places(chunk, group, start, stop)]


def _places(chunk, group, start, stop):
    positions = np.arange(start, stop)
    return np.array(chunk.pages_in(group))[positions // PAGE], positions % PAGE


class Workers:
    """In the place of an `Executor`."""

    exchange, in_step = nullcontext, True

    def __init__(self, replicas):
        self.replicas, self.before_collect = replicas, lambda replica: None
        self.steps, self.replica_of_step, self.messages = [], [], []
        self.in_flight = []  # how many steps were, at each collect

    def submit(self, step, replica):
        self.messages.append(message := step.encode())
        own, step = self.replicas[replica], Step.decode(message)
        own.in_flight.fill_in(step)
        own.in_flight.add(step, partial(StepOutput.decode, own.run(step).encode()))
        self.steps.append(step)
        self.replica_of_step.append(replica)

    def collect(self, replica):
        self.before_collect(replica)
        self.in_flight.append(len(self.replicas[replica].in_flight))
        return self.replicas[replica].in_flight.pop()

    def abandon(self, replica):
        return len(self.replicas[replica].in_flight)

    def blocks_touched(self, group):
        return int(self.replicas[0].paged[group].any((1, 2)).sum())


class DraftsAll(DraftPolicy):
    """In the place of a policy whose choices depend on the clock."""

    def to_guess(self, sequences, most, backlog, beside_prompts):
        return most

    def to_catch_up(self, sequences):
        return sequences

    def to_verify(self, sequences, lengths):
        return lengths


class Guesser(Drafter):
    def __init__(self, guess):
        self.guess = guess

    def __call__(self, sequences, most):
        return self.guess(sequences, most)


def make(
    depth=1,
    pages=1000,
    tokens=512,
    seqs=32,
    replicas=1,
    *,
    groups=(FULL,),
    drafter=None,
    draft_policy=DraftsAll,
    looks_ahead=False,
    driver=Driver,
    most_idle=1000,
    overhead=4,
    on_cpu=True,
    **limits,
):
    limits = Limits(tokens, seqs, **limits)
    job = SimpleNamespace(max_seqs=limits.decode_rows, step_tokens=tokens, context=limits.context or pages * PAGE)
    job.draft_rows = limits.decode_rows if drafter else 0
    sizes, slots = pool_sizes(job, groups, pages), min(seqs, request_slots(job, groups, pages))
    caches = [CacheManager(groups, sizes, slots, most_idle, limits.prefix_cache) for _ in range(replicas)]
    policy, workers = ChunkingPolicy(depth, overhead, on_cpu), Workers([Replica(groups, sizes, slots) for _ in caches])

    def scheduler(cache):
        speculator = drafter and Speculator(Guesser(drafter), draft_policy(limits.draft_tokens, overhead, True))
        return Scheduler(cache, limits, policy, speculator, looks_ahead)

    return workers, Loop(workers, list(map(scheduler, caches)), driver=driver)


def generation(prompt, new, context=10**6, ignore_eos=True, presence_penalty=0.0, **options):
    sampling = Sampling(max_tokens=new, ignore_eos=ignore_eos, presence_penalty=presence_penalty)
    return Generation(0, prompt, sampling, 0, TOKENIZER, context, **options)


def finish(loop, *sequences):
    return list(loop.finish_in_order(sequences))
