from launcher.runs.batch import Rows
from launcher.runs.pending import one_sequence_each
from launcher.runs.resume import run_rows
from launcher.settings import Config


def run(config: Config) -> int:
    return run_rows(config, Rows(config, may_resume=True), lambda runtime, _: one_sequence_each(runtime.scorings))
