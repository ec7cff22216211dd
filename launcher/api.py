"""The Python API. Keyword arguments are the command line's keys, with a dict for each group."""

import math
import os
import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, Self

from launcher.rows.prompts import Prompt, prompts_from
from launcher.settings import DEFAULT_MODEL, Config, Sampling, validate
from models.disk import user_path
from models.errors import UserError

if TYPE_CHECKING:
    from launcher.engine.runtime import Runtime
    from launcher.training.hybrid import Hybrid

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
        from parallel.starting.launch import follow_unless_first

        follow_unless_first()
        if misplaced := [key for key in _NOT_FOR_AN_ENGINE if key in settings]:
            raise UserError(f"{misplaced[0]}= belongs to the command line. Use the engine's methods instead.")
        self._config = validate(Config, {"model": os.fspath(model), **settings})
        self._loaded: Runtime | None = Runtime(self._config)
        self._hybrid: Hybrid | None = None
        self._close = weakref.finalize(self, self._loaded.close)

    def generate(self, prompts: Prompts, **sampling: Any) -> list[Row]:
        """`sampling` changes the engine's `sampling` keys for this call."""
        runtime, steps = self.eval()._runtime(), self._hybrid.steps if self._hybrid else 0
        return list(
            runtime.rows(runtime.generations(self._prompts(prompts), self._sampling(sampling), iteration=steps))
        )

    def stream(self, prompt: str | Row, **sampling: Any) -> Iterator[str]:
        """One prompt's text, as it is made."""
        for piece in self.eval()._runtime().stream(next(self._prompts([prompt])), self._sampling(sampling)):
            yield piece
            self.eval()

    def score(self, prompts: Prompts) -> list[Row]:
        runtime = self.eval()._runtime()
        return list(runtime.rows(runtime.scorings(self._prompts(prompts))))

    def tokenize(self, prompts: Prompts) -> list[Row]:
        return [result.row() for result in self._runtime().tokenized(self._prompts(prompts))]

    def train(self) -> Self:
        """Release the cache, to take steps. The first call makes an adapter, unless `lora` gave one to go on with."""
        self._training().train()
        return self

    def eval(self) -> Self:
        """Take the cache back, to generate with the adapter as it now is. Whatever generates calls this itself."""
        self._runtime()
        if self._hybrid is not None:
            self._hybrid.eval()
        return self

    def step(self, rows: Prompts, advantages: Sequence[float] | None = None) -> Row:
        """One optimizer step on training rows, or on the rows that `generate` gave. Gives its figures.

        With an advantage for each row it is GRPO's step, at the engine's `sampling.temperature` and `rollout.kl`.
        """
        from launcher.training.examples import by_answer, by_token
        from parallel.training.messages import Objective

        hybrid, config = self._training(), self._config
        encoded = hybrid.encoder.encode([rows] if isinstance(rows, str | dict) else rows)
        if advantages is None:
            return hybrid.step(by_token(encoded))
        advantages = [float(advantage) for advantage in advantages]
        if len(advantages) != len(encoded) or not all(map(math.isfinite, advantages)):
            raise UserError(f"The advantages do not fit the rows. Give a finite number for each of the {len(encoded)}.")
        return hybrid.step(
            by_answer(encoded, advantages), Objective(config.sampling.temperature or 1.0, config.rollout.kl)
        )

    def save(self, folder: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Write the adapter as a PEFT folder that also holds adapter.gguf."""
        from launcher.training.folder import make_folder, writing

        hybrid, path = self._training(), user_path(folder)
        make_folder(path, overwrite)
        with writing(path):
            hybrid.save(path)

    def report(self) -> dict[str, Any]:
        """What `report=` writes, for all the calls so far."""
        return self._runtime().report()

    def close(self) -> None:
        self._loaded = self._hybrid = None
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _runtime(self) -> "Runtime":
        if self._loaded is None:
            raise UserError("This engine is closed. Make a new one.")
        return self._loaded

    def _training(self) -> "Hybrid":
        from launcher.training.hybrid import Hybrid

        runtime = self._runtime()
        self._hybrid = self._hybrid or Hybrid(runtime, self._config.finetune)
        return self._hybrid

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
