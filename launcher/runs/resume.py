"""Runs rows through the model, carrying on from where the same command stopped if its output allows."""

import hashlib
import json
import logging
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from launcher import preemption
from launcher.batch.prompts import Prompt
from launcher.batch.resumable import Resumable
from launcher.engine.adapters import adapter_paths
from launcher.engine.loop import Loop
from launcher.engine.runtime import Runtime
from launcher.runs.batch import Rows
from launcher.runs.pending import Pending, finish_in_order
from launcher.runs.running import running
from launcher.settings import Config, flatten
from launcher.text.template_file import template_identity
from models.adapters.loading import adapter_files
from parallel.launch.model_files import model_fingerprint

log = logging.getLogger(__name__)

# From the runtime and the run's seed, to what starts a row.
Starter = Callable[[Runtime, int], Callable[[Prompt], Pending]]


def run_rows(config: Config, rows: Rows, starter: Starter) -> int:
    """Runs the rows that the output lacks. Returns the exit status."""
    seed = config.sampling.pick_seed()
    paths, reader, prompts = rows.paths, rows.reader, rows.prompts()
    if not paths.resumable:
        with running(config, paths) as runtime:
            started = enumerate(map(starter(runtime, seed), prompts))
            return rows.write(row for _, row in finish_in_order(runtime.loop, started, rows.would_wait))

    assert paths.output is not None and reader is not None
    settings = _settings(config, reader.digest)
    with paths.claim_output() as file:
        with paths.using("output"):
            output = Resumable(file, paths.output, settings, seed)
            output.recover(prompts, config.overwrite)
        if output.written and output.written == rows.count:
            log.info("output=%s already has every row. Pass overwrite=true to run them again.", paths.output)
            return output.status()
        if done := output.written + len(output.waiting):
            log.info("Resuming output=%s: %d of %d rows are done.", paths.output, done, rows.count)
        with running(config, paths) as runtime, paths.using("output"), closing(output):
            if done:  # the files are watched from the load on, and reading the old rows may have taken long
                output.require_same(output.record.settings, _settings(config, reader.digest))
            start, left = starter(runtime, output.record.seed), enumerate(prompts, output.written)
            _fill(output, rows, runtime.loop, ((at, start(prompt)) for at, prompt in left if not output.has(at)))
            return output.status()


def _fill(output: Resumable, rows: Rows, loop: Loop, started: Iterable[tuple[int, Pending]]) -> None:
    def after_step(finished: dict[int, Pending]) -> None:
        output.check()
        for index in sorted(finished):
            output.put(index, finished[index].row)
        if preemption.requested():
            output.compact()
            preemption.check()

    output.start()
    for index, row in rows.with_progress(finish_in_order(loop, started, after_step=after_step), output):
        output.put(index, row)  # new only if it needed no step
    output.compact()


def _settings(config: Config, input_digest: str | None) -> dict[str, Any]:
    """The settings that a resumed run must share. The mapping, kernels and limits affect only rounding."""
    settings = {
        "task": config.task,
        "input": input_digest,
        **{key: getattr(config, key) for key in ("prompt", "system", "shard")},
        "model": model_fingerprint(config.model),
        "lora": [_adapter_digests(path) for path in adapter_paths(config.lora).values()],
        "metadata": flatten(config.metadata),
        **template_identity(config.chat_template),
    }
    if config.prompt is not None and config.chat_template is False:
        settings["chat_template"] = False
    if config.task == "generate":
        settings |= {f"sampling.{key}": value for key, value in asdict(config.sampling).items()}
    as_stored: dict[str, Any] = json.loads(json.dumps(settings))
    return as_stored


def _adapter_digests(path: Path) -> list[str]:
    digests = []
    with suppress(OSError):  # loading it says what is wrong
        for part in adapter_files(path):
            with part.open("rb") as file:
                digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    return digests
