"""One log line and one count for each request. The line holds no text of a prompt or an answer."""

import logging
import time
from dataclasses import dataclass
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from launcher.requests.events import Usage
from launcher.server.metrics import Metrics

log = logging.getLogger(__name__)

_CLIENT_CLOSED = 499  # nginx's status for it
_POLLED = {"/health", "/metrics", "/status"}  # which would drown the rest, unless they fail
_LONGEST_REASON = 300


@dataclass
class Record:
    """What the routes find out about a request."""

    usage: Usage | None = None
    first_token_at: float | None = None
    reason: str | None = None  # why it was refused, or its stream failed
    arrived: float = 0.0


def record(scope: Scope) -> Record:
    return scope["ggufrun.record"]


def recording(app: ASGIApp, metrics: Metrics) -> ASGIApp:
    async def recorded(scope: Scope, receive: Receive, send: Send) -> None:
        scope["ggufrun.record"] = entry = Record(arrived=time.perf_counter())
        status, ended = 0, False

        async def noting(message: Message) -> None:
            nonlocal status, ended
            status = message.get("status", status)
            ended = message["type"] == "http.response.body" and not message.get("more_body")
            await send(message)

        try:
            await app(scope, receive, noting)
        finally:
            status, seconds = status if ended else _CLIENT_CLOSED, time.perf_counter() - entry.arrived
            # A client's own paths would add labels for ever.
            metrics.count_request(getattr(scope.get("route"), "path", "other"), status, seconds)
            if status != 200 or scope["path"] not in _POLLED:
                method, path = scope["method"][:10], quote(scope["path"][:100])
                log.info("%s %s %d %s", method, path, status, _fields(entry, seconds))

    return recorded


def _fields(entry: Record, seconds: float) -> str:
    fields = [f"total={seconds:.2f}s"]
    if usage := entry.usage:
        fields.append(f"prompt_tokens={usage.prompt} cached_tokens={usage.cached} generated_tokens={usage.generated}")
        if entry.first_token_at is not None:
            first_s = entry.first_token_at - entry.arrived
            fields.append(f"first_token={first_s:.2f}s")
            if usage.generated > 1 and seconds > first_s:
                fields.append(f"tokens_per_s={(usage.generated - 1) / (seconds - first_s):.1f}")
    if entry.reason:
        fields.append(f"reason={entry.reason[:_LONGEST_REASON]!r}")
    return " ".join(fields)
