"""The routes."""

import asyncio
import hmac
import os
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp

from launcher.server import pages
from launcher.server.access import record, recording
from launcher.server.bodies import MAX_BODY_BYTES, Body
from launcher.server.engine_client import EngineClient
from launcher.server.errors import ApiError, refusing
from launcher.server.exchange import BAD_PROMPT, Generate, Pool, json_response
from launcher.server.listener import STALL_S
from launcher.server.metrics import Metrics
from launcher.server.model import Model
from launcher.server.pages import Route
from launcher.server.protocols import anthropic, openai
from launcher.server.protocols.base import Generating
from launcher.server.protocols.chat import Chat
from launcher.server.protocols.completions import Completion
from launcher.server.protocols.pooling import Embeddings, Pooled, Rerank
from launcher.server.protocols.responses import Responses
from launcher.server.protocols.tokens import Detokenize, Tokenize
from launcher.server.threads import Lane, lane_for

B = TypeVar("B", bound=Body)


class Routes:
    """The HTTP app. It is up while the model loads: then /health says so, and other requests wait."""

    def __init__(self, engine: EngineClient, metrics: Metrics, api_key: str | None, cors: Sequence[str] = ()) -> None:
        self._engine, self._metrics, self._api_key, self._cors = engine, metrics, api_key, cors
        self.model: Model | None = None
        messages = anthropic.Messages
        self._routes = [
            self._generating("/v1/chat/completions", "OpenAI's chat completions, with reasoning and tool calls.", Chat),
            self._generating("/v1/completions", "OpenAI's text completions, with fill-in by suffix.", Completion),
            self._generating("/v1/responses", "OpenAI's Responses API. Nothing is stored.", Responses),
            self._generating("/v1/messages", "Anthropic's Messages API, with thinking and tool use.", messages),
            self._plain("/v1/messages/count_tokens", "The length of such a prompt.", messages, Model.count_tokens),
            self._pooling("/v1/embeddings", "OpenAI's embeddings, from an embedding model.", Embeddings),
            self._pooling("/v1/rerank", "Documents in order of their relevance to a query, from a reranker.", Rerank),
            self._plain("/tokenize", "The token ids of a text or of messages.", Tokenize, Model.tokenize),
            self._plain("/detokenize", "The text of token ids.", Detokenize, Model.detokenize),
            Route("/v1/models", "The model and its adapters.", self._models),
            Route("/v1/models/{name:path}", "One of them.", self._one_model),
            Route("/status", "The mapping, each rank's layers, memory and time, and the queue.", self._status),
            Route("/metrics", "Prometheus metrics.", self._show_metrics),
            Route("/health", "200, or 503 while the model loads or the server drains.", self._health, keyed=False),
            Route("/", "A chat, and a live picture of the mapping.", pages.home, keyed=False),
            Route("/docs", "This list.", self._docs, keyed=False),
        ]

    def app(self) -> ASGIApp:
        app = FastAPI(openapi_url=None, exception_handlers=dict.fromkeys((ApiError, HTTPException, Exception), _refuse))
        for route in self._routes:
            handler = self._keyed(route.handler) if route.keyed else route.handler
            app.add_api_route(route.path, handler, methods=[route.method])
        shared = CORSMiddleware(app, self._cors, ["GET", "POST"], ["*"]) if self._cors else app
        return recording(shared, self._metrics)

    def _generating(self, path: str, summary: str, kind: type[Generating]) -> Route:
        async def handler(request: Request) -> Response:
            return Generate(self._engine, await self._loaded(), *await _read(request, kind))

        return Route(path, summary, handler, kind)

    def _pooling(self, path: str, summary: str, kind: type[Pooled]) -> Route:
        async def handler(request: Request) -> Response:
            return Pool(self._engine, await self._loaded(), *await _read(request, kind))

        return Route(path, summary, handler, kind)

    def _plain(self, path: str, summary: str, kind: type[B], method: Callable[[Model, B], dict[str, Any]]) -> Route:
        async def handler(request: Request) -> Response:
            model, (body, lane) = await self._loaded(), await _read(request, kind)
            with self._engine.admit(1, stream=False), refusing(BAD_PROMPT, "prompt"):
                return await lane.run(lambda: json_response(method(model, body)))

        return Route(path, summary, handler, kind)

    def _keyed(self, handler: Callable[[Request], Awaitable[Response]]) -> Callable[[Request], Awaitable[Response]]:
        async def checked(request: Request) -> Response:
            if self._api_key:
                _check_key(request, self._api_key)
            return await handler(request)

        return checked

    async def _health(self, request: Request) -> Response:
        self._engine.check()
        if self.model is None:
            raise ApiError(503, "The model is loading.")
        return json_response({"status": "ok"})

    async def _docs(self, request: Request) -> Response:
        return pages.docs(self._routes)

    async def _show_metrics(self, request: Request) -> Response:
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def _status(self, request: Request) -> Response:
        return json_response((await self._loaded()).status())

    async def _models(self, request: Request) -> Response:
        model, for_anthropic = await self._loaded(), _is_anthropic(request)
        entries = [model.describe(name, for_anthropic) for name in model.adapters]
        paging = {"has_more": False, "first_id": entries[0]["id"], "last_id": entries[-1]["id"]}
        return json_response((paging if for_anthropic else {"object": "list"}) | {"data": entries})

    async def _one_model(self, request: Request) -> Response:
        return json_response((await self._loaded()).describe(request.path_params["name"], _is_anthropic(request)))

    async def _loaded(self) -> Model:
        while self.model is None:
            self._engine.check()
            await asyncio.sleep(0.1)
        return self.model


def _is_anthropic(request: Request) -> bool:
    return request.scope["path"].startswith("/v1/messages") or "anthropic-version" in request.headers


def _check_key(request: Request, key: str) -> None:
    scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
    given, header = [bearer] if scheme.lower() == "bearer" else [], "Authorization: Bearer KEY"
    if _is_anthropic(request):
        given, header = [*given, request.headers.get("x-api-key", "")], "x-api-key: KEY"
    if not any(hmac.compare_digest(each.strip().encode("latin-1"), os.fsencode(key)) for each in given):
        raise ApiError(401, f"The API key is missing or wrong. Send it as '{header}'.", code="invalid_api_key")


async def _read(request: Request, kind: type[B]) -> tuple[B, Lane]:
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
    lane = lane_for(len(body))
    return await lane.run(kind.parse, bytes(body)), lane


async def _refuse(request: Request, error: Exception) -> Response:
    headers = None
    if isinstance(error, HTTPException):
        headers, place = error.headers, f"{request.method} {request.scope['path'][:200]}"
        error = ApiError(error.status_code, f"{error.detail}: {place}. /docs lists the routes.")
    elif not isinstance(error, ApiError):  # uvicorn logs it
        error = ApiError(500, "The server failed on this request. Its log has the cause.")
    record(request.scope).reason = error.reason
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(error.status, headers)
    protocol = anthropic if _is_anthropic(request) else openai
    return json_response(protocol.error_body(error), error.status, headers)
