"""GRPO: sample a group of answers to each prompt, and move towards those that the user's function rewards most."""

import copy
import reprlib
import statistics
import sys
import traceback
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from dataclasses import asdict, dataclass, replace
from typing import Any

from launcher.batch.prompts import Prompt
from launcher.settings import Config, Sampling
from launcher.training.examples import by_answer
from launcher.training.hybrid import Hybrid
from launcher.training.run import TrainingRun
from models.errors import UserError
from models.plugins import load_object
from parallel.training.messages import Objective

Row = dict[str, Any]

_LEAST_SPREAD = 1e-4  # so that a group whose rewards hardly differ teaches hardly anything
_LARGEST_REWARD = 1e150  # whose square is finite


def run(config: Config) -> int:
    settings, sampling = config.rollout, config.sampling
    if settings.reward is None:
        raise UserError("task=rollout needs a reward function. Name it: rollout.reward=path/to/file.py:function.")
    reward = load_object(settings.reward, "rollout.reward")
    seed = config.finetune.seed if sampling.seed is None else sampling.seed
    sampling = replace(sampling, temperature=sampling.temperature or 1.0, seed=seed)  # greedy answers would not differ
    training = TrainingRun(config, sampling=asdict(sampling), rollout=asdict(settings))
    with training.started() as hybrid:
        rollouts = _Rollouts(hybrid, sampling, settings.group_size, settings.kl, reward)
        rollouts.check(training.rows)
        training.train(training.rows, rollouts.step, rollouts.evaluate)
    return 0


def advantages_of(rewards: list[float], group_size: int) -> list[float]:
    advantages: list[float] = []
    for start in range(0, len(rewards), group_size):
        group = rewards[start : start + group_size]
        mean, spread = statistics.fmean(group), statistics.stdev(group) + _LEAST_SPREAD
        advantages += ((reward - mean) / spread for reward in group)
    return advantages


@dataclass
class _Rollouts:
    hybrid: Hybrid
    sampling: Sampling
    group_size: int
    kl: float
    reward: Callable[[Row, str], Any]

    def check(self, rows: list[Row]) -> None:
        """Refuses a bad row now, rather than hours into the run."""
        longest = self.hybrid.settings.max_length
        for number, sequence in enumerate(self.hybrid.runtime.generations(_prompts(rows), self.sampling), 1):
            if sequence.error is not None:
                raise UserError(f"Row {number}: {sequence.error}")
            if len(sequence.prompt_ids) >= longest:
                raise UserError(f"Row {number} leaves no tokens for an answer. Raise finetune.max_length={longest}.")

    def step(self, rows: list[Row]) -> Row:
        answers, rewards = self._sample(rows, self.hybrid.steps + 1)
        examples = by_answer(self.hybrid.encoder.encode(answers), advantages_of(rewards, self.group_size))
        results = self.hybrid.step(examples, Objective(self.sampling.temperature, self.kl))
        return {"step": results["step"], "reward": statistics.fmean(rewards), **results}

    def evaluate(self, rows: list[Row]) -> Row:
        return {"eval_reward": statistics.fmean(self._sample(rows, 0)[1])}

    def _sample(self, rows: list[Row], iteration: int) -> tuple[list[Row], list[float]]:
        self.hybrid.eval()
        runtime, samples = self.hybrid.runtime, self.group_size
        made = list(
            runtime.rows(runtime.generations(_prompts(rows), self.sampling, samples=samples, iteration=iteration))
        )
        if error := next((answer["error"] for answer in made if "error" in answer), None):
            raise UserError(error)
        return made, [self._reward(rows[index // samples], answer["text"]) for index, answer in enumerate(made)]

    def _reward(self, row: Row, answer: str) -> float:
        try:
            with redirect_stdout(sys.stderr):  # standard output has the steps' JSON
                given = self.reward(copy.deepcopy(row), answer)
        except Exception as error:  # the user's code
            frames = traceback.extract_tb(error.__traceback__)[1:]
            where = f" (line {frames[0].lineno} of {frames[0].filename})" if frames else ""
            problem = f"{type(error).__name__}: {error}{where}"
        else:
            with suppress(TypeError, ValueError, OverflowError, RuntimeError):
                if abs(value := float(given)) < _LARGEST_REWARD:
                    return value
            problem = f"it gave {reprlib.repr(given)}"
        raise UserError(
            f"rollout.reward fails on the answer {answer[:200]!r}: {problem}. "
            "Make it a function of an input row and an answer's text that gives a finite number."
        )


def _prompts(rows: list[Row]) -> list[Prompt]:
    return [Prompt.from_row(row, index) for index, row in enumerate(rows)]
