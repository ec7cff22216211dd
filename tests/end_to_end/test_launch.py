"""The processes of a job: how they start, fail and end."""

import json
import signal
import socket
import subprocess
import sys
import time

import psutil
import pytest

from tests.marks import slow
from tests.running import GGUFRUN, run, torchrun, write_rows

HOST = socket.gethostname()


def test_ggufrun_starts_its_own_ranks_beside_folders_with_our_names(zoo, tmp_path):
    (tmp_path / "models.py").write_text("raise SystemExit('the wrong models')")
    for name in ("conf", "parallel"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "__init__.py").write_text("raise SystemExit('the wrong package')")
    write_rows(tmp_path / "in.jsonl", [{"prompt": "Hello"}, {"prompt_ids": [999]}])
    arguments = [f"model={zoo.get('llama').path}", "input=in.jsonl", "sampling.max_tokens=4", "report=r.json"]
    done = run(*GGUFRUN, *arguments, "mapping.pp_size=2", cwd=tmp_path)
    assert done.status == 1 and len(done.rows[0]["token_ids"]) == 4
    told = [line.split(":")[0] for line in done.err.splitlines() if ":" in line]
    assert told == ["2 ranks on cpu", "Row 1"]
    assert [rank["layers"] for rank in json.loads((tmp_path / "r.json").read_text())["ranks"]] in (
        [[0], [1, 2]],
        [[0, 1], [2]],
    )


@pytest.mark.slow
def test_a_mistake_found_after_the_ranks_started_gives_one_message(zoo):
    done = run(*GGUFRUN, f"model={zoo.get('llama').path}", "mapping.tp_size=2", "engine.context=4", "prompt=Hello")
    done.assert_refused("too many for the context")


@pytest.mark.parametrize(
    ("mistake", "named"),
    [
        slow("mapping.pp_sise=2", "Unknown key"),
        ("mapping.pp_size=3", "world size is 2"),
        slow("device=cuda", "needs a GPU"),
    ],
)
def test_under_torchrun_a_mistake_is_told_once_and_every_rank_exits_with_2(zoo, mistake, named):
    done = run(*torchrun(2), "-m", "launcher", f"model={zoo.get('llama').path}", "prompt=a", mistake)
    ours = [line for line in done.err.splitlines() if line.startswith("ggufrun: error:")]
    assert done.status and len(ours) == 1 and named in ours[0]
    assert done.err.count("exitcode  : 2 ") == 2 and "[rank" not in done.err, done.err


@pytest.mark.slow
def test_multirun_under_torchrun_changes_the_mapping_on_the_same_ranks(zoo):
    arguments = [f"model={zoo.get('llama').path}", "task=score", "prompt=a", "dtype=float32", "mapping.pp_size=1,2"]
    done = run(*torchrun(2), "-m", "launcher", "--multirun", *arguments, cwd=zoo.folder)
    assert done.status == 0 and "pp_size=1 tp_size=2" in done.err and "pp_size=2 tp_size=1" in done.err
    assert done.rows[0]["logprobs"] == pytest.approx(done.rows[1]["logprobs"], abs=1e-4)


@pytest.mark.parametrize(
    ("victim", "number", "status", "told"),
    [
        slow("rank 0", signal.SIGINT, 130, ""),
        slow("rank 0", signal.SIGKILL, -9, f"Rank 0 on {HOST} was killed"),
        ("rank 1", signal.SIGKILL, 1, f"Rank 1 on {HOST} was killed"),
        slow("agent", signal.SIGSTOP, 1, "has lost torchrun's agent"),
    ],
)
def test_no_process_outlives_a_job_and_none_listens_beyond_loopback(zoo, tmp_path, victim, number, status, told):
    source = write_rows(tmp_path / "in.jsonl", [{"prompt": "Hello"}] * 20000)
    arguments = [f"model={zoo.get('llama').path}", f"input={source}", "mapping.pp_size=2", "sampling.max_tokens=50"]
    with psutil.Popen([*GGUFRUN, *arguments], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as job:
        try:
            assert "token_ids" in job.stdout.readline()
            processes = [job, *job.children(recursive=True)]
            sockets = [each for process in processes for each in process.net_connections()]
            assert {each.laddr.ip for each in sockets} == {"127.0.0.1"}
            [worker] = [process for process in processes if "worker" in process.cmdline()]
            if number == signal.SIGINT:  # which must get through to a rank 0 that waits for another
                worker.suspend()
                time.sleep(0.5)
            {"rank 0": job, "rank 1": worker, "agent": worker.parent()}[victim].send_signal(number)
            _, err = job.communicate(timeout=60)  # returns once every process has closed its standard error
        finally:
            if job.poll() is None:
                job.kill()
    assert job.returncode == status and told in err and "Traceback" not in err, err
    assert err.count("ggufrun: error:") == bool(told), err


@pytest.mark.slow
def test_a_script_that_forgets_to_close_its_engine_still_ends(zoo):
    script = f"""
from launcher import Engine
engine = Engine({str(zoo.get("llama").path)!r}, mapping={{"pp_size": 2}})
print(len(engine.generate("Hello", max_tokens=3, ignore_eos=True)[0]["token_ids"]))
"""
    done = run(sys.executable, "-c", script)
    assert (done.status, done.out, done.err) == (0, "3\n", "")


@pytest.mark.slow
def test_when_another_rank_dies_a_busy_engine_raises_and_one_stuck_on_its_card_ends(zoo):
    script = f"""
import time, psutil
from launcher import Engine
from parallel.worker.worker import Worker
for pause_s in (0.1, 1000):
    with Engine({str(zoo.get("llama").path)!r}, threads=1, mapping={{"tp_size": 2}}) as engine:
        [worker] = [child for child in psutil.Process().children(recursive=True) if "worker" in child.cmdline()]
        Worker.run = lambda *_: worker.kill() or [time.sleep(pause_s) for _ in range(10000)]
        try:
            engine.generate("Hello")
        except Exception as error:
            print(error, flush=True)
"""
    done = run(sys.executable, "-c", script)
    told = f"Rank 1 on {HOST} was killed"
    assert done.status == 1 and done.out.count(told) == done.err.count(told) == 1 and "Traceback" not in done.err, done
