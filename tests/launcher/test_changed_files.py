"""Files that something else changes while a run uses them."""

import json
import os
import shutil
import signal
import sys
from itertools import count
from pathlib import Path

import pytest

from launcher import Engine
from launcher.batch.output import Output
from launcher.batch.resumable import Resumable
from launcher.engine.loop import Loop
from launcher.training.hybrid import Hybrid
from models import changes
from models.errors import UserError
from parallel.worker.executor import Executor
from tests.editing import Editable
from tests.running import GGUFRUN, run, torchrun, write_rows
from tests.serving import started

MODEL, OUT, JOURNAL = Path("m.gguf"), Path("out.jsonl"), Path("out.jsonl.resume")
BATCH = [f"model={MODEL}", "input=in.jsonl", f"output={OUT}", "engine.max_seqs=1", "engine.context=32", "threads=1"]
TRAIN = [f"model={MODEL}", "task=finetune", "input=in.jsonl", "output=run", "threads=1", "finetune.eval_split=0"]


def overwrite(path):
    data = path.read_bytes()
    with path.open("r+b") as file:
        file.seek(len(data) // 2)
        file.write(data[len(data) // 2 :][::-1])


def overwrite_and_set_the_time_back(path):
    before = path.stat()
    overwrite(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def replace(path):
    Path(shutil.copy(path, "new")).replace(path)


def cut(path):
    os.truncate(path, 0)


def harmless(path):
    path.chmod(0o640)
    os.link(path, f"{path}.link")
    path.read_bytes()


CHANGES = [overwrite, overwrite_and_set_the_time_back, replace, cut, Path.unlink]


@pytest.fixture(autouse=True)
def files(zoo, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(zoo.get("llama").path, MODEL)
    write_rows(Path("in.jsonl"), [{"prompt_ids": [5, 6, 7, 8, 9 + n]} for n in range(6)])


@pytest.fixture
def disturbed(ggufrun, monkeypatch):
    """Run a command, with `event` just before the fourth call of a method."""

    def run(event, *command, at=(Executor, "submit")):
        real, calls = getattr(*at), count(-3)
        with monkeypatch.context() as patch:
            patch.setattr(*at, lambda *arguments: (next(calls) or event(), real(*arguments))[1])
            return ggufrun(*command)

    return run


@pytest.fixture
def whole(ggufrun):
    assert ggufrun(*BATCH, "task=score", "output=whole.jsonl").status == 0
    return Path("whole.jsonl").read_text()


@pytest.mark.parametrize("change", CHANGES)
def test_no_row_from_a_changed_model_is_kept(ggufrun, disturbed, whole, zoo, change):
    disturbed(lambda: change(MODEL), *BATCH, "task=score").assert_refused(MODEL)
    assert OUT.read_text().splitlines() == whole.splitlines()[:3]
    shutil.copy(zoo.get("llama").path, MODEL)
    assert (ggufrun(*BATCH, "task=score").status, OUT.read_text()) == (0, whole)


def test_a_model_that_changes_just_before_a_resumed_run_loads_it(ggufrun, disturbed, monkeypatch):
    assert disturbed(lambda: signal.raise_signal(signal.SIGINT), *BATCH, "task=score").status == 130
    before, real = OUT.read_text(), Resumable.recover
    monkeypatch.setattr(Resumable, "recover", lambda *arguments: (real(*arguments), overwrite(MODEL)))
    done = ggufrun(*BATCH, "task=score")
    assert (done.status, OUT.read_text()) == (2, before) and "model= have changed" in done.err


def test_a_template_file_must_stay_the_same_too(ggufrun, whole):
    Path("own.jinja").write_text("{{ messages[0].content }}")
    ggufrun(*BATCH, "task=score", "output=whole.jsonl", "chat_template=own.jinja").assert_refused("chat_template=")


@pytest.mark.parametrize("change", CHANGES[:2])
def test_a_large_model_is_judged_by_its_time_and_by_samples(disturbed, monkeypatch, change):
    monkeypatch.setattr(changes, "_SMALL", 0)
    assert disturbed(lambda: harmless(MODEL), *BATCH, "task=score", "output=other.jsonl").status == 0
    disturbed(lambda: change(MODEL), *BATCH).assert_refused(MODEL, "overwritten")


@pytest.mark.parametrize("path", [OUT, JOURNAL])
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.sweep
def test_a_changed_output_stops_the_run(ggufrun, disturbed, whole, path, change):
    disturbed(lambda: change(path), *BATCH, "task=score").assert_refused(f"{path} was")
    if change not in CHANGES[:2]:
        assert (ggufrun(*BATCH, "task=score").status, OUT.read_text()) == (0, whole)


def test_an_output_that_does_not_resume_is_watched_too(disturbed):
    command = *BATCH[:3], "task=tokenize"
    disturbed(lambda: replace(OUT), *command, at=(Output, "put")).assert_refused(f"{OUT} was replaced")


def test_harmless_things_stop_nothing(disturbed, whole):
    def event():
        for path in (MODEL, OUT, JOURNAL, Path("in.jsonl")):
            harmless(path)
            path.touch()

    assert (disturbed(event, *BATCH, "task=score").status, OUT.read_text()) == (0, whole)


def test_any_part_and_a_draft_model(disturbed):
    Editable(MODEL).save(Path("set.gguf"), tensors_a_part=10)
    first, second, *_ = sorted(Path().glob("set-*.gguf"))
    disturbed(lambda: cut(MODEL), *BATCH, f"model={first}", f"engine.draft={MODEL}").assert_refused(MODEL)
    disturbed(lambda: overwrite(second), *BATCH, f"model={first}").assert_refused(second)


def test_an_engine_may_save_over_its_adapter_and_nothing_else_may():
    with Engine(MODEL, threads=1) as engine:
        engine.step("Hello world")
        engine.save("adapter")
    with Engine(MODEL, threads=1, lora="adapter") as engine:
        engine.step("Hello world")
        engine.save("adapter", overwrite=True)
        assert engine.score("Hello")[0]["perplexity"] > 1
        cut(Path("adapter/adapter_model.safetensors"))
        for _ in range(2):
            with pytest.raises(UserError, match=r"adapter_model\.safetensors was cut short"):
                engine.score("Hello")


def test_a_model_that_is_cut_and_put_back_within_a_step_still_counts(monkeypatch):
    def submit(*arguments, real=Executor.submit, data=MODEL.read_bytes()):  # noqa: B008
        cut(MODEL)
        real(*arguments)
        MODEL.write_bytes(data)

    monkeypatch.setattr(Executor, "submit", submit)
    with Engine(MODEL, threads=1) as engine, pytest.raises(UserError, match=r"m\.gguf was cut short"):
        engine.score("Hello")


def test_training_keeps_only_the_steps_before_the_change(ggufrun, disturbed, zoo):
    command = *TRAIN, "finetune.steps=5"
    done = disturbed(lambda: overwrite(MODEL), *command, at=(Hybrid, "step"))
    assert done.status == 2 and "m.gguf was overwritten" in done.err and len(done.rows) == 3
    shutil.copy(zoo.get("llama").path, MODEL)
    resumed, unbroken = ggufrun(*command), ggufrun(*command, "output=unbroken")
    assert [row["loss"] for row in done.rows + resumed.rows] == [row["loss"] for row in unbroken.rows]


@pytest.mark.parametrize(
    ("change", "name"), [(shutil.rmtree, "run"), (replace, "run/log.jsonl"), (cut, "run/checkpoint.safetensors")]
)
def test_a_changed_training_folder_stops_the_run(disturbed, change, name):
    command = *TRAIN, "finetune.steps=5", "finetune.checkpoint_every=1"
    done = disturbed(lambda: change(Path(name)), *command, at=(Hybrid, "step"))
    assert done.status == 2 and f"/{name}" in done.err and not Path("run/adapter.gguf").exists()


def test_chat_ends(disturbed, monkeypatch):
    with Path("in.jsonl").open() as lines:
        monkeypatch.setattr(sys, "stdin", lines)
        done = disturbed(lambda: cut(MODEL), f"model={MODEL}", "task=chat", "sampling.max_tokens=2", at=(Loop, "step"))
    assert done.status == 2 and done.err.count("m.gguf was cut short") == 1


@pytest.mark.slow
def test_an_idle_server_stops():
    with started(*GGUFRUN, f"model={MODEL}") as server:
        replace(MODEL)
        assert server.process.wait(60) == 2
        assert "m.gguf was replaced" in server.process.stderr.read()


@pytest.mark.slow
def test_a_worker_whose_own_copy_is_cut_short_names_it(tmp_path):
    """Rank 0's copy stays as it is, and so does the fingerprint that the ranks compared."""
    shutil.copy(MODEL, "m1.gguf")
    shutil.move(MODEL, "m0.gguf")
    Path("job.py").write_text(
        "import os, runpy, sys\n"
        "from parallel.worker.worker import Worker\n"
        "real, steps = Worker.run, iter(range(-3, 99))\n"
        "if os.environ['RANK'] == '1':\n"
        "    Worker.run = lambda *arguments: (next(steps) or os.truncate('m1.gguf', 0), real(*arguments))[1]\n"
        "sys.argv.append(f'model=m{os.environ[\"RANK\"]}.gguf')\n"
        "runpy.run_module('launcher', run_name='__main__')\n"
    )
    done = run(*torchrun(2), "job.py", *BATCH[1:], "task=score", "mapping.tp_size=2")
    [error] = [line for line in done.err.splitlines() if "ggufrun: error" in line]
    assert "Rank 1" in error and "m1.gguf was cut short" in error and "Bus error" not in done.err
    assert [json.loads(line)["id"] for line in OUT.read_text().splitlines()] == [0, 1, 2]


def test_a_bus_error_in_another_mapping_is_still_fatal():
    code = (
        "import mmap, os; from models.weights.mapped import map_file\n"
        "ours, file = map_file(open('in.jsonl', 'rb')), open('m.gguf', 'r+b')\n"
        "theirs = mmap.mmap(file.fileno(), 0); file.truncate(0); theirs[9000]"
    )
    assert run(sys.executable, "-c", code).status == -signal.SIGBUS
