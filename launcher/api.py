"""The Python API. Keyword arguments are the command line's keys, with a dict for each group."""

import math
import os
import threading
import weakref
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, Self, TypeVar

from launcher.batch.prompts import PROMPT_FIELDS, Prompt
from launcher.batch.response_format import with_format_read
from launcher.batch.row_parser import RowParser
from launcher.runs.engine_thread import EngineThread, at_once, own_thread_count
from launcher.settings import DEFAULT_MODEL, Config, Sampling, validate
from launcher.settings.unused import ENGINE, check_unused
from models.disk import user_path
from models.errors import UserError

if TYPE_CHECKING:
    from launcher.api_calls import Calls, Stream
    from launcher.engine.runtime import Runtime
    from launcher.training.hybrid import Hybrid

T = TypeVar("T")
Row = dict[str, Any]
Given = str | Row | list[Row]  # a text, an input row, or the messages of a conversation
Prompts = Given | Iterable[Given]

# A load takes the memory that is free, and may join the process's one torch.distributed group.
_LOADING = threading.RLock()
_OPEN: set["Calls"] = set()


class Engine:
    """A model loaded on its ranks: `Engine("m.gguf", mapping={"pp_size": 2})`.

    A prompt is a text, which is treated like `prompt=`, a list of messages, or an input row. Results are output rows,
    in order. Calls from any threads and tasks are batched together, and one that is interrupted is cancelled.

    The calling process is rank 0. It starts the other ranks, unless torchrun started it: then they stay in this
    constructor to serve rank 0, and exit when it does.
    """

    def __init__(self, model: str | os.PathLike[str] = DEFAULT_MODEL, **settings: Any) -> None:
        with _LOADING:
            # Imported late, so that `import ggufrun` loads no numerical library.
            from launcher.api_calls import Calls
            from parallel.launch.ranks import work_unless_first
            from parallel.place import given_place

            work_unless_first()
            if _OPEN and (place := given_place()) is not None and place.size > 1:
                raise UserError("The ranks of this job hold one model at a time. Close the other engine first.")
            self._config = validate(Config, {"model": os.fspath(model), **settings})
            check_unused(self._config, ENGINE)
            self._sampling = with_format_read(self._config.sampling)
            own_thread_count()  # or another engine's could replace the one that loading sets
            self._calls = calls = Calls(self._config)
            _OPEN.add(calls)
        self._thread = EngineThread(calls.step, on_gpu=calls.runtime.job.device == "cuda")
        self._close = partial(self._thread.stop, partial(_shut, calls))
        weakref.finalize(self, self._close)

    def generate(self, prompts: Prompts, **sampling: Any) -> list[Row]:
        """`sampling` holds `sampling` keys for this call, and any other setting of a row, such as `tools` or `n`."""
        return self._thread.run(self._calls.generate(self._requests(prompts), *self._settings(sampling)))

    async def agenerate(self, prompts: Prompts, **sampling: Any) -> list[Row]:
        return await self._thread.arun(self._calls.generate(self._requests(prompts), *self._settings(sampling)))

    def stream(self, prompt: Given, **sampling: Any) -> Iterator[str]:
        """One prompt's text, as it is made."""
        with self._stream(prompt, sampling) as stream:
            while piece := self._thread.run(stream.next_piece()):
                yield piece

    async def astream(self, prompt: Given, **sampling: Any) -> AsyncIterator[str]:
        with self._stream(prompt, sampling) as stream:
            while piece := await self._thread.arun(stream.next_piece()):
                yield piece

    def score(self, prompts: Prompts) -> list[Row]:
        return self._thread.run(self._calls.score(self._prompts(prompts)))

    def tokenize(self, prompts: Prompts) -> list[Row]:
        return self._thread.run(at_once(partial(self._calls.tokenize, self._prompts(prompts))))

    def train(self) -> Self:
        """Free the KV cache for training. The first call makes a LoRA adapter, unless `lora` gave one to continue."""
        self._training(lambda hybrid: hybrid.train())
        return self

    def eval(self) -> Self:
        """Allocate the KV cache again, to generate with the adapter as it now is. `generate` does this by itself."""
        self._thread.run(at_once(self._calls.eval))
        return self

    def step(self, rows: Prompts, advantages: Sequence[float] | None = None) -> Row:
        """One optimizer step on training rows, or on the rows that `generate` gave. Gives its figures.

        With an advantage for each row it is GRPO's step, at the engine's `sampling.temperature` and `rollout.kl`.
        """
        from launcher.training.examples import by_answer, by_token
        from parallel.training.messages import Objective

        given, config = _listed(rows), self._config
        if advantages is not None:
            advantages = [float(advantage) for advantage in advantages]
            if len(advantages) != len(given) or not all(map(math.isfinite, advantages)):
                raise UserError(
                    f"The advantages do not fit the rows. Give a finite number for each of the {len(given)}."
                )

        def learn(hybrid: "Hybrid") -> Row:
            encoded = hybrid.encoder.encode(given)
            if advantages is None:
                return hybrid.step(by_token(encoded))
            return hybrid.step(
                by_answer(encoded, advantages), Objective(config.sampling.temperature or 1.0, config.rollout.kl)
            )

        return self._training(learn)

    def save(self, folder: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Write the adapter as a PEFT folder that also holds adapter.gguf."""
        from launcher.training.folder import make_folder, writing

        def write(hybrid: "Hybrid") -> None:
            make_folder(path := user_path(folder), overwrite)
            with writing(path):
                hybrid.save(path)

        self._training(write)

    def report(self) -> dict[str, Any]:
        """What `report=` writes, for all the calls so far."""
        return self._thread.run(at_once(self._calls.report))

    def close(self) -> None:
        """Wait for the calls under way, then stop the ranks and free the model."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _runtime(self) -> "Runtime":
        return self._calls.runtime

    def _training(self, action: Callable[["Hybrid"], T]) -> T:
        return self._thread.run(at_once(partial(self._calls.training, action)), alone=True)

    @contextmanager
    def _stream(self, prompt: Given, sampling: dict[str, Any]) -> Iterator["Stream"]:
        from launcher.api_calls import Stream

        stream = Stream(self._calls, self._requests([prompt])[0], *self._settings(sampling))
        try:
            yield stream
        finally:
            self._thread.submit(at_once(stream.close))  # without waiting, since the garbage collector may be here

    def _prompts(self, prompts: Prompts, settings: Collection[str] = ()) -> list[Prompt]:
        rows, templated = enumerate(_listed(prompts)), bool(self._config.chat_template)
        parser = RowParser(settings, system=self._config.system)
        return list(parser.prompts((n, Prompt(n, row, templated) if isinstance(row, str) else row) for n, row in rows))

    def _requests(self, prompts: Prompts) -> list[Prompt]:
        from launcher.runs.row_requests import SETTINGS

        return self._prompts(prompts, SETTINGS)

    def _settings(self, given: dict[str, Any]) -> tuple[Sampling, dict[str, Any]]:
        """Splits a call's keyword arguments into sampling parameters and request fields such as `tools`."""
        from launcher.runs.row_requests import SETTINGS

        keys = vars(self._sampling)
        others = {key: value for key, value in given.items() if key in SETTINGS and key not in keys}
        changes = {key: value for key, value in given.items() if key not in others}
        return with_format_read(validate(Sampling, keys | changes, "sampling.")), others


def _shut(calls: "Calls") -> None:
    try:
        calls.close()
    finally:
        _OPEN.remove(calls)


def _listed(rows: Prompts) -> list[Any]:
    """The prompts as a list, made on the caller's thread: an iterator may use the engine, or wait for it."""
    if hasattr(rows, "columns"):  # iterating over a data frame gives their names
        raise UserError("A table is not a list of prompts. Give its rows, as with to_dict('records'), or a column.")
    given = [rows] if isinstance(rows, str | dict) else list(rows)
    if _is_conversation(given):
        return [{"messages": given}]
    return [{"messages": row} if _is_conversation(row) else row for row in given]


def _is_conversation(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and "role" in first and first.keys().isdisjoint((*PROMPT_FIELDS, "text"))


def convert(
    model: str | os.PathLike[str],
    output: str | os.PathLike[str],
    type: str | None = None,
    overwrite: bool = False,
    lora: str | os.PathLike[str] | None = None,
) -> None:
    """Turn a safetensors model into a GGUF file, or merge `lora` into any model, as `task=convert` does."""
    from launcher.tasks.convert import run

    settings = {"model": os.fspath(model), "output": os.fspath(output), "overwrite": overwrite}
    run(validate(Config, {**settings, "lora": lora and os.fspath(lora), "convert": {"type": type}}))
