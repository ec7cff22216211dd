from launcher.settings import Config
from launcher.tasks.batch import Rows
from launcher.tasks.resume import run_rows


def run(config: Config) -> int:
    return run_rows(config, Rows(config, may_resume=True), lambda runtime, prompts, *_: runtime.scorings(prompts))
