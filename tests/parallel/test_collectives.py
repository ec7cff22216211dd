import sys
from pathlib import Path

from tests.running import run


def test_cpu_ranks_sum_and_gather_on_any_hosts_and_leave_no_file(tmp_path):
    done = run(sys.executable, Path(__file__).with_name("collective_ranks.py"), tmp_path)
    assert done.status == 0, done.err
    assert done.err.count("talk through gloo") == 1
    assert not list(tmp_path.glob("ggufrun-*"))
