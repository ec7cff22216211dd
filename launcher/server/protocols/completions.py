"""OpenAI's /v1/completions."""

from typing import Any, Self

from pydantic import Field, field_validator, model_validator

from launcher.requests.events import Content, Event, Finished, Scored, Token
from launcher.requests.request import RawPrompts, Request
from launcher.server.bodies import MAX_CHOICES, TokenId
from launcher.server.protocols.base import Json, Writer
from launcher.server.protocols.openai import ChoicesWriter, Completing, MaxTokens
from launcher.settings import Sampling
from launcher.settings.server import NO_LIMIT
from launcher.text.constraint import Constraint
from launcher.text.messages import Items

_DEFAULT_TOKENS = 16  # OpenAI's


def as_list_of_prompts(prompt: Any) -> Any:
    return prompt if isinstance(prompt, list) and not (prompt and isinstance(prompt[0], int)) else [prompt]


class Completion(Completing):
    PROMPT_FIELD = "prompt"
    _NEUTRAL = Completing._NEUTRAL | {"suffix": [""]}

    prompt: Items[str | Items[TokenId]] = Field(min_length=1)
    suffix: str | None = None
    max_tokens: MaxTokens | None = Field(None, ge=0)
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=20)
    best_of: int = Field(1, ge=0, le=MAX_CHOICES)
    add_special_tokens: bool = True

    _one_or_many = field_validator("prompt", mode="before")(as_list_of_prompts)

    @model_validator(mode="after")
    def _agrees(self) -> Self:
        self.best_of = max(self.best_of, self.n)
        if (choices := self.best_of * len(self.prompt)) > MAX_CHOICES:
            raise ValueError(f"It asks for {choices} choices, and the limit is {MAX_CHOICES}. Split it")
        if self.stream and self.best_of > self.n:
            raise ValueError("The best of best_of is known only at the end. Leave out stream")
        return self

    def request(self, defaults: Sampling) -> Request:
        limit = {"max_tokens": _DEFAULT_TOKENS} if defaults.max_tokens == NO_LIMIT else {}
        prompts = RawPrompts(self.prompt, self.suffix, self.echo, self.add_special_tokens)
        return Request(
            prompts, Constraint(**self.output_format()), limit | self.sampling(), self.best_of, self.logprobs
        )

    def writer(self, model: str) -> Writer:
        return _Writer(self, model)


class _Writer(ChoicesWriter):
    ID_PREFIX, OBJECT, CHUNK = "cmpl-", "text_completion", "text_completion"

    def __init__(self, body: Completion, model: str) -> None:
        super().__init__(body, model)
        self._body = body

    def _deltas(self, choice: int, events: list[Event]) -> list[Json]:
        return [self._choice(choice, events)]

    def _choices(self, events: list[list[Event]]) -> list[Json]:
        n, best_of = self._body.n, self._body.best_of
        if best_of > n:
            groups = (events[first : first + best_of] for first in range(0, len(events), best_of))
            events = [kept for group in groups for kept in sorted(group, key=_mean_logprob, reverse=True)[:n]]
        return [self._choice(*each) for each in enumerate(events)]

    def _choice(self, index: int, events: list[Event]) -> Json:
        tokens = [token for event in events if isinstance(event, Scored) for token in event.tokens]
        logprobs = {
            "tokens": [_name(token.piece) for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": list(map(_likeliest, tokens)),
            "text_offset": [token.start for token in tokens],
        }
        return {
            "index": index,
            "text": "".join(event.text for event in events if isinstance(event, Content)),
            "logprobs": None if self._body.logprobs is None else logprobs,
            "finish_reason": events[-1].reason if isinstance(events[-1], Finished) else None,
        }


def _mean_logprob(events: list[Event]) -> float:
    assert isinstance(events[-1], Finished)
    return events[-1].mean_logprob


def _likeliest(token: Token) -> dict[str, float | None] | None:
    """A token's top log-probabilities, with its own among them. Where two print alike, the likelier stays."""
    if token.alternatives is None:
        return None
    named: dict[str, float | None] = {}
    for piece, logprob in [*token.alternatives, (token.piece, token.logprob)]:
        named.setdefault(_name(piece), logprob)
    return named


def _name(piece: bytes) -> str:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)
