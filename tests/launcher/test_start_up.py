"""A start does no work that its task has no use for. benchmarks/start_up.py has the times."""

import sys

import psutil

from tests.running import run

PROGRAM = """
import atexit, sys
from launcher.cli import main
atexit.register(lambda: print(*sys.modules, file=sys.stderr))
main()
"""
FOR_OTHER_TASKS = {
    *("transformers", "huggingface_hub", "llguidance", "rich", "prompt_toolkit", "fastapi", "submitit", "jinja2"),
    *("sympy", "triton", "torch._dynamo", "torch._inductor", "torch.distributed.run"),
}


def imported(*arguments):
    done = run(sys.executable, "-c", PROGRAM, *arguments)
    assert done.status == 0 and done.out, done
    return set(done.err.split())


def test_help_imports_no_numerical_library():
    modules = imported("--help")
    assert "launcher.usage" in modules and not modules & {"torch", "numpy", "gguf", "tokenizers", *FOR_OTHER_TASKS}


def test_generating_imports_nothing_that_is_for_other_tasks(zoo):
    modules = imported(f"model={zoo.get('llama').path}", "prompt=Hello", "sampling.max_tokens=2", "threads=1")
    assert "torch" in modules and not modules & FOR_OTHER_TASKS


def test_a_mistake_ends_the_agent_that_was_started_ahead(ggufrun):
    before = set(psutil.Process().children())
    ggufrun("model=absent.gguf", "prompt=a", "mapping.pp_size=2").assert_refused("absent.gguf")
    assert set(psutil.Process().children()) <= before
