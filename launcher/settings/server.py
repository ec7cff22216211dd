"""The group `server`."""

from dataclasses import dataclass

from launcher.settings.engine import Sampling
from launcher.settings.keys import key

NO_LIMIT = 1 << 30


@dataclass(frozen=True)
class Server:
    host: str = key("127.0.0.1", "the address that task=serve listens on", min_length=1)
    port: int = key(8000, "its port; 0 takes a free one", ge=0, le=65535)
    max_queue: int = key(256, "sequences that may wait beyond engine.max_seqs; more get a 429", ge=0)


def default_sampling(task: str) -> Sampling:
    """A server's clients expect OpenAI's defaults."""
    return Sampling(max_tokens=NO_LIMIT, temperature=1.0) if task == "serve" else Sampling()
