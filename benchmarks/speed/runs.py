"""One timed run of ggufrun or of a peer, in tokens a second, and rounds of them in turn."""

import json
import random
import re
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

GGUFRUN = (sys.executable, "-m", "launcher")


class Work(NamedTuple):
    sequences: int
    at_once: int
    prompt: int  # tokens
    new: int  # tokens; with one, it is the prompt that is timed

    @property
    def phase(self) -> str:
        return "prefill" if self.new == 1 else "decode"

    @property
    def is_batched(self) -> bool:
        """Whether the peers need llama-batched-bench, which can decode several sequences, or after a prompt."""
        return self.phase == "decode" and self.prompt > 2


WORK = {
    "decode": Work(1, 1, 2, 128),
    "prefill": Work(1, 1, 512, 1),
    "few": Work(4, 4, 8, 64),
    "batch": Work(16, 16, 8, 48),
    "deep": Work(1, 1, 4096, 64),
    "long-prefill": Work(1, 1, 4000, 1),
}


@contextmanager
def job(model: Path, work: Work) -> Iterator[tuple[list[str], Callable[[], float]]]:
    """ggufrun's arguments, and a way to read the rate once it has run. That includes scheduling and sampling."""
    with tempfile.TemporaryDirectory() as folder:
        rows, report = Path(folder, "in.jsonl"), Path(folder, "report.json")
        prompts = (random.choices(range(3, 259), k=work.prompt) for _ in range(work.sequences))
        rows.write_text("".join(json.dumps({"prompt_ids": ids}) + "\n" for ids in prompts))

        def rate() -> float:
            figures = json.loads(report.read_text())
            return figures[f"{work.phase}_tokens"] / figures[f"{work.phase}_s"]

        arguments = [f"model={model}", f"input={rows}", f"report={report}", "device=cpu", "kernels=cpu"]
        arguments += [f"engine.max_seqs={work.at_once}", f"engine.context={work.prompt + work.new}"]
        yield [*arguments, f"sampling.max_tokens={work.new}", "sampling.ignore_eos=true"], rate


def ours(model: Path, work: Work, *settings: str) -> float:
    with job(model, work) as (arguments, rate):
        run(*GGUFRUN, *arguments, *settings)
        return rate()


def best_settings(folder: Path, work: Work) -> list[list[str]]:
    """What a peer's users try: repacked weights in ik_llama.cpp, and flash attention in llama.cpp."""
    if "-rtr" in subprocess.run([folder / "llama-bench", "--help"], capture_output=True, text=True).stdout:
        return [[], ["-rtr"] if work.is_batched else ["-rtr", "1"]]
    return [["-fa", "0"], ["-fa", "1"]]


def theirs(folder: Path, model: Path, work: Work, *flags: object, inside: Sequence[str] = ()) -> float:
    if work.is_batched:
        # It can exit before its last row is written, so another follows the one that counts.
        prompts, counts = (work.prompt, f"{work.at_once},1") if work.at_once > 1 else (f"{work.prompt},1", 1)
        sizes = "-c", max(2048, work.prompt + 512), "-npp", prompts, "-ntg", work.new, "-npl", counts
        done = run(*inside, folder / "llama-batched-bench", "-m", model, *sizes, *flags)
        row = re.search(r"^\| +\d.*", done.stdout + done.stderr, re.MULTILINE)
        return float(row[0].split("|")[8])
    prompt, new = (work.prompt, 0) if work.phase == "prefill" else (0, work.new)
    done = run(*inside, folder / "llama-bench", "-m", model, "-p", prompt, "-n", new, "-r", 1, "-o", "json", *flags)
    return json.loads(done.stdout)[0]["avg_ts"]


def run(*command: object) -> subprocess.CompletedProcess[str]:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, stdin=subprocess.DEVNULL)
    if done.returncode:
        sys.exit(f"{' '.join(done.args)} failed:\n{done.stderr[-1000:]}")
    return done


def medians(title: str, contestants: dict[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """They take turns, so that noise falls on all. Each one's range is printed."""
    samples = zip(*([measure() for measure in contestants.values()] for _ in range(rounds)), strict=True)
    results = {}
    for name, rates in zip(contestants, samples, strict=True):
        results[name] = statistics.median(rates)
        print(f"{title}: {name:44} {results[name]:7.1f} ({min(rates):.1f} to {max(rates):.1f})", flush=True)
    return results
