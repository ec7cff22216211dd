"""lm-eval's log-likelihoods through task=serve, beside those of its own transformers back end.

pip install 'lm-eval[api]' accelerate
python benchmarks/serving/harness.py [KEY=VALUE ...]

Both run SmolLM2-135M-Instruct in float32 on a small multiple-choice task. The status is 1 if they disagree.
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import lm_eval
from lm_eval.tasks import TaskManager
from servers import GGUFRUN, serving

from launcher import convert
from models.sources.locate import locate_safetensors

TOLERANCE = 2e-3  # nats, for a whole answer
QUESTIONS = [  # the first answer is the right one
    ("The capital of France is", "Paris", "Rome", "a kind of cheese"),
    ("At sea level, water boils at", "100 degrees Celsius", "12 degrees Celsius", "noon"),
    ("Two plus two equals", "four", "five", "22"),
    ("A spider has", "eight legs", "two wings", "a long trunk"),
    ("In Python, a function is defined with the keyword", "def", "func", "begin\n\tend"),
    ("A dessert of custard under burnt sugar is called", "crème brûlée", "寿司", "goulash 🍲"),
    ("Romeo and Juliet was written by", "William Shakespeare", "Isaac Newton", "nobody"),
    ("The planet closest to the Sun is", "Mercury", "Neptune", "the Moon"),
]


def write_task(folder: Path) -> None:
    rows = [json.dumps({"start": start, "answers": answers}) for start, *answers in QUESTIONS]
    (folder / "rows.jsonl").write_text("\n".join(rows))
    task = {
        "task": "facts",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "rows.jsonl")}, "cache_dir": str(folder / "cache")},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "start",
        "doc_to_choice": "answers",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}],
    }
    (folder / "facts.yaml").write_text(json.dumps(task))


def evaluate(folder: Path, back_end: str, **arguments: Any) -> list[tuple[float, bool]]:
    """For each answer, its log-likelihood and whether it is the greedy one."""
    tasks = TaskManager(include_path=str(folder), include_defaults=False)
    done = lm_eval.simple_evaluate(
        back_end, arguments, tasks=["facts"], task_manager=tasks, batch_size=4, device="cpu", bootstrap_iters=0
    )
    print(f"{back_end}: accuracy {done['results']['facts']['acc,none']:.3f}")
    return [answer for sample in done["samples"]["facts"] for answer in sample["filtered_resps"]]


def main() -> int:
    source = str(locate_safetensors("hf:HuggingFaceTB/SmolLM2-135M-Instruct")[0])
    with tempfile.TemporaryDirectory() as name:
        write_task(folder := Path(name))
        convert(source, folder / "m.gguf", "F32")
        with serving([*GGUFRUN, f"model={folder / 'm.gguf'}", "dtype=float32", *sys.argv[1:]]) as (url, _):
            ours = evaluate(folder, "local-completions", base_url=f"{url}/v1/completions", model=source)
        theirs = evaluate(folder, "hf", pretrained=source, dtype="float32")
    worst = max(abs(a[0] - b[0]) for a, b in zip(ours, theirs, strict=True))
    greedy = [[flag for _, flag in answers] for answers in (ours, theirs)]
    print(f"{len(ours)} log-likelihoods, which differ by at most {worst:.1e}")
    print(f"{sum(greedy[1])} are greedy; the flags {'agree' if greedy[0] == greedy[1] else 'differ'}")
    return worst > TOLERANCE or greedy[0] != greedy[1]


if __name__ == "__main__":
    sys.exit(main())
