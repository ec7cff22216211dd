"""Config files and run folders, as users of Hydra have them."""

import sys
from pathlib import Path

import pytest

from launcher.config import compose_all

PLAIN = "task: serve\nsampling: {stop: END}\n"


@pytest.fixture
def composed(ggufrun, monkeypatch):
    def run(*arguments):
        configs = []
        monkeypatch.setattr("launcher.cli._run_task", lambda config: configs.append(config) or 0)
        assert (done := ggufrun(*arguments)).status == 0, done
        return configs[0]

    return run


@pytest.mark.parametrize(
    ("file", "flags"),
    [
        ("c/my.yaml", "--config-dir c --config-name my"),
        ("c/my.yaml", "-cp c -cn my.yaml"),
        ("c/config.yaml", "--config-dir=c --config-name=config"),
        ("c/config.yaml", "--config-path c"),
        ("c/my.yml", "--config-name c/my.yml"),
    ],
)
def test_a_plain_file_is_laid_over_the_defaults_and_keeps_the_presets(composed, file, flags):
    Path("c").mkdir()
    Path(file).write_text(PLAIN.replace("\n", "\r\n"), encoding="utf-8-sig")
    config = composed(*flags.split(), "mapping=pp2", "server.port=9")
    assert (config.task, config.sampling.stop, config.sampling.temperature) == ("serve", ["END"], 1)
    assert (config.mapping.pp_size, config.server.port, list(Path().iterdir())) == (2, 9, [Path("c")])


@pytest.mark.parametrize("defaults", ["[{mapping: tp2}, _self_]", "[base, _self_]", "[config, base, _self_]"])
def test_a_defaults_list_need_not_name_the_packaged_config(composed, defaults):
    Path("base.yaml").write_text("mapping: {tp_size: 2}")
    Path("my.yaml").write_text(f"defaults: {defaults}\nthreads: 3")
    config = composed("--config-dir", ".", "--config-name", "my", "prompt=a")
    assert (config.mapping.tp_size, config.threads, config.prompt) == (2, 3, "a")
    assert len(list(Path().iterdir())) == 2


def test_one_text_may_stand_for_a_list(composed):
    for origins in ("http://localhost:3000", "*", "http://a,http://[::1]:3000"):
        assert composed("task=serve", f"server.cors={origins}").server.cors == origins.split(",")
    Path("my.yaml").write_text("server: {cors: '*'}\nfinetune: {targets: all-linear}")
    config = composed("--config-name", "my", "task=plan")
    assert (config.server.cors, config.finetune.targets) == (["*"], ["all-linear"])


def test_the_path_of_a_draft_model_is_taken_as_typed_or_in_hydras_quotes(composed):
    for value in ("模型 (1).gguf", '"模型 (1).gguf"'):
        assert composed(f"engine.draft={value}").engine.draft == "模型 (1).gguf"


def test_a_saved_config_runs_again(composed):
    first = composed("task=score", "prompt=${a}", "placement=x.yaml", "hydra.run.dir=run", "hydra.output_subdir=.hydra")
    assert composed("--config-dir", "run/.hydra", "--config-name", "config") == first


@pytest.mark.parametrize(
    ("text", "named"), [("promt: a", "Did you mean prompt?"), ("- a", "my.yaml"), ("7", "my.yaml")]
)
def test_a_mistake_in_a_plain_file_is_named(ggufrun, text, named):
    Path("my.yaml").write_text(text)
    ggufrun("--config-name", "my").assert_refused(named)


def test_a_file_that_is_passed_over_gets_a_warning(ggufrun):
    Path("config.yaml").write_text(PLAIN)
    assert "config.yaml is not read" in ggufrun("--config-dir", ".", "--cfg", "job").err


def test_other_ranks_compose_the_same_config_and_make_no_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    Path("my.yaml").write_text("lora: ${hydra:runtime.output_dir}/a\nhydra: {run: {dir: run}, output_subdir: .hydra}")
    monkeypatch.setattr(sys, "argv", ["ggufrun", "--config-name", "my"])
    [config] = compose_all()
    assert config.lora == str(tmp_path / "run/a") and list(Path().iterdir()) == [Path("my.yaml")]
