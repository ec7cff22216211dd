import sys
from pathlib import Path

import pytest

from launcher import Engine
from models.ops.cpu import all_reduce
from tests.running import run
from tests.zoo import EXACT_TOLERANCE, TEXT


def test_cpu_ranks_sum_and_gather_on_any_hosts_and_leave_no_file(tmp_path):
    done = run(sys.executable, Path(__file__).with_name("collective_ranks.py"), tmp_path)
    assert done.status == 0, done.err
    assert not list(tmp_path.glob("ggufrun-*"))


@pytest.mark.slow
def test_a_worker_that_cannot_share_memory_is_told_of_and_changes_no_result(zoo, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(all_reduce, "_FOLDER", tmp_path)  # where the worker does not look
    specimen = zoo.get("llama")
    with Engine(specimen.path, mapping={"tp_size": 2}, device="cpu", threads=1, dtype="float32") as engine:
        [row] = engine.score({"prompt_ids": TEXT})
    assert row["logprobs"] == pytest.approx(specimen.logprobs, abs=EXACT_TOLERANCE)
    assert caplog.text.count("talk through gloo") == 1
