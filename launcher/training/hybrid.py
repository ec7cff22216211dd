"""One loaded model that trains and generates in turn. Its packed weights stay where they are."""

import logging
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from torch import Tensor

from launcher.engine.adapter_layout import lay_out
from launcher.engine.adapters import Adapter
from launcher.engine.runtime import Runtime
from launcher.settings.training import Finetune
from launcher.training.batching import deal
from launcher.training.examples import Encoder
from models.adapters import gguf_file, peft_folder
from models.disk import commit
from models.errors import UserError
from models.sources.hub_name import HubName
from parallel.training.messages import Example, Objective, unflatten
from parallel.training.trainer import Trainer
from parallel.worker.worker import Worker

log = logging.getLogger(__name__)

GGUF_NAME = "adapter.gguf"
RESULTS = GGUF_NAME, peft_folder.WEIGHTS, peft_folder.CONFIG  # in the order in which they appear
SUPERVISED = Objective()


class Hybrid:
    """Switches the ranks between training and generation, and takes optimizer steps. It starts in training."""

    def __init__(self, runtime: Runtime, settings: Finetune) -> None:
        self.runtime, self.settings, self.encoder = runtime, settings, Encoder(runtime, settings.max_length)
        self.layout = lay_out(runtime.family, settings, runtime.job.adapters)
        self.steps, self.planned_steps = 0, settings.steps  # taken so far; and in all, if that is known
        self._training, self._seconds, self._generated_s = False, {"train_s": 0.0, "switch_s": 0.0}, 0.0
        self.train()
        replies = self.runtime.executor.call(
            Trainer.begin, self.layout, settings.seed, settings.activation_checkpointing
        )
        if slow := sorted(set().union(*replies)):
            log.warning("The backward pass runs these on the slow reference kernels: %s.", ", ".join(slow))
        runtime.adapter = Adapter(1)

    def train(self) -> None:
        if not self._training:
            with self._timed("switch_s"):
                self.runtime.loop.settle()
                self.runtime.loop.forget_prefixes()
                self.runtime.executor.call(Worker.release)
                self.runtime.executor.call(Trainer.enter)
            self._training = True

    def eval(self) -> None:
        if self._training:
            with self._timed("switch_s"):
                self.runtime.executor.call(Trainer.leave, self.settings.fuse)
                self._training = False
                self.runtime.executor.start(self.runtime.pages)

    def compute(self, examples: Sequence[Example], objective: Objective, learn: bool) -> dict[str, float]:
        """The loss of the examples. With `learn`, the ranks keep the gradient for the next update."""
        if not examples:
            raise UserError("These rows have no token to learn. Give longer ones, or raise finetune.max_length.")
        self.train()
        work = deal(examples, self.runtime.mapping, self.settings.micro_batch_tokens)
        with self.runtime.watch.reading():
            replies = self.runtime.executor.call(Trainer.compute, work, objective, learn)
        self.runtime.check_files()
        return {name: sum(reply[name] for reply in replies) for name in replies[0]}

    def step(self, examples: Sequence[Example], objective: Objective = SUPERVISED) -> dict[str, Any]:
        """One optimizer step. Returns its row of the log, with the times since the step before."""
        self.train()
        with self._timed("train_s"):
            results, settings = self.compute(examples, objective, learn=True), self.settings
            norm, rate = math.sqrt(results["squared_norm"]), self._learning_rate()
            if not math.isfinite(norm + results["loss"]):
                raise UserError(
                    f"The loss or its gradient is not finite in step {self.steps + 1}, which is not taken. "
                    "Lower finetune.learning_rate, or try dtype=float32."
                )
            clipping = min(1.0, (settings.max_grad_norm or math.inf) / (norm + 1e-6))
            self.runtime.executor.call(Trainer.update, self.steps + 1, rate, settings.weight_decay, clipping)
            self.steps += 1
        totals = self.runtime.loop.totals
        before, self._generated_s = self._generated_s, totals["prefill_s"] + totals["decode_s"]
        seconds, self._seconds = self._seconds, dict.fromkeys(self._seconds, 0.0)
        return {
            "step": self.steps,
            "loss": results["loss"],
            **({"kl": results["kl"]} if objective.kl else {}),
            "grad_norm": norm,
            "learning_rate": rate,
            "tokens": sum(len(example.tokens) for example in examples),
            "generate_s": self._generated_s - before,
            **seconds,
        }

    def _learning_rate(self) -> float:
        settings, warmup = self.settings, self.settings.warmup_steps
        if self.steps < warmup:
            return settings.learning_rate * (self.steps + 1) / (warmup + 1)
        done = min(1.0, (self.steps - warmup) / max(1, self.planned_steps - warmup)) if self.planned_steps else 0.0
        shares = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
        return settings.learning_rate * shares[settings.schedule]

    def gather(self, what: str) -> Tensor:
        self.runtime.loop.settle()
        whole = self.runtime.executor.call(Trainer.gather, what)[0]
        assert whole is not None
        return whole

    def restore(self, checkpoint: Path, steps: int) -> None:
        self.train()
        self.runtime.executor.call(Trainer.restore, str(checkpoint))
        self.steps = steps

    def save(self, folder: Path) -> None:
        """`folder` becomes a PEFT folder that also holds the GGUF adapter. Each file appears only when it is whole."""
        factors, family = unflatten(self.gather("state")[0], self.layout), self.runtime.family
        model = self.runtime.job.model
        base = HubName.parse(model).repo if model.startswith("hf:") else None
        # It may be the folder that lora= named.
        ours = self.runtime.watch.replacing(folder / name for name in RESULTS)
        with ours, TemporaryDirectory(prefix=".saving-", dir=folder) as staging:
            peft_folder.write(Path(staging), factors, family, base)
            gguf_file.write(Path(staging, GGUF_NAME), factors, family)
            for name in RESULTS:
                commit(Path(staging, name), folder / name)

    @contextmanager
    def _timed(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._seconds[name] += time.perf_counter() - start
