"""Starting a server for a benchmark."""

import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import httpx

GGUFRUN = [sys.executable, "-m", "launcher", "task=serve", "server.port=PORT"]


@contextmanager
def serving(command: list[object], log: int | None = None) -> Iterator[tuple[str, int]]:
    """Gives the address and the process id, once /health is good. PORT in `command` becomes a free one."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url, arguments = f"http://127.0.0.1:{port}", [str(a) for a in command]
    arguments = [a.removesuffix("PORT") + str(port) if a.endswith("PORT") else a for a in arguments]
    with subprocess.Popen(arguments, stdout=log, stderr=log) as process:
        try:
            while not _is_up(url):
                if process.poll() is not None:
                    sys.exit(f"{arguments[0]} ended with status {process.returncode}.")
                time.sleep(0.5)
            yield url, process.pid
        finally:
            process.terminate()


def _is_up(url: str) -> bool:
    with suppress(httpx.TransportError):
        return httpx.get(f"{url}/health", trust_env=False).is_success
    return False
