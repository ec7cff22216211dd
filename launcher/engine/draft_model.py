"""Drafts from a small model, which rank 0 runs by itself with a cache and a loop of its own."""

from dataclasses import replace
from itertools import takewhile
from typing import Any

from launcher.engine.loading import LoadedModel
from launcher.engine.loop import Loop, schedulers_for
from launcher.engine.sequences import Sequence
from launcher.engine.speculation import Drafter
from launcher.settings import Config, flatten
from models.changes import Watch
from models.errors import UserError
from models.families import family_of
from models.sources.locate import locate
from models.weights.parts import read_model
from parallel.launch.model_files import model_header
from parallel.worker.proposer import LEAST_SURE
from parallel.worker.step import SamplingParams

_MOST_CACHED = 16384  # tokens; the rest of the memory is the main model's
_USUAL_LAG = 4  # tokens that came since its last guess, and cost its next pass little
_PADDING = 256  # models of one family pad the same tokens to different lengths


class _Shadow(Sequence):
    """The draft model's copy of a generation. It samples a few tokens ahead, then waits for the main model's."""

    has_answer = True

    def __init__(self, target: Sequence) -> None:
        super().__init__(target.id, target.prompt_ids)
        self.finished, self._target = False, target
        self.guesses: list[int] = []
        self.left = self._settled = 0

    @property
    def settled(self) -> int:
        return self._settled

    @property
    def is_behind(self) -> bool:
        return self._settled < len(self._target.tokens) - len(self._target.adapter.lead)

    def follow(self, most: int) -> int:
        """Gives the position up to which its cache is still right."""
        sampled, agreed = self._target.tokens[len(self._target.adapter.lead) :], self._settled
        while agreed < min(len(self.tokens), len(sampled)) and self.tokens[agreed] == sampled[agreed]:
            agreed += 1
        self.tokens, self._settled, self.next_result = sampled, len(sampled), len(sampled) - 1
        self.guesses, self.left = [], most
        return min(agreed, self.next_result)

    def params(self) -> SamplingParams:
        """With the main model's noise, so that the two agree even at a high temperature."""
        main = self._target.params()
        offset = len(self._target.adapter.lead)
        return SamplingParams(main.seed, main.temperature, main.top_k, main.top_p, main.min_p, noise_offset=offset)

    def accept(self, token: int, logprob: float, detail: Any) -> None:
        self.guesses.append(token)
        self.next_result += 1
        self.left = self.left - 1 if logprob >= LEAST_SURE else 0
        if self.left:
            self.tokens.append(token)


def draft_config(config: Config, model: str) -> Config:
    """What the draft model is loaded with. It keeps `engine.draft`, since its own guesses need the same spare state."""
    cached = min(_MOST_CACHED, config.engine.cache_tokens or _MOST_CACHED)
    hardware = {key: getattr(config, key) for key in ("device", "threads", "dtype", "kernels", "repack")}
    return Config(model=model, engine=replace(config.engine, context=None, cache_tokens=cached), **hardware)


class DraftModel(Drafter):
    """Load it first, because the main model's cache takes what memory is left."""

    needs_lockstep = True

    def __init__(self, config: Config, model: str, watch: Watch | None = None) -> None:
        self._vocabulary = _shared_vocabulary(config, model)
        own = draft_config(config, model)
        loaded = LoadedModel(own, watch or Watch(), alone=True)
        schedulers = schedulers_for(loaded.plan, loaded.family, own.engine, loaded.pages, looks_ahead=False)
        self.close, self._context, self._cache = loaded.close, loaded.context, schedulers[0].cache
        self._loop = Loop(loaded.executor, schedulers, loaded.watch)
        self._shadows: dict[Sequence, _Shadow] = {}

    def __call__(self, sequences: list[Sequence], most: int) -> list[list[int]]:
        """It takes `most` steps at most. A sequence whose prompt it is still reading then goes without."""
        for target in [s for s in self._shadows if s.finished or len(s.tokens) + most > self._context]:
            self._loop.remove(self._shadows.pop(target))
        shadows = {s: self._followed(s, most) for s in sequences if len(s.tokens) + most <= self._context}
        for _ in range(most):
            if any(shadow.left for shadow in shadows.values()):
                self._loop.step()
        guesses = (shadows[s].guesses if s in shadows else [] for s in sequences)
        return [list(takewhile(lambda token: token < self._vocabulary, tokens)) for tokens in guesses]

    def backlog(self, sequence: Sequence) -> int:
        shadow, length = self._shadows.get(sequence), len(sequence.tokens) - len(sequence.adapter.lead)
        read = int(self._cache.computed[shadow.slot]) if shadow is not None and shadow.is_running else 0
        return length - read if length - read > _USUAL_LAG and len(sequence.tokens) < self._context else 0

    def _followed(self, target: Sequence, most: int) -> _Shadow:
        shadow = self._shadows.get(target)
        if shadow is not None and shadow.is_behind and not shadow.finished:
            self._loop.roll_back(shadow, shadow.follow(most))
            return shadow
        if shadow is not None:  # the target was preempted, and settled state cannot go back
            self._loop.remove(shadow)
        shadow = self._shadows[target] = _Shadow(target)
        shadow.follow(most)
        self._loop.add(shadow, target.streaming)
        return shadow


def _shared_vocabulary(config: Config, model: str) -> int:
    """The main model's size of it."""
    try:
        small = read_model(locate(model), {})
    except UserError as error:
        raise UserError(f"engine.draft={model} is neither ngram, mtp nor a model that can be read. {error}") from error
    main = model_header(config.model, flatten(config.metadata))
    ours, theirs = (header.metadata.under("tokenizer.ggml").array("tokens", str) for header in (main, small))
    if abs(len(ours) - len(theirs)) > _PADDING or any(a != b for a, b in zip(ours, theirs, strict=False)):
        raise UserError(
            f"engine.draft={model} has another vocabulary than {config.model}. "
            "Use a small model of the same family, or engine.draft=ngram."
        )
    return family_of(main).vocabulary
