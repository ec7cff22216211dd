"""From a row to the request that the server would make of it, and from the answer to the output row."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from statistics import fmean
from typing import Any

from pydantic_core import from_json

from launcher.batch.prompts import Prompt
from launcher.batch.response_format import response_format
from launcher.engine.adapters import Adapter
from launcher.engine.sequences import Generation, Sequence
from launcher.requests.answer import Answer
from launcher.requests.request import Conversation, RawPrompts, Request
from launcher.runs.pending import Pending, Row
from launcher.server.errors import ApiError
from launcher.server.model import Model
from launcher.server.protocols.base import Generating
from launcher.server.protocols.chat import Chat
from launcher.server.protocols.completions import Completion
from launcher.server.protocols.responses import Responses
from launcher.settings import Sampling
from launcher.text.constraint import Constraint
from launcher.text.grammar import grammar
from models.errors import BadModelFile, UserError

log = logging.getLogger(__name__)

_FORMAT_FIELDS = {
    *("response_format", "structured_outputs", "json_schema", "grammar"),
    *("guided_json", "guided_regex", "guided_choice", "guided_grammar"),
}
_CHAT_FIELDS, _RAW_FIELDS = Chat.model_fields.keys(), Completion.model_fields.keys()
_CHAT_ONLY, _RAW_ONLY = _CHAT_FIELDS - _RAW_FIELDS, _RAW_FIELDS - _CHAT_FIELDS
# The fields of a request that a row may have beside its prompt.
SETTINGS = frozenset(_CHAT_FIELDS | _RAW_FIELDS | _FORMAT_FIELDS) - {"prompt", "messages", "stream", "stream_options"}

_BODIES: dict[str, type[Generating]] = {
    "/v1/chat/completions": Chat,
    "/v1/completions": Completion,
    "/v1/responses": Responses,
}
_JSON_FIELDS = ("response_format", "tools", "functions", "tool_choice", "chat_template_kwargs", "logit_bias")


class RowRequests:
    """Starts the rows of one run, or of one call to the Python API."""

    def __init__(self, model: Model, sampling: Sampling, shared: Mapping[str, Any] = {}, iteration: int = 0) -> None:
        """`shared` are request fields for every row, checked here. `sampling` has been through `with_format_read`."""
        self._model, self._runtime, self._iteration = model, model.runtime, iteration
        self._sampling = vars(replace(sampling, seed=sampling.pick_seed()))
        self._shared = _overlaid({"response_format": sampling.response_format}, shared)
        self._shared_body = cache(partial(_own_body, self._shared))  # checking one takes as long as a short row
        self._runtime.generation(None, [0], sampling, 0)  # which checks it
        try:
            self._format = self._shared_body(_RAW_ONLY.isdisjoint(shared)).output_format()
            if (source := grammar(Constraint(**self._format))) is not None:
                self._runtime.grammars.lark(source)
        except ApiError as error:
            raise UserError(str(error)) from None

    def start(self, prompt: Prompt) -> Pending:
        """Makes the row's sequences. A row that fails here comes back already finished, and only carries its error."""
        ids, error, preparer = prompt.ids or [], prompt.error, self._model.preparer
        try:
            if error is None:
                body, request = self._request(prompt)
                name, adapter = self._adapter(body.model)
                prepared = preparer.prepare(replace(request, sampling={**self._sampling, **request.sampling}))
                ids = prepared.prompts[0]
                # With a seed of its own, a row gets the server's answer wherever it stands.
                place = (0, 0) if "seed" in request.sampling else (prompt.number, self._iteration)
                answer = preparer.answer(prepared, adapter, *place)
                return Pending(answer.generations, lambda: prompt.output(_row(prompt, body, answer, name)))
        except BadModelFile:
            raise
        except (UserError, ApiError) as failure:
            error = str(failure)
        failed = Sequence(prompt.id, ids, error)
        return Pending([failed], partial(prompt.output, failed.row()))

    def start_one(self, prompt: Prompt) -> Generation:
        """The row's one generation, for streaming. A bad row raises."""
        first, *others = self.start(prompt).sequences
        if not isinstance(first, Generation):
            raise UserError(first.error)
        if others:
            raise UserError("A stream has one answer. Leave out n, or use generate.")
        return first

    def _openai_request(self, url: str, own: dict[str, Any]) -> tuple[Generating, Request]:
        if (kind := _BODIES.get(url)) is None:
            raise UserError(f"The url {url[:100]!r} is not supported. Use {' or '.join(_BODIES)}.")
        # The Responses API spells the shared settings differently, so it takes only their schema, as a constraint.
        body = kind.from_fields((own if kind is Responses else _overlaid(self._shared, own)) | {"stream": False})
        request = body.request(self._model.defaults)
        if kind is Responses and request.constraint.schema is None:
            request = replace(request, constraint=replace(request.constraint, **self._format))
        return body, request

    def _request(self, prompt: Prompt) -> tuple[Generating, Request]:
        if prompt.url is not None:
            return self._openai_request(prompt.url, prompt.settings)
        defaults, tokenizer = self._model.defaults, self._runtime.tokenizer
        messages = prompt.conversation(tokenizer)
        if prompt.settings:
            body = _own_body(_overlaid(self._shared, prompt.settings), messages is not None)
        else:
            body = self._shared_body(messages is not None)
        request = body.request(defaults)
        if messages is not None:
            assert isinstance(request.prompt, Conversation)
            return body, replace(request, prompt=replace(request.prompt, messages=messages))
        if prompt.text is not None and prompt.templated is None and tokenizer.has_chat_template:
            tokenizer.warn_once(
                "This is a chat model, and no chat template is applied to a row's prompt, so its answer may be empty "
                "or run on. To ask it as a user would, give messages, or add prompt='{prompt}'."
            )
        assert isinstance(request.prompt, RawPrompts)
        raw = prompt.ids or [] if prompt.text is None else prompt.text
        return body, replace(request, prompt=replace(request.prompt, prompts=[raw]))

    def _adapter(self, name: str | None) -> tuple[str, Adapter]:
        """The adapter that a row's `model` names. Batch files name any model, so it is checked only among several."""
        adapters, default = self._model.adapters, self._runtime.adapter
        if name is not None and (name in adapters or len(self._runtime.adapters) > 1):
            return name, adapters[self._model.chosen(name)]
        return next((name for name in adapters if adapters[name] == default), next(iter(adapters))), default


