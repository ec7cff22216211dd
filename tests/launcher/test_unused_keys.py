"""A key that is set and has no effect."""

import logging
import shlex
from dataclasses import asdict
from pathlib import Path

import pytest

from launcher import Engine, UserError
from launcher.engine.draft_model import draft_config
from launcher.settings import Config, leaves, validate
from launcher.settings.unused import ENGINE, check_unused, unused_keys


def checked(task, /, **values):
    check_unused(validate(Config, values if task == ENGINE else {"task": task, **values}), task)


@pytest.fixture
def started(ggufrun, monkeypatch):
    """The command line, up to where a task would start."""
    monkeypatch.setattr("launcher.cli._run_task", lambda config: 0)
    return ggufrun


@pytest.mark.parametrize(
    ("task", "values", "named"),
    [
        ("generate", {"server": {"port": 9}}, "server.port=.*task=serve"),
        ("generate", {"finetune": {"steps": 9}}, "finetune.steps"),
        ("generate", {"convert": {"type": "F16"}}, "task=convert"),
        ("generate", {"cluster": "2xh100", "sbatch": "job"}, "cluster=, sbatch=.*task=plan"),
        ("score", {"sampling": {"temperature": 0.5}}, "sampling.temperature"),
        ("tokenize", {"lora": "a"}, "lora"),
        ("tokenize", {"engine": {"context": 8}}, "engine.context"),
        ("tokenize", {"report": "r", "trace": "t"}, "report=, trace="),
        ("chat", {"input": "a"}, "input"),
        ("chat", {"chat_template": False}, "chat_template"),
        ("serve", {"prompt": ""}, "prompt"),
        ("plan", {"convert": {"type": "F16"}}, "convert.type"),
        ("bench", {"engine": {"draft": "ngram"}}, "engine.draft"),
        ("bench", {"sampling": {"max_tokens": 5}}, "sampling.max_tokens"),
        ("convert", {"metadata": {"a": 1}}, "metadata"),
        ("convert", {"chat_template": "t.jinja"}, "chat_template"),
        ("convert", {"dtype": "float16"}, "Use convert.type"),
        ("verify", {"trace": "t"}, "trace"),
        ("finetune", {"rollout": {"kl": 0.5}}, "task=rollout"),
        ("rollout", {"prompt": "a"}, "prompt"),
        (ENGINE, {"trace": "t"}, "trace"),
        (ENGINE, {"task": "score"}, "task"),
    ],
    ids=str,
)
def test_one_that_could_mislead_is_refused(task, values, named):
    with pytest.raises(UserError, match=named):
        checked(task, **values)


@pytest.mark.parametrize(
    ("task", "values", "warned"),
    [
        ("convert", {"mapping": {"tp_size": 2}, "device": "cuda"}, "device=, mapping.tp_size="),
        ("convert", {"threads": 1, "device": "cpu", "lora": "a"}, None),
        ("score", {"engine": {"draft": "ngram"}}, "engine.draft="),
        ("verify", {"sampling": {"max_tokens": 5}}, "sampling.max_tokens="),
        ("generate", {"sampling": {"top_p": 0.9}}, "greedy"),
        ("generate", {"sampling": {"top_p": 0.9, "temperature": 1}}, None),
        ("generate", {"input": "a", "chat_template": False}, "always raw"),
        ("finetune", {"finetune": {"steps": 2, "epochs": 2}}, "finetune.steps is set"),
        ("finetune", {"finetune": {"fuse": True}}, "finetune.fuse="),
        ("serve", {"chat_template": "t.jinja", "share_gpus": True}, None),
        (ENGINE, {"finetune": {"rank": 2, "batch_size": 2}}, "ignores finetune.batch_size=."),
        (ENGINE, {"rollout": {"kl": 0, "group_size": 4}}, "ignores rollout.group_size=."),
    ],
    ids=str,
)
def test_one_that_cannot_gets_a_warning_at_most(caplog, task, values, warned):
    with caplog.at_level(logging.WARNING):
        checked(task, **values)
    assert warned in caplog.text if warned else not caplog.text


def test_defaults_that_are_spelt_out_are_not_set():
    assert not list(unused_keys(validate(Config, asdict(Config(task="convert"))), "convert"))


def test_every_key_has_a_task_that_uses_it(monkeypatch):
    keys = [key for key, _, _ in leaves(Config())]
    monkeypatch.setattr("launcher.settings.unused.set_keys", lambda _: keys)
    tasks = Config.__dataclass_fields__["task"].metadata["pattern"].strip("^()$").split("|")
    assert not set.intersection(*(set(unused_keys(Config(), task)) for task in tasks))


def test_keys_for_several_tasks_are_not_refused(started):
    Path("all.yaml").write_text("sampling: {max_tokens: 5}")
    done = started("--config-name", "all", "task=score")
    assert done.status == 0 and "task=score ignores sampling.max_tokens=" in done.err
    assert started("--multirun", "task=generate,score", "sampling.max_tokens=5").status == 0
    started("--config-name", "all", "task=score", "sampling.top_k=5").assert_refused("sampling.top_k")
    Path("one.yaml").write_text("task: score\nsampling: {max_tokens: 5}")
    done = started("--config-name", "one")
    assert done.status == 0 and "task=score ignores sampling.max_tokens=" in done.err
    started("--config-name", "one", "sampling.top_k=5").assert_refused("sampling.top_k")


def test_the_command_of_a_plan_names_the_task_that_its_keys_are_for(ggufrun, zoo):
    done = ggufrun("task=plan", f"model={zoo.get('llama').path}", "server.port=9")
    assert shlex.split(done.out.splitlines()[-1])[:2] == ["ggufrun", "task=serve"] and "server.port=9" in done.out


def test_an_adapter_that_is_carried_on_cannot_take_another_shape(zoo, tmp_path):
    path, shape = zoo.get("llama").path, {"rank": 2, "alpha": 3, "targets": ["attn_q"]}
    with Engine(path, finetune=shape, threads=1) as engine:
        engine.train().save(tmp_path / "a")
    with Engine(path, lora=tmp_path / "a", finetune=shape, threads=1) as engine:
        engine.train()
    for key, value in {"rank": 4, "alpha": 4, "targets": ["attn_v"]}.items():
        engine = Engine(path, lora=tmp_path / "a", finetune={key: value}, threads=1)
        with engine, pytest.raises(UserError, match=f"finetune.{key}"):
            engine.train()


def test_repack_reaches_the_draft_model():
    assert not draft_config(Config(repack=False), "small.gguf").repack
