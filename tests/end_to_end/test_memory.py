import json
import random

from benchmarks import shapes
from launcher import convert
from tests import tiny
from tests.running import GGUFRUN, run, write_rows


def ranks_after(folder, length, *arguments):
    write_rows(folder / "in.jsonl", [{"prompt_ids": random.Random(0).choices(range(3, 290), k=length)}])
    done = run(
        *GGUFRUN, *arguments, "input=in.jsonl", "sampling.max_tokens=2", "report=r.json", "threads=1", cwd=folder
    )
    assert done.status == 0, done
    return json.loads((folder / "r.json").read_text())["ranks"]


def test_a_rank_holds_little_more_than_its_slice(zoo, tmp_path):
    shapes.write(shapes.MODELS["llama-1b"], large := tmp_path / "m.gguf")
    bare = ranks_after(tmp_path, 40, f"model={zoo.get('llama').path}", "mapping.tp_size=2")
    for mapping in ("mapping.tp_size=2", "mapping.pp_size=2"):
        for rank, baseline in zip(ranks_after(tmp_path, 40, f"model={large}", mapping), bare, strict=True):
            assert rank["weight_bytes"] < 0.65 * large.stat().st_size
            assert rank["peak_rss_bytes"] - baseline["peak_rss_bytes"] < 1.25 * rank["weight_bytes"]
    large.unlink()


def test_a_long_prompt_needs_no_full_score_matrix(tmp_path):
    small = {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
    tiny.build("deepseek-v2-lite", tmp_path / "source", max_position_embeddings=16384, **small)
    convert(tmp_path / "source", tmp_path / "m.gguf", "Q8_0")

    def peak(length):
        return ranks_after(tmp_path, length, "model=m.gguf")[0]["peak_rss_bytes"]

    # The scores of even one chunk of 512 tokens, for the 2 heads, would take 4 KiB for each token of the context.
    assert peak(16000) - peak(1000) < 15000 * 4096
