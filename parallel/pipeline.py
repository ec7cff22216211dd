"""Rank 0's handle on all the ranks: `submit` steps, and `collect` their results in the same order."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from models.errors import UserError
from models.families.base import Family
from parallel.follower import JOB
from parallel.rank import Job, Rank
from parallel.step import Choice, Step
from parallel.world import World


class Pipeline:
    """Made with every rank loaded. `start` gives it a cache, and `close` must follow whether or not it did."""

    def __init__(self, world: World, job: Job, family: Family) -> None:
        self._world, self._reporter = world, job.mapping.reporter
        self.depth = job.mapping.pp_size  # the steps to keep under way, so that no stage idles
        self._under_way: deque[list[Choice] | None] = deque()  # results, or None for one that is yet to arrive
        self._started = False

        with self._exchange():
            world.send(["load", JOB.dump_python(job, mode="json")], world.followers)
            try:
                self._rank = Rank(job, family, world.place)
                own: dict[str, Any] = {"most_pages": self._rank.most_pages, "fallbacks": self._rank.fallbacks}
            except UserError as error:
                own = {"error": str(error)}
            replies = [own, *map(world.receive, world.followers)]
        errors = [reply.get("error") for reply in replies]
        if first := next(filter(None, errors), None):
            self.close()
            raise UserError(first if len(set(errors)) == 1 else f"Rank {errors.index(first)}: {first}")
        self.most_pages: int = min(reply["most_pages"] for reply in replies)
        self.fallbacks: list[str] = sorted({name for reply in replies for name in reply["fallbacks"]})

    @contextmanager
    def _exchange(self) -> Iterator[None]:
        """If one is cut short, ranks no longer agree on what comes next, and all that is left is to end them."""
        if not self._world.in_step:
            raise UserError("This engine was interrupted in the middle of a step. Close it and make a new one.")
        self._world.in_step = not self._world.followers
        yield
        self._world.in_step = True

    def start(self, pages: int) -> None:
        with self._exchange():
            self._world.send(["start", pages], self._world.followers)
            self._rank.start(pages)
        self._started = True

    def submit(self, step: Step) -> None:
        """Returns once the first stage has computed the step."""
        assert len(self._under_way) < self.depth
        with self._exchange():
            self._rank.keep(self._world.post(["step", step.to_json()], self._world.followers))
            self._under_way.append(self._rank.run(step))

    def collect(self) -> list[Choice]:
        with self._exchange():
            choices = self._under_way.popleft()
            return [Choice(*c) for c in self._world.receive(self._reporter)] if choices is None else choices

    def drain(self) -> None:
        """Let the steps under way finish, and drop their results."""
        while self._under_way and self._world.in_step:
            self.collect()

    def figures(self) -> list[dict[str, Any]]:
        return [self._rank.figures(), *self._ask("figures")]

    def spans(self) -> list[list[tuple[float, float]]]:
        """For each rank, the clock times between which it computed its latest steps."""
        return [list(self._rank.spans), *self._ask("spans")]

    def _ask(self, verb: str) -> list[Any]:
        assert not self._under_way
        with self._exchange():
            self._world.send([verb, None], self._world.followers)
            return list(map(self._world.receive, self._world.followers))

    def close(self) -> None:
        self.drain()
        if self._world.in_step:
            with self._exchange():
                self._world.send(["stop", None], self._world.followers)
                if self._started:
                    self._rank.stop()
