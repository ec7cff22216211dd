"""A sentry. Its standard input is a socket to its rank, on which the first line gives its orders."""

import io
import json

from parallel.watchdog.hub import Hub
from parallel.watchdog.sentry import Orders
from parallel.watchdog.spoke import Spoke
from parallel.watchdog.wire import Meeting

if __name__ == "__main__":
    meeting, orders = json.loads(io.FileIO(0, closefd=False).readline())  # unbuffered, to leave the later lines
    (Spoke if orders["rank"] else Hub)(Meeting(**meeting), Orders(**orders)).run()
