import io
import os
import signal
import sys

import pytest

from launcher import Engine
from launcher.engine.loop import Loop


@pytest.fixture
def chat(ggufrun, zoo, monkeypatch):
    def run(typed, *settings):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(typed.encode())))
        return ggufrun("task=chat", f"model={zoo.get('llama').path}", "threads=1", "sampling.max_tokens=6", *settings)

    return run


def test_each_answer_follows_from_the_conversation(chat, zoo):
    def answer(*said):
        messages = [{"role": role, "content": content} for role, content in said]
        return engine.generate({"messages": messages}, max_tokens=6)[0]["text"]

    with Engine(zoo.get("llama").path, threads=1) as engine:
        first = answer(("user", "Hello"))
        second = answer(("user", "Hello"), ("assistant", first), ("user", "and"))
        third = answer(("system", "Be brief."), ("user", "and"))
    done = chat("\ufeffand\r\n\n/clear\n/system Be brief.\n/oops\nand\n/exit\nunread\n", "prompt=Hello")
    assert (done.status, done.out) == (0, f"{first}\n{second}\n{third}\n")
    assert done.err.count("tokens/s") == 3 and "/oops is not a command" in done.err


def test_a_full_context_forgets_the_oldest_turns(chat):
    done = chat(f"Hello\n{'x' * 99}\n" + "Hello\n" * 3, "engine.context=48")
    assert done.status == 1 and done.err.count("tokens/s") == 4
    assert done.err.count("too many for the context") == 1 and "forgotten" in done.err


def test_ctrl_c_stops_only_the_answer(chat, monkeypatch):
    step = Loop.step

    def interrupted_step(loop):
        monkeypatch.setattr(Loop, "step", step)
        os.kill(os.getpid(), signal.SIGINT)
        return step(loop)

    monkeypatch.setattr(Loop, "step", interrupted_step)
    done = chat("Hello\nand\n", "sampling.ignore_eos=true")
    stopped, whole = done.err.splitlines()
    assert done.status == 0 and "; stopped" in stopped and whole.startswith("[6 tokens")
