"""How a step reaches a replica's ranks. Were rank 0 to tell each one, a large job would wait for its sends.

Rank 0 tells each replica's first rank, and the news spreads through the first stage along a tree. From there a step
takes the way of the hidden states, just ahead of them. The first rank also hears what the last stage has sampled,
and fills in the tokens that rank 0 did not know yet. So the next step never waits for rank 0's scheduler.
Where rank 0 has sampled them on its own device, it leaves them pending, and each rank of its stage fills them in there.
"""

import json
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from parallel.comm.pipes import Route
from parallel.comm.world import Outbox, World
from parallel.mapping import Mapping
from parallel.worker.step import PENDING, Step, StepOutput
from parallel.worker.worker import Worker

END_OF_STEPS = b""  # sends the ranks back to listening for calls
_BRANCHES = 3


def source(mapping: Mapping, rank: int) -> int:
    if (previous := mapping.previous(rank)) is not None:
        return previous
    first = mapping.ranks(mapping.replica(rank)).start
    return 0 if rank == first else first + (rank - first - 1) // _BRANCHES


def listeners(mapping: Mapping, rank: int, replica: int) -> list[int]:
    """Those that hear of a replica's steps from `rank`."""
    return [other for other in mapping.ranks(replica) if other and source(mapping, other) == rank]


def step_routes(mapping: Mapping) -> list[Route]:
    """From whom to whom steps and their outputs go."""
    routes = [(source(mapping, rank), rank) for rank in range(1, mapping.world_size)]
    for replica in range(mapping.dp_size):
        routes += [(mapping.reporter(replica), rank) for rank in (0, mapping.ranks(replica).start)]
    return routes


def most_in_flight(mapping: Mapping) -> int:
    """Steps of one replica: one for each stage, a spare one, and one that is scheduled ahead."""
    return mapping.pp_size + 2


class StepsInFlight:
    """A replica's steps whose output has not been taken, oldest first, and the token last sampled for each slot."""

    def __init__(self, slots: int) -> None:
        self._last_tokens = np.zeros(slots, np.int32)
        self._arrived: deque[StepOutput] = deque()
        self._awaited: deque[tuple[Step, Callable[[], StepOutput]]] = deque()

    def __len__(self) -> int:
        return len(self._arrived) + len(self._awaited)

    def add(self, step: Step, wait_for_output: Callable[[], StepOutput]) -> None:
        self._awaited.append((step, wait_for_output))

    def pop(self) -> StepOutput:
        if not self._arrived:
            self._wait_for_oldest()
        return self._arrived.popleft()

    def fill_in(self, step: Step, everything: bool = False) -> None:
        """Replace its pending tokens, after waiting for the step that samples them, or for `everything`."""
        while self._awaited and (everything or 0 < step.waits_for <= len(self._awaited)):
            self._wait_for_oldest()
        if step.waits_for:
            step.tokens = np.where(step.tokens == PENDING, self._last_tokens[step.token_slots()], step.tokens)
            step.waits_for = 0

    def _wait_for_oldest(self) -> None:
        step, wait_for_output = self._awaited[0]
        output = wait_for_output()
        self._awaited.popleft()
        self._last_tokens[step.token_slots()[step.rows]] = output.tokens
        self._arrived.append(output)


def follow_steps(world: World, worker: Worker) -> None:
    mapping, own = worker.job.mapping, world.place.rank
    replica, outbox = mapping.replica(own), Outbox(most_in_flight(mapping) + 1)
    teller, told = source(mapping, own), listeners(mapping, own, replica)
    first, reporter = mapping.ranks(replica).start, mapping.reporter(replica)
    in_flight = StepsInFlight(worker.job.max_seqs)  # only the first rank fills it

    def from_reporter() -> StepOutput:
        return StepOutput.decode(world.receive_bytes(reporter))

    while (message := world.receive_bytes(teller)) != END_OF_STEPS:
        step = Step.decode(message)
        if step.waits_for and own == first:
            in_flight.fill_in(step)
            message = step.encode() if told else message
        sends = world.post_bytes(message, told)
        if (sample := worker.run(step)) and (own == reporter or not worker.has_sampled):
            output = sample()
            if own == reporter:
                sends += world.post_bytes(output.encode(), sorted({0, first} - {own}, reverse=True))
        if step.wants_figures:
            sends += world.post_bytes(json.dumps(worker.figures()).encode(), [0])
        if own == first:
            in_flight.add(step, partial(replace, output) if sample else from_reporter)
            if len(in_flight) > most_in_flight(mapping):
                in_flight.pop()
        outbox.keep(sends)
    outbox.keep(world.post_bytes(END_OF_STEPS, told))
    while in_flight:
        in_flight.pop()
    outbox.flush()
