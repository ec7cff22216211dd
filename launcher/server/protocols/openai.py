"""What OpenAI's routes share. Chat and text completions also take the common fields of vLLM and llama-server."""
# ruff: noqa: RUF012 (pydantic copies defaults)

import time
from collections import defaultdict
from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, BeforeValidator, Field, model_validator
from pydantic_core import from_json

from launcher.requests.events import Event, Token, Usage
from launcher.server.bodies import MAX_CHOICES, Body, GrammarText, Schema, Share, Stop, Temperature, TokenId, TopK
from launcher.server.errors import ApiError
from launcher.server.protocols.base import Generating, Json, Writer, new_id, sampling, to_json
from launcher.settings.server import NO_LIMIT
from launcher.text.messages import Items

UNUSED = {
    *("user", "safety_identifier", "metadata", "store", "service_tier"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
}

_Bias = Annotated[float, Field(ge=-100, le=100)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_SchemaOrItsJson = Annotated[Schema, BeforeValidator(lambda it: from_json(it) if isinstance(it, str) else it)]
_Choices = Annotated[Items[str], Field(min_length=1, max_length=10_000)]
MaxTokens = Annotated[int, BeforeValidator(lambda tokens: NO_LIMIT if tokens == -1 else tokens)]


def error_body(error: ApiError) -> Json:
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    if error.status == 429:
        kind = "rate_limit_error"
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}


def logprob_entry(token: Token) -> Json:
    def entry(piece: bytes, logprob: float | None) -> Json:
        return {"token": piece.decode(errors="backslashreplace"), "logprob": logprob, "bytes": list(piece)}

    return entry(token.piece, token.logprob) | {"top_logprobs": [entry(*other) for other in token.alternatives or []]}


class _JsonSchema(Body):
    definition: Schema | None = Field(default=None, alias="schema")
    # These change no answer, but a response repeats them.
    name: Any = None
    description: Any = None
    strict: Any = None


class ResponseFormat(_JsonSchema):
    """Chat completions nest the schema in `json_schema`. The Responses API and llama-server put it beside `type`."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: _JsonSchema | None = None

    @model_validator(mode="after")
    def _has_a_schema(self) -> Self:
        if self.type == "json_schema" and self.json_schema is None and self.definition is None:
            raise ValueError("The type json_schema needs a schema")
        if self.type == "text" and (self.json_schema is not None or self.definition is not None):
            raise ValueError("A schema needs the type json_schema")
        return self

    def enforced(self) -> Json | None:
        if self.type == "text":
            return None
        definition = (self.json_schema or self).definition
        return {"type": "object"} if definition is None else definition


class _StructuredOutputs(Body):
    _UNUSED = {"disable_fallback", "disable_any_whitespace"}
    _REFUSED = {"structural_tag": "use tools"}
    definition: _SchemaOrItsJson | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: GrammarText | None = None
    choice: _Choices | None = None
    grammar: GrammarText | None = None


class _StreamOptions(Body):
    _UNUSED = {"include_obfuscation"}
    include_usage: bool = False
    continuous_usage_stats: bool = False


class Completing(Generating):
    """What chat and text completions share."""

    _UNUSED = UNUSED | {"cache_prompt", "id_slot", "request_id", "priority", "prediction"}
    _NEUTRAL = {"use_beam_search": [False], "grammar": [""], "stop": [""]}
    _REFUSED = {"use_beam_search": "there is no beam search"}

    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stream_options: _StreamOptions = _StreamOptions()
    max_tokens: MaxTokens | None = Field(None, ge=1)
    n_predict: MaxTokens | None = Field(None, ge=1)
    min_tokens: int | None = Field(None, ge=0, lt=1 << 31)
    temperature: Temperature | None = None
    top_p: Share | None = None
    top_k: TopK | None = None
    min_p: Share | None = None
    seed: int | None = Field(None, ge=-(1 << 63), lt=1 << 64)
    stop: Stop | None = None
    stop_token_ids: Items[TokenId] | None = Field(None, max_length=1024)
    ignore_eos: bool | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    repeat_penalty: float | None = Field(None, ge=0.01, le=100)
    logit_bias: dict[Annotated[str, Field(pattern=r"^[0-9]{1,10}$")], _Bias] | None = Field(None, max_length=1024)
    response_format: ResponseFormat = ResponseFormat()
    structured_outputs: _StructuredOutputs = _StructuredOutputs()
    grammar: GrammarText | None = Field(None, validation_alias=AliasChoices("grammar", "guided_grammar"))
    json_schema: _SchemaOrItsJson | None = Field(None, validation_alias=AliasChoices("json_schema", "guided_json"))
    guided_regex: GrammarText | None = None
    guided_choice: _Choices | None = None

    def sampling(self) -> Json:
        same = (
            *("min_tokens", "temperature", "top_p", "top_k", "min_p", "seed", "stop", "stop_token_ids", "ignore_eos"),
            *("presence_penalty", "frequency_penalty"),
        )
        return sampling(
            **{name: getattr(self, name) for name in same},
            max_tokens=self.n_predict if self.max_tokens is None else self.max_tokens,
            repetition_penalty=self.repetition_penalty or self.repeat_penalty,
            logit_bias=self.logit_bias and {int(token): bias for token, bias in self.logit_bias.items()},
        )

    def output_format(self) -> Json:
        """The structured output that is asked for, if any, as a keyword argument of `Constraint`."""
        outputs = self.structured_outputs
        every = [
            ("schema", self.response_format.enforced()),
            ("schema", self.json_schema),
            ("schema", outputs.definition),
            ("schema", {"type": "object"} if outputs.json_object else None),
            *(("regex", regex) for regex in (outputs.regex, self.guided_regex)),
            *(("choice", choice) for choice in (outputs.choice, self.guided_choice)),
            *(("grammar", grammar) for grammar in (outputs.grammar, self.grammar)),
        ]
        given = [(kind, value) for kind, value in every if value is not None]
        if any(other != given[0] for other in given):
            message = "The request has more than one schema, regex, choice or grammar. Keep one."
            raise ApiError(400, message, "response_format")
        return dict(given)


class ChoicesWriter(Writer):
    """A reply made of `choices`, whose chunks have no event names and end with `[DONE]`."""

    ID_PREFIX: str
    OBJECT: str
    CHUNK: str

    def __init__(self, body: Completing, model: str) -> None:
        self._stream, self._options = body.stream, body.stream_options
        kind = self.CHUNK if body.stream else self.OBJECT
        self._head = {"id": new_id(self.ID_PREFIX), "object": kind, "created": int(time.time()), "model": model}
        self._events: defaultdict[int, list[Event]] = defaultdict(list)

    def _deltas(self, choice: int, events: list[Event]) -> list[Json]:
        raise NotImplementedError

    def _choices(self, events: list[list[Event]]) -> list[Json]:
        raise NotImplementedError

    def write(self, choice: int, events: list[Event], usage: Usage) -> list[Json]:
        if not self._stream:
            self._events[choice] += events
            return []
        return [self._chunk(delta, usage) for delta in self._deltas(choice, events)]

    def end(self, usage: Usage) -> list[Json]:
        return [self._head | {"choices": [], "usage": _usage(usage)}] if self._options.include_usage else []

    def fail(self, error: ApiError) -> list[Json]:
        return [error_body(error)]

    def whole(self, usage: Usage) -> Json:
        choices = self._choices([self._events[choice] for choice in sorted(self._events)])
        return self._head | {"choices": choices, "usage": _usage(usage)}

    def encode(self, sent: list[Json], ended: bool = False) -> bytes:
        return b"".join(b"data: %s\n\n" % to_json(chunk) for chunk in sent) + b"data: [DONE]\n\n" * ended

    def _chunk(self, delta: Json, usage: Usage) -> Json:
        chunk: dict[str, Any] = self._head | {"choices": [delta]}
        if self._options.include_usage:
            chunk["usage"] = _usage(usage) if self._options.continuous_usage_stats else None
        return chunk


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt,
        "completion_tokens": usage.generated,
        "total_tokens": usage.prompt + usage.generated,
        "prompt_tokens_details": {"cached_tokens": usage.cached},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
    }
