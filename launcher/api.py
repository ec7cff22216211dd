"""The Python API. Keyword arguments are the command line's keys, with a dict for each group."""

import os
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, Self

from launcher.rows.prompts import Prompt, prompts_from
from launcher.settings import DEFAULT_MODEL, Config, Sampling, validate
from models.errors import UserError

if TYPE_CHECKING:
    from launcher.engine.runtime import Runtime

Row = dict[str, Any]
Prompts = str | Row | Iterable[str | Row]

_NOT_FOR_AN_ENGINE = ("task", "prompt", "input", "output", "overwrite", "report", "convert")


class Engine:
    """A model loaded on its ranks: `Engine("m.gguf", mapping={"pp_size": 2})`.

    A prompt is a text, which is treated like `prompt=`, or an input row. Results are output rows, in order.
    The calling process is rank 0. It starts the other ranks, unless torchrun started it: then they stay in this
    constructor to serve rank 0, and exit when it does. Use an engine from one thread at a time.
    """

    def __init__(self, model: str | os.PathLike[str] = DEFAULT_MODEL, **settings: Any) -> None:
        # Imported late, because the command line imports this package before it knows whether it needs torch.
        from launcher.engine.runtime import Runtime
        from parallel.launch import follow_unless_first

        follow_unless_first()
        if misplaced := [key for key in _NOT_FOR_AN_ENGINE if key in settings]:
            raise UserError(f"{misplaced[0]}= belongs to the command line. Use the engine's methods instead.")
        self._config = validate(Config, {"model": os.fspath(model), **settings})
        self._loaded: Runtime | None = Runtime(self._config)
        self._close = weakref.finalize(self, self._loaded.close)

    def generate(self, prompts: Prompts, **sampling: Any) -> list[Row]:
        """`sampling` changes the engine's `sampling` keys for this call."""
        runtime = self._runtime()
        return list(runtime.rows(runtime.generations(self._prompts(prompts), self._sampling(sampling))))

    def stream(self, prompt: str | Row, **sampling: Any) -> Iterator[str]:
        """One prompt's text, as it is made."""
        for piece in self._runtime().stream(next(self._prompts([prompt])), self._sampling(sampling)):
            yield piece
            self._runtime()

    def score(self, prompts: Prompts) -> list[Row]:
        runtime = self._runtime()
        return list(runtime.rows(runtime.scorings(self._prompts(prompts))))

    def tokenize(self, prompts: Prompts) -> list[Row]:
        return [result.row() for result in self._runtime().tokenized(self._prompts(prompts))]

    def report(self) -> dict[str, Any]:
        """What `report=` writes, for all the calls so far."""
        return self._runtime().report()

    def close(self) -> None:
        self._loaded = None
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _runtime(self) -> "Runtime":
        if self._loaded is None:
            raise UserError("This engine is closed. Make a new one.")
        return self._loaded

    def _prompts(self, prompts: Prompts) -> Iterator[Prompt]:
        rows = [prompts] if isinstance(prompts, str | dict) else prompts
        templated = self._config.chat_template
        return prompts_from(Prompt(n, row, templated) if isinstance(row, str) else row for n, row in enumerate(rows))

    def _sampling(self, changes: dict[str, Any]) -> Sampling:
        return validate(Sampling, {**asdict(self._config.sampling), **changes}, "sampling.")


def convert(
    model: str | os.PathLike[str], output: str | os.PathLike[str], type: str | None = None, overwrite: bool = False
) -> None:
    """Turn a safetensors folder or `hf:` repository into a GGUF file, as `task=convert` does."""
    from launcher.tasks.convert import run

    settings = {"model": os.fspath(model), "output": os.fspath(output), "overwrite": overwrite}
    run(validate(Config, {**settings, "convert": {"type": type}}))
