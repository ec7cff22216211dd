from typing import Any

from launcher.settings import Config
from launcher.training.examples import by_token
from launcher.training.hybrid import SUPERVISED
from launcher.training.run import TrainingRun
from models.errors import UserError
from parallel.training.messages import Example


def run(config: Config) -> int:
    training = TrainingRun(config)
    with training.started() as hybrid:

        def evaluate(rows: list[list[Example]]) -> dict[str, Any]:
            return {"eval_loss": hybrid.compute(by_token(rows), SUPERVISED, learn=False)["loss"]}

        if not (rows := [row for row in hybrid.encoder.encode(training.rows) if row]):
            raise UserError(
                f"input={config.input} has no token to learn. Give longer rows, or raise finetune.max_length."
            )
        training.train(rows, lambda batch: hybrid.step(by_token(batch)), evaluate)
    return 0
