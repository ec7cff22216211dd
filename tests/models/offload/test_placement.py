import logging
import random
from pathlib import Path

import pytest
import torch
from pydantic import TypeAdapter

from launcher import Engine
from launcher.settings.presets import read_document
from models.families import family_of
from models.offload.placement import apply_rules
from models.offload.residency import Part, Residency
from models.offload.rules import Rule
from models.stage import Stage
from models.weights.parts import read_model
from tests import tiny
from tests.zoo import EXACT_TOLERANCE, NEW_TOKENS, PROMPT, TEXT, oracle

EXAMPLE = Path(__file__).parents[3] / "examples/operator/rules.yaml"


def planned(zoo, family, rules=()):
    stage = Stage.whole(family_of(read_model(zoo.get(family, "Q4_0").path)))
    return Residency.of(stage, apply_rules(stage, TypeAdapter(list[Rule]).validate_python(rules)).wishes)


def offloaded(residency):
    return {item.matrix.slice.tensors[0].name.removesuffix(".weight") for item in residency.offloaded}


@pytest.mark.parametrize("family", ["llama3", "qwen2moe", "deepseek-v3"])
def test_any_room_is_kept_to(zoo, family):
    whole, pick = planned(zoo, family), random.Random(0)
    assert not whole.within(whole.device_bytes).offloaded
    for room in pick.sample(range(whole.least_on_device, whole.device_bytes), 200):
        assert whole.within(room).offloaded and whole.within(room).device_bytes <= room


