import json
import os
from pathlib import Path

import pytest

from tests.end_to_end import draw_on_mappings
from tests.end_to_end.draw_on_mappings import draw
from tests.predicting import Predicting
from tests.running import run, torchrun
from tests.zoo import FLOAT_KERNELS


@pytest.mark.slow
def test_a_seeded_run_gives_the_same_tokens_on_every_mapping_whatever_the_batch_holds(zoo, tmp_path):
    base = {"model": str(zoo.get("qwen2").path), "threads": 1, **FLOAT_KERNELS}
    alone = draw(base | {"engine": {"max_seqs": 1, "prefix_cache": False}})
    assert len({tuple(tokens) for _, tokens in alone["rows"]}) == 19
    assert draw(base, first=6)["rows"] == alone["rows"][12:]

    crowded = {"max_seqs": 5, "max_batch_tokens": 23, "cache_tokens": 128}
    drafting = {"draft": base["model"], "max_seqs": 12}
    ways = [("pp_size", crowded), ("tp_size", drafting), ("dp_size", crowded), ("pp_size", drafting)]
    cases = [base | {"mapping": {split: 2}, "engine": engine} for split, engine in ways]
    hybrid = base | {"model": str(Predicting("qwen35moe", tmp_path).path)}
    mtp = {"draft": "mtp", "max_seqs": 64}
    ways = [("dp_size", crowded), ("pp_size", mtp), ("tp_size", mtp), ("dp_size", mtp)]
    expected = [alone] * len(cases) + [draw(hybrid | {"engine": {"max_seqs": 1, "prefix_cache": False}})] * len(ways)
    cases += [hybrid | {"mapping": {split: 2}, "engine": engine} for split, engine in ways]
    (tmp_path / "cases.json").write_text(json.dumps(cases))
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}  # for `tests`
    done = run(*torchrun(2), draw_on_mappings.__file__, "cases.json", "answers.json", cwd=tmp_path, env=env)
    assert done.status == 0, done.err
    for case, wanted, answer in zip(cases, expected, json.loads((tmp_path / "answers.json").read_text()), strict=True):
        assert bool(answer["accepted"]) == ("draft" in case["engine"]), case
        assert answer | {"accepted": 0} == wanted, case
