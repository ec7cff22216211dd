"""One request that needs the engine, from its place in the queue to its last byte, or until its client goes."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, Generic, TypeVar

from fastapi import Response
from starlette.types import Receive, Scope, Send

from launcher.requests.answer import Answer, Progress
from launcher.requests.events import Usage
from launcher.server.access import record
from launcher.server.bodies import MAX_CHOICES, Body
from launcher.server.engine_client import EngineClient, OpenRequest
from launcher.server.errors import refusing
from launcher.server.model import Model
from launcher.server.protocols.base import Generating, Json, Writer, to_json
from launcher.server.protocols.pooling import Pooled
from launcher.server.threads import GRAMMARS, Lane

B = TypeVar("B", bound=Body)

BAD_PROMPT = "The tokenizer or the chat template rejects the prompt."
_KEEP_ALIVE_S = 15  # proxies and clients give up on a silent stream
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


def json_response(value: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(to_json(value), status, headers, "application/json")


class Exchange(Response, Generic[B]):
    """A response whose work is given up when its client goes."""

    def __init__(self, engine: EngineClient, model: Model, body: B, lane: Lane) -> None:
        super().__init__()
        self._engine, self._model, self._body, self._lane = engine, model, body, lane

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # The body has been read, so the only message left to receive is that the client has gone.
        answering, gone = asyncio.ensure_future(self._answer(scope, receive, send)), asyncio.ensure_future(receive())
        await asyncio.wait((answering, gone), return_when=asyncio.FIRST_COMPLETED)
        gone.cancel()
        answering.cancel()
        await asyncio.wait([answering])
        if not answering.cancelled():
            answering.result()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        raise NotImplementedError


class Generate(Exchange[Generating]):
    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        model, body, lane, entry = self._model, self._body, self._lane, record(scope)
        name, request = model.chosen(body.model), await lane.run(body.request, model.defaults)
        with self._engine.admit(request.choices, body.stream) as opened:
            with refusing(BAD_PROMPT, body.PROMPT_FIELD):
                prepared = await lane.run(model.preparer.prepare, request)
            with refusing("The schema or grammar cannot be enforced.", body.PROMPT_FIELD):
                compiling = lane if prepared.grammar is None else GRAMMARS
                answer = await compiling.run(model.preparer.answer, prepared, model.adapters[name])
            writer = await lane.run(body.writer, name)
            self._engine.submit(opened, answer.generations)
            try:
                if body.stream:
                    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
                    async for events in _stream(opened, answer, writer):
                        await send({"type": "http.response.body", "body": events, "more_body": True})
                    await send({"type": "http.response.body"})
                else:
                    await _finished(opened)
                    await (await lane.run(_whole, opened, answer, writer))(scope, receive, send)
            finally:
                entry.usage = replace(answer.usage, generated=opened.generated_tokens)
                entry.reason = opened.error.reason if opened.error else None
                entry.first_token_at = opened.first_token_at


class Pool(Exchange[Pooled]):
    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        model, body, lane = self._model, self._body, self._lane
        name = model.chosen(body.model)
        # Counted in full, one ordinary batch of texts would fill the queue, and everyone else would be turned away.
        with self._engine.admit(min(body.count, MAX_CHOICES), stream=False) as opened:
            with refusing(BAD_PROMPT, body.PROMPT_FIELD):
                sequences = await lane.run(body.sequences, model.pooler, model.adapters[name])
            self._engine.submit(opened, sequences)
            try:
                await _finished(opened)
            finally:
                prompt, cached = sum(len(s.prompt_ids) for s in sequences), sum(s.cached_tokens for s in sequences)
                record(scope).usage = Usage(prompt, cached, generated=0, reasoning=0)
            reply = await lane.run(body.reply, model.pooler, name, sequences)
            await Response(reply, media_type="application/json")(scope, receive, send)


async def _finished(opened: OpenRequest) -> None:
    """Waits for a request that is not streamed, and raises its error."""
    await opened.changed.wait()
    if opened.error is not None:
        raise opened.error


def _written(answer: Answer, progress: list[Progress], writer: Writer) -> list[Json]:
    new, usage = answer.read(progress), answer.usage
    return [sent for choice, events in new.items() for sent in writer.write(choice, events, usage)]


def _whole(opened: OpenRequest, answer: Answer, writer: Writer) -> Response:
    _written(answer, opened.progress, writer)
    return json_response(writer.whole(answer.usage))


async def _stream(opened: OpenRequest, answer: Answer, writer: Writer) -> AsyncIterator[bytes]:
    yield writer.encode(writer.start(answer.usage))
    clock = asyncio.get_running_loop().time
    deadline = clock() + _KEEP_ALIVE_S
    while opened.error is None:
        progress = opened.progress
        sent = _written(answer, progress, writer)
        if all(each.finished for each in progress):
            yield writer.encode(sent + writer.end(answer.usage), ended=True)
            return
        if sent or clock() >= deadline:  # tokens may come and yet give nothing to send
            yield writer.encode(sent) or writer.keep_alive()
            deadline = clock() + _KEEP_ALIVE_S
        with suppress(TimeoutError):
            async with asyncio.timeout_at(deadline):
                await opened.changed.wait()
        opened.changed.clear()
    yield writer.encode(writer.fail(opened.error))
