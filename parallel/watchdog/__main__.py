"""A sentry. Its standard input is a socket to its rank, on which the first line gives its orders."""

import json
import sys

from parallel.watchdog.hub import Hub
from parallel.watchdog.sentry import Orders
from parallel.watchdog.spoke import Spoke
from parallel.watchdog.wire import Meeting

if __name__ == "__main__" and (first := sys.stdin.buffer.raw.readline()):  # type: ignore[attr-defined]
    meeting, orders = json.loads(first)
    (Spoke if orders["rank"] else Hub)(Meeting(**meeting), Orders(**orders)).run()
