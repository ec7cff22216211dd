"""What `baseline=` names: another GGUF, or the original safetensors model."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Protocol

import numpy as np

from launcher.engine.runtime import Runtime
from launcher.perplexity.scoring import score
from launcher.perplexity.windows import OnLogprobs, Windows
from launcher.settings import Config
from models.disk import user_path
from models.errors import UserError
from models.families import family_of
from models.families.base import Family
from models.sources import hub
from models.sources.hub_name import HubName
from models.sources.locate import locate_safetensors
from models.sources.names import has_safetensors
from models.weights.header import Header
from parallel.launch.model_files import model_header

_RESPELT = 0.01  # of a vocabulary. Converters write some added tokens in their own way


class Baseline(Protocol):
    vocabulary: int  # rows of its output head
    spellings: Sequence[str | None]  # of its tokens, by id

    def score(self, windows: Windows, on_logprobs: OnLogprobs) -> np.ndarray:
        """Loads it, and gives the log-probability of each scored token."""


class Gguf:
    """It runs on the model's ranks and kernels, but without what changes the model: adapters, keys, an int8 cache."""

    def __init__(self, config: Config, spec: str, layers: int) -> None:
        family = family_of(header := model_header(spec, {}))
        self.vocabulary, self.spellings = family.vocabulary, _spellings(header)
        mapping, engine = config.mapping, replace(config.engine, cache_type="auto")
        if family.n_layers != layers:
            mapping = replace(mapping, pp_size=mapping.stages, pp_partition=None)
        self._config = replace(config, model=spec, lora=None, metadata={}, mapping=mapping, engine=engine)

    def score(self, windows: Windows, on_logprobs: OnLogprobs) -> np.ndarray:
        with closing(Runtime(self._config)) as runtime:
            return score(runtime, windows, on_logprobs)


def open_baseline(config: Config, spec: str, family: Family) -> Baseline:
    """Finds the baseline and checks its vocabulary against that of the model's `family`. It is not loaded yet."""
    baseline: Baseline
    try:
        if (folder := _original(spec)) is None:
            baseline = Gguf(config, spec, family.n_layers)
        else:
            from launcher.perplexity.original import Original  # transformers is slow to import

            baseline = Original(config, folder)
    except UserError as error:
        raise UserError(f"baseline={spec} cannot be used. {error}".replace(" model=", " baseline=")) from error
    pairs = [pair for pair in zip(_spellings(family.header), baseline.spellings, strict=False) if None not in pair]
    differing = sum(ours != theirs for ours, theirs in pairs)
    if differing > _RESPELT * len(pairs) or len(pairs) < 0.9 * max(family.vocabulary, baseline.vocabulary):
        raise UserError(
            f"baseline={spec} has another vocabulary than model={config.model}, so their probabilities cannot be "
            "compared. Give the model that this one was made from, or another quantization of it."
        )
    return baseline


def _spellings(header: Header) -> Sequence[str | None]:
    return header.metadata.under("tokenizer.ggml").array("tokens", str)


def _original(spec: str) -> Path | None:
    """The safetensors folder that `spec` means, or None for a GGUF, as where it names a file or a :QUANT."""
    if spec.startswith("hf:"):
        name = HubName.parse(spec)
        names = [] if name.tag or name.path else hub.offer_for(name).names
    else:
        names = [file.name for file in user_path(spec).glob("*")]
    return locate_safetensors(spec)[0] if has_safetensors(names) else None
