"""One completion request, from its place in the queue to its last byte, or until its client goes."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any

from fastapi import Response
from starlette.types import Receive, Scope, Send

from launcher.server.replies import Reply
from launcher.server.requests import Generating
from launcher.server.worker import Job, Worker

_KEEP_ALIVE_S = 15  # proxies and clients give up on a silent stream
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


def _json(value: Any) -> bytes:
    """In ASCII, since some clients end a line at U+2028, and a model may write an escape that UTF-8 cannot hold."""
    return json.dumps(value, separators=(",", ":")).encode()


def json_response(value: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(_json(value), status, headers, "application/json")


class Exchange(Response):
    def __init__(self, worker: Worker, request: Generating, prepare: Callable[[], Reply]) -> None:
        super().__init__()
        self._worker, self._request, self._prepare = worker, request, prepare

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # The body has been read, so the only message left to receive is that the client has gone.
        answering, gone = asyncio.ensure_future(self._answer(scope, receive, send)), asyncio.ensure_future(receive())
        await asyncio.wait((answering, gone), return_when=asyncio.FIRST_COMPLETED)
        gone.cancel()
        if not answering.cancel():
            answering.result()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._worker.admit(self._request.choices, self._request.stream) as job:
            reply = await asyncio.to_thread(self._prepare)
            self._worker.submit(job, reply.generations)
            if job.stream:
                await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
                async for events in self._events(job, reply):
                    await send({"type": "http.response.body", "body": events, "more_body": True})
                await send({"type": "http.response.body"})
            else:
                await job.changed.wait()
                if job.error is not None:
                    raise job.error
                response = await asyncio.to_thread(lambda: json_response(reply.whole(job.marks)))
                await response(scope, receive, send)

    async def _events(self, job: Job, reply: Reply) -> AsyncIterator[bytes]:
        marks = job.marks
        while job.error is None:
            if chunks := reply.chunks(marks):
                yield b"".join(map(_event, chunks))
            if all(mark.finished for mark in marks):
                yield b"data: [DONE]\n\n"
                return
            try:
                async with asyncio.timeout(_KEEP_ALIVE_S):
                    await job.changed.wait()
            except TimeoutError:
                yield b": waiting\n\n"
            job.changed.clear()
            marks = job.marks
        yield _event(job.error.body)


def _event(value: Any) -> bytes:
    return b"data: " + _json(value) + b"\n\n"
