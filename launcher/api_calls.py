"""The work behind the Python API, on the engine's thread. A call yields when it needs a step, so calls share steps."""

from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from itertools import islice
from typing import Any, TypeVar

from launcher.batch.prompts import Prompt
from launcher.engine.runtime import Runtime
from launcher.engine.sequences import Generation
from launcher.runs.engine_thread import Steps
from launcher.runs.pending import Pending, Row, one_sequence_each
from launcher.runs.row_requests import RowRequests
from launcher.server.model import Model
from launcher.settings import Config, Sampling
from launcher.training.hybrid import Hybrid
from models.errors import UserError

T = TypeVar("T")


class Calls:
    def __init__(self, config: Config) -> None:
        self._config, self.runtime = config, Runtime(config)
        self.hybrid: Hybrid | None = None

    def step(self) -> None:
        self.runtime.loop.step()

    def close(self) -> None:
        """Also drops every attribute, so that a leftover reference to this object keeps no weights in memory."""
        try:
            self.runtime.close()
        finally:
            vars(self).clear()

    def eval(self) -> None:
        if self.hybrid is not None:
            self.hybrid.eval()

    def training(self, action: Callable[[Hybrid], T]) -> T:
        self.hybrid = self.hybrid or Hybrid(self.runtime, self._config.finetune)
        return action(self.hybrid)

    def requests(self, sampling: Sampling, shared: Mapping[str, Any]) -> RowRequests:
        return RowRequests(self._model, sampling, shared, iteration=self.hybrid.steps if self.hybrid else 0)

    def generate(self, prompts: list[Prompt], sampling: Sampling, shared: Mapping[str, Any]) -> Steps[list[Row]]:
        return (yield from self._finish(map(self.requests(sampling, shared).start, prompts)))

    def score(self, prompts: list[Prompt]) -> Steps[list[Row]]:
        return (yield from self._finish(map(one_sequence_each(self.runtime.scorings), prompts)))

    def tokenize(self, prompts: list[Prompt]) -> list[Row]:
        results = self.runtime.tokenized(prompts)
        return [prompt.output(result.row()) for prompt, result in zip(prompts, results, strict=True)]

    def report(self) -> dict[str, Any]:
        return self.runtime.report()

    @cached_property
    def _model(self) -> Model:
        return Model(self.runtime, self._config)

    def _finish(self, rows: Iterable[Pending]) -> Steps[list[Row]]:
        """Runs rows to their end. It starts only enough to fill the request slots, since each may hold a grammar."""
        self.eval()
        loop, most = self.runtime.loop, 2 * self._config.engine.max_seqs * self.runtime.mapping.dp_size
        left, running, done = enumerate(rows), dict[int, Pending](), dict[int, Row]()
        try:
            while True:
                for index, pending in islice(left, most - len(running)):
                    running[index] = pending
                    for sequence in pending.sequences:
                        loop.add(sequence, streaming=False, request=left)
                if not running:
                    return [done[index] for index in range(len(done))]
                while not (finished := [index for index, pending in running.items() if pending.finished]):
                    yield
                done |= {index: running.pop(index).row for index in finished}
        finally:
            for pending in running.values():
                for sequence in pending.sequences:
                    loop.remove(sequence)


class Stream:
    """A streamed generation. Each piece is a call of its own, so a reader who pauses holds up no training step."""

    def __init__(self, calls: Calls, prompt: Prompt, sampling: Sampling, shared: Mapping[str, Any]) -> None:
        self._calls, self._prompt, self._settings = calls, prompt, (sampling, shared)
        self._generation: Generation | None = None
        self._shown = 0

    def next_piece(self) -> Steps[str]:
        """The next piece of text, or an empty one at the end."""
        self._calls.eval()
        if (generation := self._generation) is None:
            generation = self._generation = self._calls.requests(*self._settings).start_one(self._prompt)
            self._calls.runtime.loop.add(generation, request=self)
        while not (text := "".join(generation.pieces[self._shown :])) and not generation.finished:
            yield
        self._shown = len(generation.pieces)
        if not text and generation.error is not None:
            raise UserError(generation.error)
        return text

    def close(self) -> None:
        if self._generation is not None:
            self._calls.runtime.loop.remove(self._generation)
