"""The threads of a build without OpenMP."""

import subprocess
from pathlib import Path

import pytest

from models.ops.cpu.build import SOURCES


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    file = tmp_path_factory.mktemp("threads") / "cases"
    sources = [Path(__file__).with_name("threads_cases.c"), SOURCES / "threads.c"]
    subprocess.run(["cc", "-O2", "-D_GNU_SOURCE", "-pthread", "-I", SOURCES, *sources, "-o", file], check=True)
    return file


@pytest.mark.parametrize("case", ["sleep", "fork", "two callers"])
def test_every_thread_works_once_and_all_at_the_same_time(program, case):
    subprocess.run([program, case], check=True, timeout=60)