def _overlaid(shared: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """A row's fields over the shared ones. Its own structured output replaces the shared one, in whichever field."""
    given = {key: value for key, value in own.items() if value is not None}
    replaced = _FORMAT_FIELDS if given.keys() & _FORMAT_FIELDS else ()
    return {key: value for key, value in shared.items() if key not in replaced} | given


def _own_body(settings: Mapping[str, Any], is_chat: bool) -> Chat | Completion:
    """A request body of a row's settings. Its prompt is a dummy, since the server refuses some that rows may have."""
    fields = {key: _as_in_a_request(key, value) for key, value in settings.items() if value is not None}
    # Chat and text completions spell these two differently, and a row may use either spelling.
    if "max_completion_tokens" in fields:
        fields["max_tokens"] = fields.pop("max_completion_tokens")
    listed = fields.pop("logprobs", None)
    listed = fields.pop("top_logprobs", None if isinstance(listed, bool) else listed)
    foreign = _RAW_ONLY if is_chat else _CHAT_ONLY
    if misplaced := [key for key, value in fields.items() if key in foreign and value]:
        needed = "a raw prompt, in place of messages" if is_chat else "messages, in place of a raw prompt"
        raise UserError(f"{misplaced[0]} needs {needed}. Change that, or leave it out.")
    fields = {key: value for key, value in fields.items() if key not in foreign}
    if not is_chat:
        return Completion.from_fields(fields | {"logprobs": listed, "prompt": ""})
    logprobs = {"logprobs": listed is not None, "top_logprobs": listed}
    return Chat.from_fields(fields | logprobs | {"messages": [{"role": "user", "content": ""}]})


def _as_in_a_request(key: str, value: Any) -> Any:
    if isinstance(value, float) and value.is_integer():  # pandas stores a column of integers with gaps so
        return int(value)
    if key in _JSON_FIELDS and isinstance(value, str):  # as tables hold objects
        with suppress(ValueError):
            value = from_json(value, allow_inf_nan=False)
    if key == "logit_bias" and isinstance(value, dict):
        return {str(token): bias for token, bias in value.items() if bias is not None}
    return response_format(value) if key == "response_format" else value


def _row(prompt: Prompt, body: Generating, answer: Answer, model: str) -> Row:
    generations = answer.generations
    if failed := next((generation for generation in generations if generation.error), None):
        return failed.row() | {"id": prompt.id}
    writer = body.writer(model)
    for choice, events in answer.read().items():
        writer.write(choice, events, answer.usage)
    reply = writer.whole(answer.usage)
    if prompt.url is not None:
        return reply
    if len(generations) > (n := len(reply["choices"])):  # best_of
        generations = sorted(generations, key=lambda one: fmean(one.logprobs or [0.0]), reverse=True)[:n]
    choices = [_choice(*pair, prompt.number) for pair in zip(generations, reply["choices"], strict=True)]
    row = {"id": prompt.id, "prompt_ids": generations[0].prompt_ids, **choices[0]}
    return row | {"choices": choices} if len(choices) > 1 else row


def _choice(generation: Generation, written: Row, number: int) -> Row:
    """One answer's fields in an output row. `written` is that choice as the server would send it."""
    results = {key: value for key, value in generation.row().items() if key not in ("id", "prompt_ids")}
    results |= {key: written[key] for key in ("text", "finish_reason") if key in written}
    results |= {key: value for key, value in written.get("message", {}).items() if key not in ("role", "refusal")}
    for index, call in enumerate(results.get("tool_calls", [])):
        call["id"] = f"call_{number}_{written['index']}_{index}"  # the same in every run
    if any(generation.top_logprobs):
        results["top_logprobs"] = [list(map(list, likeliest)) for likeliest in generation.top_logprobs]
    if generation.prompt_logprobs:
        results["prompt_logprobs"] = generation.prompt_logprobs
    return results