def test_what_is_read_most_stays_longest(zoo):
    whole = planned(zoo, "deepseek-v3")
    experts = sum(item.nbytes for item in whole.items if item.part == Part.ROUTED_EXPERTS)
    assert {item.part for item in whole.within(whole.device_bytes - experts // 4).offloaded} <= set(list(Part)[-2:])
    attention = sum(item.nbytes for item in whole.items if item.part == Part.ATTENTION)
    assert Part.ATTENTION not in {item.part for item in whole.within(whole.vectors + 1.4 * attention).offloaded}


def test_the_first_match_wins_and_children_inherit_unless_they_match(zoo):
    rules = [
        {"match": {"name": r"^blk\.0$"}, "resident": True, "recursive": False},
        {"match": {"name": r"^blk\.1\.attention$"}, "generate_device": "cpu"},
        {"match": {"name": r"^blk\.1\.attention"}, "resident": True, "recursive": False},
        {"match": {"name": r"\.down$", "class": "models.layers.linear.Linear"}, "resident": False},
    ]
    assert offloaded(planned(zoo, "llama", rules).within(1 << 30)) == {"blk.1.ffn_down", "blk.2.ffn_down"}
    del rules[2]
    assert offloaded(planned(zoo, "llama", rules).within(1 << 30)) == {
        *(f"blk.1.attn_{name}" for name in ("q", "k", "v", "output")),
        *("blk.1.ffn_down", "blk.2.ffn_down"),
    }


def test_the_example_operator_gives_the_answers_of_a_changed_model(zoo, tmp_path):
    model = tiny.build("llama", tmp_path)
    model.model.layers[1].mlp.down_proj.weight *= 0.5
    logprobs, greedy = oracle(model)
    settings = {"placement": EXAMPLE, "memory": {"weights": "200KiB"}, "threads": 1, "dtype": "float32"}
    with Engine(zoo.get("llama").path, **settings) as engine:
        assert engine.score({"prompt_ids": TEXT})[0]["logprobs"] == pytest.approx(logprobs, abs=EXACT_TOLERANCE)
        assert engine.generate({"prompt_ids": PROMPT}, max_tokens=NEW_TOKENS, ignore_eos=True)[0]["token_ids"] == greedy


class Wrapped(torch.nn.Module):
    def __init__(self, original):
        super().__init__()
        self.original, self.dropout = original, torch.nn.Dropout()

    def forward(self, *arguments):
        return self.dropout(self.original(*arguments))


def test_an_operator_can_stand_for_any_layer_and_is_not_in_training_mode(zoo):
    specimen = zoo.get("deepseek-v3")
    rules = [{"match": {"class": "Layer", "name": "^(?!rope)"}, "replace": {"class": f"{__name__}.Wrapped"}}]
    with Engine(specimen.path, placement=rules, memory={"weights": "200KiB"}, threads=1, dtype="float32") as engine:
        [row] = engine.score({"prompt_ids": TEXT})
    assert row["logprobs"] == pytest.approx(specimen.logprobs, abs=EXACT_TOLERANCE)


class WithTwoArguments(Wrapped):
    def forward(self, x, kernels):
        return self.original(x, kernels)


def test_an_operator_can_stand_for_experts_that_token_ids_choose(zoo):
    specimen = zoo.get("deepseek4")
    rules = [{"match": {"class": "Experts"}, "replace": {"class": f"{__name__}.WithTwoArguments"}}]
    with Engine(specimen.path, placement=rules, threads=1, dtype="float32") as engine:
        [row] = engine.score({"prompt_ids": TEXT})
    assert row["logprobs"] == pytest.approx(specimen.logprobs, abs=EXACT_TOLERANCE)


class Favouring(Wrapped):
    def forward(self, *arguments):
        logits = super().forward(*arguments).T.contiguous().T.bfloat16()
        logits[:, 7] += 1000
        return logits


@pytest.mark.parametrize("name", ["^head$", r"^head\.output$"])
def test_tokens_are_drawn_from_what_an_operator_makes_of_the_logits(zoo, name):
    rules = [{"match": {"name": name}, "replace": {"class": f"{__name__}.Favouring"}}]
    with Engine(zoo.get("llama").path, placement=rules, threads=1) as engine:
        rows = engine.generate([{"prompt_ids": PROMPT}] * 2, max_tokens=3, ignore_eos=True)
    assert [row["token_ids"] for row in rows] == [[7, 7, 7]] * 2


class Hooking(Wrapped):
    def __init__(self, original, part):
        super().__init__(original)
        original.get_submodule(part).register_forward_hook(lambda _, __, out: out * 0)


@pytest.mark.parametrize("part", ["attention.k", "second_norm", "feed_forward.gate"])
def test_no_fusion_passes_over_an_operators_hook(zoo, part):
    specimen, operator = zoo.get("llama"), {"class": f"{__name__}.Hooking", "kwargs": {"part": part}}
    rules = [{"match": {"name": r"^blk\.1$"}, "replace": operator}]
    with Engine(specimen.path, placement=rules, threads=1, dtype="float32") as engine:
        [row] = engine.score({"prompt_ids": TEXT})
    assert row["logprobs"] != pytest.approx(specimen.logprobs, abs=0.01)


def test_weights_that_an_operator_drops_are_not_loaded(zoo):
    rules = [{"match": {"name": r"^blk\.2\.second_norm$"}, "replace": {"class": "torch.nn.Identity"}}]
    with Engine(zoo.get("llama").path) as whole, Engine(zoo.get("llama").path, placement=rules) as engine:
        assert whole.report()["ranks"][0]["weight_bytes"] - engine.report()["ranks"][0]["weight_bytes"] == 128 * 4


def test_a_rule_that_matches_nothing_is_reported(zoo, caplog):
    with caplog.at_level(logging.WARNING), Engine(zoo.get("llama").path, placement="experts_on_host"):
        assert "rule 1 matches no module" in caplog.text and "RoutedExperts" in caplog.text


def test_an_exponent_in_kwargs_is_a_number(tmp_path):
    (tmp_path / "r.yaml").write_text("- {match: {name: '1e3'}, replace: {class: a.B, kwargs: {factor: 1e-3}}}")
    [rule], _ = read_document("placement", tmp_path / "r.yaml", list[Rule])
    assert rule.replace.kwargs == {"factor": 0.001} and rule.match.name.pattern == "1e3"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_rule_file_saved_on_windows(zoo, ggufrun, tmp_path, encoding):
    (tmp_path / "my rules.yaml").write_bytes("# é\r\n- match: {class: Head}\r\n  resident: no\r\n".encode(encoding))
    done = ggufrun(f"model={zoo.get('llama').path}", "task=score", "prompt=a", "placement=my rules.yaml")
    assert done.status == 0 and "Offloading to the host: head" in done.err


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("- match: {nam: a}", "entry 1 match nam"),
        ("- match: {}", "give a name"),
        ("- match: {name: '('}", "regular expression"),
        ("match: {name: a}", "valid list"),
        ("- {match: {name: a}, generate_device: gpu3}", "'device' or 'host'"),
        ("- {match: {name: a}, generate_device: host, resident: true}", "resident weight"),
        ("- match: [", "as YAML"),
        ("- match: {name: a}\n  resident: true\n  match: {name: b}", "line 3 gives match a second time"),
        ("- match: {name: 'a{99999999999999}'}", "too large"),
        ("- {match: {class: Head}, replace: {class: 'absent.py:A'}}", "Cannot load"),
        ("- {match: {class: Head}, replace: {class: builtins.repr}}", "not a torch.nn.Module"),
        ("- {match: {class: Head}, replace: {class: torch.nn.Linear}}", "cannot make"),
        ("- {match: {class: Matrix}, replace: {class: torch.nn.Identity}}", "computes nothing"),
    ],
)
@pytest.mark.sweep
def test_a_bad_rule_is_refused(zoo, ggufrun, tmp_path, text, named):
    (tmp_path / "r.yaml").write_text(text)
    ggufrun(f"model={zoo.get('llama').path}", "prompt=a", "placement=r.yaml").assert_refused(named)


@pytest.mark.parametrize(
    ("argument", "named"),
    [
        ("placement=stream_all", "stream_everything"),
        ("memory.device=lots", "such as 20GiB"),
        ("memory.host='1,5GiB'", "such as 20GiB"),
        ("memory.weights=[1GiB,2GiB]", "2 budget(s)"),
        ("memory.host=1MiB", "It needs memory.host="),
    ],
)
def test_a_bad_budget_or_preset_is_refused(zoo, ggufrun, argument, named):
    ggufrun(f"model={zoo.get('llama').path}", "prompt=a", argument).assert_refused(named)
