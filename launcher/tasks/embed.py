from dataclasses import replace
from functools import partial

from launcher.engine.pooling import embedding_pooling
from launcher.runs.batch import Rows
from launcher.runs.pending import one_sequence_each
from launcher.runs.resume import run_rows
from launcher.settings import Config, flatten
from models.families import family_of
from parallel.launch.model_files import model_header


def run(config: Config) -> int:
    # Embedding models inherit a chat template, but are trained on raw text.
    rows = Rows(replace(config, chat_template=False), may_resume=True)
    pooling = embedding_pooling(family_of(model_header(config.model, flatten(config.metadata))))
    return run_rows(config, rows, lambda runtime, _: one_sequence_each(partial(runtime.embeddings, pooling=pooling)))
