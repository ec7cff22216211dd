"""The group `server`."""

import re
from dataclasses import dataclass
from typing import Any

from pydantic import field_validator

from launcher.settings.engine import Sampling
from launcher.settings.keys import Form, key
from models.errors import UserError

NO_LIMIT = 1 << 30


@dataclass(frozen=True)
class Server:
    host: str = key("127.0.0.1", "the address that task=serve listens on", min_length=1)
    port: int = key(8000, "its port; 0 takes a free one", ge=0, le=65535)
    max_queue: int = key(256, "sequences that may wait beyond engine.max_seqs; more get a 429", ge=0)
    cors: list[str] = key(
        [], "origins whose web pages may call the server, such as http://localhost:3000, or '*'", Form.TEXTS
    )

    @field_validator("cors", mode="before")
    @classmethod
    def _as_browsers_send_them(cls, origins: Any) -> Any:
        origins = [origins] if isinstance(origins, str) else origins
        return list(map(_origin, origins)) if isinstance(origins, list) else origins


def _origin(given: Any) -> str:
    origin = str(given).strip().lower().removesuffix("/")
    if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/*,?#\s]+", origin):
        raise UserError(f"server.cors has {given!r}, which is no origin. Write it as http://HOST:PORT, or '*' for all.")
    return re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", origin)


def default_sampling(task: str) -> Sampling:
    """A server's clients expect OpenAI's defaults."""
    return Sampling(max_tokens=NO_LIMIT, temperature=1.0) if task == "serve" else Sampling()
