"""A rank's side of the watchdog: it starts the sentry, and acts on its verdict whatever the rank is doing."""

import ctypes
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, ClassVar

import psutil

from models.errors import RankLost, UserError
from parallel.place import Place
from parallel.watchdog import alarm
from parallel.watchdog.sentry import FROZEN_S, SILENT_S, SUSPENDING, Orders, name, tell_user
from parallel.watchdog.wire import Line, Meeting

# Slurm and terminals send these to every process of a job. They are for rank 0, and the others end when it does.
FOR_RANK_0 = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2}
_UNWIND_S = 3  # after the verdict, for a rank to notice it by itself
_LAST_S = 8  # after the verdict, for rank 0 to be done
_TIDY_S = 20  # after a job that went well, for a worker to exit as Python does
_ANSWER_S = 5  # after an error in a call, for the other ranks to finish that call
_LOOK_S = 2  # between two looks at a helper
ROOT = Path(__file__).resolve().parent.parent.parent


def start_helper(module: str, *arguments: str, blocked: set[signal.Signals], **options: Any) -> subprocess.Popen[bytes]:
    """A process that imports these very packages, none from the working folder, and is not taken for a rank."""
    env = {key: value for key, value in os.environ.items() if key not in ("RANK", "LOCAL_RANK", "SLURM_PROCID")}
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), env.get("PYTHONPATH")]))
    env |= {"PYTHONSAFEPATH": "1", **options.pop("env", {})}
    before = signal.pthread_sigmask(signal.SIG_BLOCK, blocked)  # inherited, so it holds from the first instruction
    try:
        command = [sys.executable, "-m", module, *arguments]
        return subprocess.Popen(command, stdout=subprocess.DEVNULL, env=env, **options)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _is_running(helper: subprocess.Popen[bytes]) -> bool:
    with suppress(psutil.NoSuchProcess):
        return helper.poll() is None and psutil.Process(helper.pid).status() != psutil.STATUS_STOPPED
    return False


