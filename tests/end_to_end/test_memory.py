import json
import random

from launcher import convert
from tests import tiny
from tests.running import GGUFRUN, run, write_rows


def test_a_long_prompt_needs_no_full_score_matrix(tmp_path):
    small = {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
    tiny.build("deepseek-v2-lite", tmp_path / "source", max_position_embeddings=16384, **small)
    convert(tmp_path / "source", tmp_path / "m.gguf", "Q8_0")

    def peak(length):
        write_rows(tmp_path / "in.jsonl", [{"prompt_ids": random.Random(0).choices(range(3, 290), k=length)}])
        arguments = ["model=m.gguf", "input=in.jsonl", "sampling.max_tokens=2", "report=r.json", "threads=1"]
        done = run(*GGUFRUN, *arguments, cwd=tmp_path)
        assert done.status == 0, done
        return json.loads((tmp_path / "r.json").read_text())["ranks"][0]["peak_rss_bytes"]

    # The scores of even one chunk of 512 tokens, for the 2 heads, would take 4 KiB for each token of the context.
    assert peak(16000) - peak(1000) < 15000 * 4096
