"""task=finetune and task=rollout, from the command line."""

import json
import os
import random
import signal
import sys
from pathlib import Path
from statistics import fmean

import pytest

from launcher import preemption
from launcher.tasks.rollout import advantages_of
from parallel.training import checkpoint
from tests.running import run, write_rows

KILLED_WHILE_SAVING = """
import os, signal
from launcher import cli
from models import disk
from parallel.training import checkpoint

def commit(partial, path, commit=disk.commit):
    if path.name == "checkpoint.safetensors" and checkpoint.read_notes(partial)["steps"] == 6:
        os.kill(os.getpid(), signal.SIGKILL)
    commit(partial, path)

disk.commit = commit
cli.main()
"""
REWARDS = """
def lower_case(row, answer):
    return sum(row["from"] <= character <= "z" for character in answer)

calls = []

def fails_late(row, answer):
    calls.append(answer)
    print(answer)
    return 1 / (len(calls) < 20)

def forgets(row, answer):
    pass
"""


@pytest.fixture
def finetune(zoo, tmp_path):
    pick = random.Random(0)
    texts = [" ".join(pick.choices(["the", "and", "of", "is", "France"], k=pick.randint(2, 9))) for _ in range(14)]
    write_rows(tmp_path / "rows.jsonl", [{"text": text} for text in texts])
    settings = ["batch_size=5", "eval_split=0.15", "eval_every=4", "checkpoint_every=2", "learning_rate=0.005"]
    model = [f"model={zoo.get('llama').path}", "threads=1", "dtype=float32"]
    return ["task=finetune", *model, "input=rows.jsonl", *(f"finetune.{setting}" for setting in settings)]


@pytest.fixture
def rollout(zoo, tmp_path):
    (tmp_path / "rewards.py").write_text(REWARDS)
    write_rows(tmp_path / "prompts.jsonl", [{"prompt": text, "from": "a"} for text in ("Hello", "the", " world")])
    settings = ["sampling.max_tokens=6", "finetune.learning_rate=0.01", "finetune.batch_size=2", "threads=1"]
    return ["task=rollout", f"model={zoo.get('llama').path}", "dtype=float32", "input=prompts.jsonl", *settings]


def logged(folder):
    return [json.loads(line) for line in Path(folder, "log.jsonl").read_text().splitlines()]


def curve(rows):
    return [row[name] for row in rows for name in ("step", "loss", "eval_loss", "reward", "grad_norm") if name in row]


@pytest.mark.slow
def test_a_run_that_is_killed_carries_on_along_its_curve_on_another_mapping(ggufrun, finetune, tmp_path):
    whole = ggufrun(*finetune, "finetune.steps=12", "output=whole")
    assert whole.status == 0 and whole.rows == logged("whole") and len(whole.rows) == 12
    assert whole.rows[11]["eval_loss"] < whole.rows[7]["eval_loss"] < whole.rows[3]["eval_loss"]

    command = [*finetune, "finetune.steps=12", "output=killed"]
    killed = run(sys.executable, "-c", KILLED_WHILE_SAVING, *command)
    assert killed.status == -signal.SIGKILL and len(killed.rows) == 6, killed.err
    rest = ggufrun(*command, "mapping.pp_size=2", "finetune.micro_batch_tokens=9")
    assert rest.status == 0 and rest.rows[0]["step"] == 5 and "Carrying on" in rest.err
    assert curve(logged("killed")) == pytest.approx(curve(whole.rows), rel=1e-3)


def test_a_folder_is_replaced_only_when_asked(ggufrun, finetune, tmp_path):
    command = [*finetune, "output=out", "finetune.schedule=constant"]
    assert len(ggufrun(*command, "report=report.json", "trace=trace.json").rows) == 3  # an epoch of 12 rows
    assert "compute" in (tmp_path / "trace.json").read_text()
    (tmp_path / "out/adapter_config.json").write_text("edited")
    before = {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir()}
    assert set(before) == {
        *("adapter_config.json", "adapter_model.safetensors", "adapter.gguf", "checkpoint.safetensors", "log.jsonl")
    }
    assert "had finished" in ggufrun(*command).err
    ggufrun(*command, "finetune.rank=2").assert_refused("another finetune.rank", "overwrite=true")
    write_rows(tmp_path / "other.jsonl", [{"text": "the"}])
    ggufrun(*command, "input=other.jsonl").assert_refused("another input")
    assert before == {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir()}

    assert [row["step"] for row in ggufrun(*command, "finetune.steps=4").rows] == [4]
    assert [row["step"] for row in ggufrun(*command, "finetune.steps=1", "overwrite=true").rows] == [1]
    assert len(logged("out")) == 1
    (tmp_path / "out/checkpoint.safetensors").unlink()
    ggufrun(*command).assert_refused("already has adapter_model.safetensors")