class Guard:
    """A rank's handle on its sentry. The verdict is the job's exit status, with a message if a rank failed."""

    # Set by the command line. Otherwise rank 0 is someone's program, which is ended only if nothing can be raised.
    owns_process: ClassVar[bool] = False
    current: ClassVar["Guard | None"] = None

    def __init__(
        self, place: Place, meeting: Meeting, patience_s: float, versions: dict[str, str], attached: bool = False
    ) -> None:
        self.place, self.meeting, self.address = place, meeting, "127.0.0.1"
        self.status: int | None = None  # once the job is over
        self._host, self._message = socket.gethostname(), ""
        self._attached = attached
        self._store: tuple[int, str] | None = None
        self._changed, self._closed = threading.Condition(), threading.Event()
        self._waiter: int | None = None  # the thread that is in an exchange
        self._noticed = self._finishing = False
        self._timer = threading.Timer(0, int)
        self.disconnect: Callable[[], None] = lambda: None  # from the other ranks, which ends their waits

        may_kill = self.owns_process or place.rank > 0 or not attached
        orders = Orders(place.rank, place.size, self._host, os.getpid(), versions, patience_s, may_kill, attached)
        ours, theirs = socket.socketpair()
        self._line = Line(ours)
        self._line.send(asdict(meeting), asdict(orders))
        with theirs:
            blocked = FOR_RANK_0 | SUSPENDING | {signal.SIGQUIT}
            self._sentry = start_helper("parallel.watchdog", blocked=blocked, stdin=theirs)
        threading.Thread(target=self._listen, name="watchdog", daemon=True).start()
        self.watch(self._sentry, self._sentry.kill)  # which closes its line
        Guard.current = self

    def name(self) -> str:
        return name(self.place.rank, self._host)

    def arrived(self, timeout_s: float | None = None) -> bool:
        """Wait until every rank has started. From then on `place` is final."""
        self._wait_for(lambda: bool(self.place.hosts), timeout_s)
        self.check()
        return bool(self.place.hosts)

    def leave_signals_to_rank_0(self) -> None:
        for number in (signal.SIGUSR1, signal.SIGUSR2):
            signal.signal(number, signal.SIG_IGN)
        self._wait_for(lambda: bool(self.place.hosts))  # until then, there may be no rank 0 to end this one
        for number in FOR_RANK_0:
            signal.signal(number, signal.SIG_IGN)

    def watch(self, helper: subprocess.Popen[bytes], lost: Callable[[], None]) -> None:
        """Calls `lost` once a process that is no rank, and so has no sentry, has been dead or stopped for long."""

        def look() -> None:
            halted_s = 0
            while not self._closed.wait(_LOOK_S) and self.status is None:
                halted_s = 0 if _is_running(helper) else halted_s + _LOOK_S
                if halted_s >= FROZEN_S:
                    return lost()

        threading.Thread(target=look, name="watchdog", daemon=True).start()

    def set_patience(self, patience_s: float) -> None:
        self._line.send("patience", patience_s)

    def meet(self, port: int) -> tuple[int, str]:
        """Wait, in a way that can be interrupted, until every rank can join at once. Gives rank 0's `port` and host."""
        self._line.send("ready", port)
        self._wait_for(lambda: self._store is not None)
        self.check()
        assert self._store is not None
        return self._store

    def check(self) -> None:
        if self.status is not None:
            self._noticed |= threading.current_thread() is threading.main_thread()
            raise (UserError if self.status == 2 else RankLost)(self._message or "The other ranks have been ended.")

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Around a wait for other ranks. Whatever a lost rank makes of one, it raises the verdict."""
        self.check()
        try:
            try:
                self._waiter = threading.get_ident()
                yield
            finally:
                with self._changed:
                    self._waiter = None
        except RankLost as error:
            self.explain(error)
            self.check()
        except Exception:
            self.check()
            raise

    def explain(self, error: RankLost) -> None:
        """Whoever notices a broken link first is seldom the cause, so the sentries have the first word."""
        if not self._wait_for(bool, SILENT_S + 2):
            self.fail(1, f"{self.name()}: {error}")

    def fail(self, status: int, message: str) -> None:
        self._conclude("fault", status, message[:4000])

    def fail_unless_answered(self, message: str) -> None:
        """This rank's part of a call has failed, and the others may be waiting for it in a collective."""
        self._timer = threading.Timer(_ANSWER_S, self.fail, [2, f"{self.name()}: {message}"])
        self._timer.daemon = True
        self._timer.start()

    def answered(self) -> None:
        self._timer.cancel()

    def finish(self, status: int) -> None:
        """Leave the job. From rank 0, the others exit with `status`, unless a fault came first."""
        if self._finishing:
            return
        self._finishing = True
        if self.place.rank == 0:
            if self.owns_process and not self._attached and status < 128:
                self._wait_for(lambda: bool(self.place.hosts))  # or those that are yet to start would wait for it
            self._conclude("end", status)
        self.disconnect()
        self._close()

    def abort(self) -> None:
        """End this process now, with the verdict."""
        if self.place.rank == 0 and self._message and not self._finishing:
            tell_user(self._message)
        self._exit()

    def interrupt(self, status: int) -> None:
        """A signal's handler cannot run while the main thread waits for other ranks. Ending them ends the wait."""
        if self._waiter == threading.main_thread().ident:
            self._conclude("end", status)
            if not self._closed.wait(_LAST_S) and self._waiter:
                self._exit()

    def _close(self) -> None:
        self._closed.set()
        self.answered()
        self._line.send("bye")
        with suppress(subprocess.TimeoutExpired):
            self._sentry.wait(_UNWIND_S)
        self._sentry.kill()
        self._sentry.wait()
        Guard.current = None

    def _conclude(self, *verdict: Any) -> None:
        self._line.send(*verdict)
        if not self._wait_for(bool, _ANSWER_S):
            self._note(*verdict)

    def _wait_for(self, condition: Callable[[], bool], timeout_s: float | None = None) -> bool:
        """Waits for the condition or for the verdict, whichever comes first. With `bool`, only for the verdict."""
        with self._changed:
            return self._changed.wait_for(lambda: condition() or self.status is not None, timeout_s)

    def _note(self, verb: str, *values: Any) -> None:
        with self._changed:
            if verb == "roll":
                self.place, self.address = replace(self.place, rank=values[0], hosts=tuple(values[1])), values[2]
            elif verb == "meet":
                self._store = values[0], values[1] if values[1:] else "127.0.0.1"
            elif self.status is None:
                if verb == "fault":
                    self._message = values[1]
                    alarm.sound(self._message)
                self.status = values[0]
            self._changed.notify_all()

    def _listen(self) -> None:
        with self._line.socket:
            while self._line.open and self.status is None:
                for message in self._line.read():
                    self._note(*message)
            if not self._closed.is_set():
                self._note("fault", 1, f"{self.name()} has lost its watchdog process.")
                self._enforce()
            self._closed.wait()
            self._sentry.wait()

    def _enforce(self) -> None:
        if self.place.rank > 0:
            if not self._closed.wait(_UNWIND_S if self.status else _TIDY_S):
                self._exit()
        elif self._message and not self._closed.wait(_UNWIND_S):
            with self._changed:
                if waiter := self._waiter:  # it may be in a long load or step of its own
                    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(waiter), ctypes.py_object(RankLost))
            main = threading.main_thread().ident or 0
            if self.owns_process and waiter != main and not (self._noticed or self._finishing):
                signal.pthread_kill(main, signal.SIGTERM)
            # Nothing can be raised into a wait for a GPU, or for a host that is cut off.
            if not self._closed.wait(_LAST_S - _UNWIND_S) and (self.owns_process or self._waiter):
                self.abort()

    def _exit(self) -> None:
        self._close()
        os._exit(self.status or 0)
