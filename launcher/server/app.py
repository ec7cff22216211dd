"""The routes."""

import asyncio
import hmac
import os
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp

from launcher.server.errors import ApiError
from launcher.server.exchange import Exchange, json_response
from launcher.server.listener import STALL_S
from launcher.server.metrics import Metrics
from launcher.server.model import Model
from launcher.server.requests import Body, Chat, Completion, Detokenize, Tokenize
from launcher.server.worker import Worker
from models.errors import BadModelFile, UserError

MAX_BODY_BYTES = 8 << 20

B = TypeVar("B", bound=Body)


class Routes:
    """They are up while the model loads: then /health says so, and other requests wait."""

    def __init__(self, worker: Worker, metrics: Metrics, api_key: str | None) -> None:
        self._worker, self._metrics, self._api_key = worker, metrics, api_key
        self.model: Model | None = None

    def app(self) -> ASGIApp:
        errors = ApiError, UserError, HTTPException, Exception
        app = FastAPI(openapi_url=None, exception_handlers=dict.fromkeys(errors, _refuse))
        app.get("/health")(self._health)
        keyed = APIRouter(dependencies=[Depends(self._authorize)])
        keyed.get("/metrics")(self._show_metrics)
        keyed.get("/v1/models")(self._models)
        keyed.get("/v1/models/{name:path}")(self._one_model)
        keyed.post("/v1/chat/completions")(self._chat)
        keyed.post("/v1/completions")(self._complete)
        keyed.post("/tokenize")(self._tokenize)
        keyed.post("/detokenize")(self._detokenize)
        app.include_router(keyed)
        return self._metrics.counting(app)

    async def _authorize(self, request: Request) -> None:
        if self._api_key:
            scheme, _, given = request.headers.get("authorization", "").partition(" ")
            matches = hmac.compare_digest(given.strip().encode("latin-1"), os.fsencode(self._api_key))
            if scheme.lower() != "bearer" or not matches:
                message = "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY'."
                raise ApiError(401, message, code="invalid_api_key")

    async def _health(self) -> Response:
        self._worker.check()
        if self.model is None:
            raise ApiError(503, "The model is loading.")
        return json_response({"status": "ok"})

    async def _show_metrics(self) -> Response:
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def _models(self) -> Response:
        return json_response({"object": "list", "data": list((await self._loaded()).cards.values())})

    async def _one_model(self, name: str) -> Response:
        model = await self._loaded()
        if name not in model.cards:
            raise model.unknown(name)
        return json_response(model.cards[name])

    async def _chat(self, request: Request) -> Response:
        model, body = await self._loaded(), await _read(request, Chat)
        return Exchange(self._worker, body, partial(model.chat, body))

    async def _complete(self, request: Request) -> Response:
        model, body = await self._loaded(), await _read(request, Completion)
        return Exchange(self._worker, body, partial(model.complete, body))

    async def _tokenize(self, request: Request) -> Response:
        return await self._answer((await self._loaded()).tokenize, await _read(request, Tokenize))

    async def _detokenize(self, request: Request) -> Response:
        return await self._answer((await self._loaded()).detokenize, await _read(request, Detokenize))

    async def _answer(self, method: Callable[[B], dict[str, Any]], body: B) -> Response:
        with self._worker.admit(1, stream=False):
            return await asyncio.to_thread(lambda: json_response(method(body)))

    async def _loaded(self) -> Model:
        while self.model is None:
            self._worker.check()
            await asyncio.sleep(0.1)
        return self.model


async def _read(request: Request, kind: type[B]) -> B:
    too_large = ApiError(413, f"The body is larger than {MAX_BODY_BYTES >> 20} MiB. Shorten it.", code="body_too_large")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(STALL_S):
            async for chunk in request.stream():
                body += chunk
                if len(body) > MAX_BODY_BYTES:
                    raise too_large
    except (TimeoutError, ClientDisconnect):
        raise ApiError(408, f"The body did not arrive within {STALL_S} seconds.") from None
    return await asyncio.to_thread(kind.parse, bytes(body))


async def _refuse(request: Request, error: Exception) -> Response:
    headers = None
    if isinstance(error, HTTPException):
        headers = error.headers
        error = ApiError(error.status_code, f"{error.detail}: {request.method} {request.url.path}")
    elif isinstance(error, UserError):
        error = ApiError(500 if isinstance(error, BadModelFile) else 400, str(error))
    elif not isinstance(error, ApiError):  # uvicorn logs it
        error = ApiError(500, "The server failed on this request. Its log has the cause.")
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(error.status, headers)
    return json_response(error.body, error.status, headers)