def test_a_run_does_not_carry_on_without_the_metadata_that_it_began_with(ggufrun, finetune):
    assert ggufrun(*finetune, "output=out", "finetune.steps=1", "metadata.llama.rope.freq_base=500.0").status == 0
    ggufrun(*finetune, "output=out", "finetune.steps=2").assert_refused("another metadata.llama.rope.freq_base")


def test_only_a_log_of_ours_is_replaced(ggufrun, finetune, tmp_path):
    (tmp_path / "out").mkdir()
    write_rows(tmp_path / "out/log.jsonl", [{"step": 1, "loss": 2.5}])
    ggufrun(*finetune, "output=out").assert_refused("already has log.jsonl")
    assert logged("out") == [{"step": 1, "loss": 2.5}]
    write_rows(tmp_path / "out/log.jsonl", ggufrun(*finetune, "output=other", "finetune.steps=1").rows)
    assert ggufrun(*finetune, "output=out", "finetune.steps=1").rows == logged("out")


def test_a_checkpoint_that_cannot_be_used_is_refused(ggufrun, finetune, tmp_path, monkeypatch):
    command = [*finetune, "output=out", "finetune.steps=1"]
    with monkeypatch.context() as patch:
        patch.setattr(checkpoint, "VERSION", 99)
        assert ggufrun(*command).status == 0
    ggufrun(*command).assert_refused("version 99")
    (tmp_path / "out/checkpoint.safetensors").write_bytes(b"half a file")
    ggufrun(*command).assert_refused("checkpoint.safetensors is damaged")


def test_a_warning_of_pre_emption_leaves_a_checkpoint(ggufrun, finetune, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(preemption, "listen", preemption.request)
        stopped = ggufrun(*finetune, "output=out")
    assert stopped.status == os.EX_TEMPFAIL and len(stopped.rows) == 1
    assert [row["step"] for row in ggufrun(*finetune, "output=out").rows] == [2, 3]


@pytest.mark.parametrize(
    ("lines", "named"),
    [('{"text": "a"}\n{"text": ', "Line 2"), ('{"text": "a b"}\n{"txt": "a"}', "Row 2"), ('{"text": ""}', "no token")],
)
def test_bad_rows_are_refused_before_any_step(ggufrun, finetune, tmp_path, lines, named):
    (tmp_path / "rows.jsonl").write_text(lines)
    ggufrun(*finetune, "output=out").assert_refused(named)


def test_rollouts_raise_the_reward_and_resume_with_the_same_samples(ggufrun, rollout):
    command = [*rollout, "rollout.reward=rewards.py:lower_case", "finetune.schedule=constant"]
    rows = ggufrun(*command, "output=whole", "finetune.steps=12").rows
    assert fmean(row["reward"] for row in rows[-4:]) > 1.5 * fmean(row["reward"] for row in rows[:4])
    assert rows[0]["kl"] == 0 < rows[-1]["kl"] and all(row["generate_s"] and row["switch_s"] for row in rows)
    for steps in (2, 4):
        ggufrun(*command, "output=halves", f"finetune.steps={steps}")
    assert curve(logged("halves")) == pytest.approx(curve(rows[:4]), rel=1e-4)


def test_a_reward_that_fails_is_named_and_loses_no_step(ggufrun, rollout, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    ggufrun(*rollout, "output=out").assert_refused("rollout.reward=")
    done = ggufrun(*rollout, "output=out", "finetune.steps=5", "rollout.reward=rewards.py:fails_late")
    assert done.status == 2 and "ZeroDivisionError" in done.err and "Traceback" not in done.err
    assert "(line 10 of " in done.err
    ggufrun(*rollout, "output=other", "rollout.reward=~/rewards.py:forgets").assert_refused("it gave None")
    ggufrun(*rollout, f"output={'o' * 300}", "rollout.reward=rewards.py:forgets").assert_refused("Cannot write")
    assert checkpoint.read_notes(tmp_path / "out/checkpoint.safetensors")["steps"] == len(done.rows) == 1


def test_advantages_are_relative_to_the_group():
    assert advantages_of([1, 2, 3, 7, 7, 7], 3) == pytest.approx([-1, 0, 1, 0, 0, 0], abs=1e-3)
