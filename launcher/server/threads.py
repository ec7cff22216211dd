"""Threads for a request's work. Slow work has its own, so that quick work never queues behind it."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")

_LARGE_BODY_BYTES = 256 << 10


class Lane:
    """A thread pool that the event loop can await."""

    def __init__(self, name: str, threads: int) -> None:
        self._pool = ThreadPoolExecutor(threads, name)

    async def run(self, work: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.wrap_future(self._pool.submit(work, *arguments))


QUICK, LARGE, GRAMMARS = Lane("quick", 8), Lane("large", 2), Lane("grammars", 2)


def lane_for(body_bytes: int) -> Lane:
    return LARGE if body_bytes > _LARGE_BODY_BYTES else QUICK
