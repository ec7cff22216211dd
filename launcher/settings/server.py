"""The group `server`."""

from dataclasses import dataclass

from launcher.settings.keys import key


@dataclass(frozen=True)
class Server:
    host: str = key("127.0.0.1", "the address that task=serve listens on", min_length=1)
    port: int = key(8000, "its port; 0 takes a free one", ge=0, le=65535)
