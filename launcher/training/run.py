"""What task=finetune and task=rollout share: their rows, the order of those, and the loop of steps."""

import hashlib
import json
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, replace
from typing import Any, TypeVar

from launcher import preemption
from launcher.batch.reader import Reader
from launcher.batch.records import Cells, Unreadable, with_own_fields
from launcher.engine.adapters import adapter_paths
from launcher.runs.paths import Paths
from launcher.runs.running import running
from launcher.settings import Config, flatten
from launcher.settings.training import Finetune
from launcher.text.template_file import template_identity
from launcher.training import forms
from launcher.training.folder import Folder
from launcher.training.hybrid import Hybrid
from models.disk import user_path
from models.errors import RankLost, UserError
from parallel.launch.model_files import model_fingerprint

T = TypeVar("T")

# These do not bear on the steps that a run has taken, or only on how many follow.
_MAY_CHANGE = (
    "steps",
    "epochs",
    "micro_batch_tokens",
    "eval_every",
    "checkpoint_every",
    "activation_checkpointing",
    "fuse",
)


class TrainingRun:
    def __init__(self, config: Config, **own_settings: Any) -> None:
        """`own_settings` are the task's, which a run that resumes must also share. No rank is started yet."""
        if config.input is None or config.output is None or config.prompt is not None:
            raise UserError(
                f"task={config.task} takes input=rows.jsonl and output=a/folder, and no prompt=. Give those."
            )
        self._config, self._paths = config, Paths(replace(config, output=None))
        assert self._paths.input is not None
        self.rows = [_checked(row, number) for number, row in enumerate(Reader(self._paths.input, forms.COLUMNS), 1)]
        if not self.rows:
            raise UserError(f"input={config.input} has no rows to train on. Give at least one.")
        self._output = user_path(config.output)
        kept = {key: value for key, value in asdict(config.finetune).items() if key not in _MAY_CHANGE}
        self._identity = {
            "task": config.task,
            "input": hashlib.sha256(json.dumps(self.rows, sort_keys=True).encode()).hexdigest(),
            "lora": list(adapter_paths(config.lora)),
            **template_identity(config.chat_template),
            **json.loads(json.dumps(flatten({"finetune": kept, "metadata": config.metadata, **own_settings}))),
        }

    @contextmanager
    def started(self) -> Iterator[Hybrid]:
        config = self._config
        identity = {"model": model_fingerprint(config.model), **self._identity}
        with (
            closing(Folder(self._output, identity, config.overwrite)) as self._folder,
            running(config, self._paths) as runtime,
        ):
            self._hybrid = Hybrid(runtime, config.finetune)
            yield self._hybrid
            if config.trace is not None:  # ranks answer questions about their work only while they can generate
                self._hybrid.eval()

    def train(
        self,
        items: Sequence[T],
        step: Callable[[list[T]], dict[str, Any]],
        evaluate: Callable[[list[T]], dict[str, Any]],
    ) -> None:
        hybrid, folder, settings = self._hybrid, self._folder, self._config.finetune
        shuffled = _shuffled(items, settings.seed, "split")
        held_out, rest = shuffled[: (count := int(len(items) * settings.eval_split))], shuffled[count:]
        hybrid.planned_steps = planned = settings.steps or settings.epochs * -(-len(rest) // settings.batch_size)
        folder.resume(hybrid)
        batches = _batches(rest, settings, hybrid.steps)
        try:
            while hybrid.steps < planned:
                row = step(next(batches))
                try:
                    if held_out and (hybrid.steps % settings.eval_every == 0 or hybrid.steps == planned):
                        row |= evaluate(held_out)
                finally:
                    folder.record(row)
                if hybrid.steps % settings.checkpoint_every == 0 or preemption.requested():
                    folder.checkpoint(hybrid)
                    preemption.check()
        except UserError:
            with suppress(UserError, RankLost):  # the steps so far are good, if the ranks can still give them
                folder.checkpoint(hybrid)
            raise
        folder.finish(hybrid)


def _checked(row: Any, number: int) -> Any:
    if isinstance(row, Unreadable):
        raise UserError(row.error)
    try:
        if isinstance(row, Cells):
            return row.typed(forms.TEXT_FIELDS, forms.JSON_FIELDS)
        return with_own_fields(row, forms.COLUMNS.names, forms.JSON_FIELDS) if isinstance(row, dict) else row
    except UserError as error:
        raise UserError(f"Row {number}: {error}") from None


def _batches(items: Sequence[T], settings: Finetune, first_step: int) -> Iterator[list[T]]:
    """Batches without end. A step's rows follow from the seed and its number, so a checkpoint needs no random state."""
    size = settings.batch_size
    epoch, skipped = divmod(first_step, -(-len(items) // size))
    while True:
        order = _shuffled(items, settings.seed, epoch)
        yield from (order[start : start + size] for start in range(skipped * size, len(order), size))
        epoch, skipped = epoch + 1, 0


def _shuffled(items: Sequence[T], *seed: object) -> list[T]:
    draw = random.Random(repr(seed)).random  # the one method whose sequence Python keeps from version to version
    return sorted(items, key=lambda _: draw())
