"""What the prefix cache and speculation gain. The prefix cache's part needs a model with a chat template.

python benchmarks/engine.py [MODEL.gguf] [--only drafts] [--draft ngram] [--new 128]
"""

import argparse
import random
import statistics
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import gguf

from launcher import Engine
from launcher.batch.prompts import Prompt
from launcher.engine.runtime import Runtime
from launcher.settings import DEFAULT_MODEL, Config, Limits, Sampling
from models.sources.locate import locate

CODE = '''def summarize_orders(orders):
    """Add up the price and the weight of all orders that were shipped."""
    total = 0
    weight = 0
    skipped = []
    for order in orders:
        if order["status"] != "shipped":
            skipped.append(order["id"])
            continue
        for item in order["items"]:
            total += item["price"] * item["quantity"]
            weight += item["weight"] * item["quantity"]
    if skipped:
        print("Skipped orders:", ", ".join(skipped))
    return {"price": total, "weight": weight, "skipped": len(skipped)}
'''
COPYING = f"```python\n{CODE}```\nRepeat this code, with the function renamed to add_up_orders."
FREE_TEXT = "Write a story about a lighthouse keeper."


def chat(*texts: str) -> dict[str, Any]:
    return {"messages": [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]}


def timed(engine: Engine, row: dict[str, Any], new: int, clock: Callable[[], float]) -> tuple[dict[str, Any], float]:
    start = clock()
    [result] = engine.generate(row, max_tokens=new)
    return result, clock() - start


def second_turn(engine: Engine, length: int, rounds: int, clock: Callable[[], float]) -> None:
    """The times to the first token, with tokenizing and the template."""
    firsts, seconds = [], []
    for seed in range(rounds):
        pick, log = random.Random(seed), f"Log {seed}.\n"
        while len(engine.tokenize(chat(log))[0]["prompt_ids"]) < length:
            log += f"On day {pick.randrange(365)} gate {pick.randrange(9)} let {pick.randrange(99)} carts in.\n"
        first, seconds_to_first = timed(engine, chat(log), 1, clock)
        answer, _ = timed(engine, chat(log), 32, clock)
        firsts.append(seconds_to_first)
        seconds.append(timed(engine, chat(log, answer["text"], "Which gate was busier?"), 1, clock)[1])
    cold, warm = statistics.median(firsts), statistics.median(seconds)
    print(f"{len(first['prompt_ids'])} tokens: first turn {cold:.3f} s, second {warm:.3f} s, {cold / warm:.1f}x")


def useless_draft_model(model: str, path: Path) -> Path:
    """The first eighth of the model's layers, with the final norm negated, so that it picks the least likely token."""
    reader = gguf.GGUFReader(locate(model))
    architecture = reader.fields["general.architecture"].contents()
    blocks_key, writer = f"{architecture}.block_count", gguf.GGUFWriter(path, architecture)
    blocks = max(1, reader.fields[blocks_key].contents() // 8)
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and key != "general.architecture":
            writer.add_key_value(key, blocks if key == blocks_key else field.contents(), *field.types)
    for tensor in reader.tensors:
        if not tensor.name.startswith("blk.") or int(tensor.name.split(".")[1]) < blocks:
            data = -tensor.data if tensor.name == "output_norm.weight" else tensor.data
            writer.add_tensor(tensor.name, data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def speculation(
    name: str, prompt: str, plain: Runtime, drafting: Runtime, new: int, rounds: int, clock: Callable[[], float]
) -> None:
    """Whole requests, with their prompts. The two take turns, so that noise falls on both.

    In the first round `drafting` has yet to time its steps, as on the command line. The later ones are a server's case.
    """
    row = Prompt(0, **chat(prompt)) if plain.tokenizer.has_chat_template else Prompt(0, text=prompt)

    def run(runtime: Runtime) -> tuple[list[int], float]:
        start = clock()
        [result] = runtime.rows(runtime.generations([row], Sampling(new)))
        return result["token_ids"], clock() - start

    ratios, is_same = [], True
    for index in range(rounds):
        runs = {runtime: run(runtime) for runtime in ((drafting, plain) if index % 2 else (plain, drafting))}
        (expected, without), (got, with_drafts) = runs[plain], runs[drafting]
        ratios.append(without / with_drafts)
        is_same &= got == expected
    counts = drafting.loop.counts()
    print(
        f"{name}, {len(expected)} tokens in {without:.2f} s: with drafts {statistics.median(ratios):.3f}x "
        f"(first round {ratios[0]:.3f}, {min(ratios):.3f} to {max(ratios):.3f}), "
        f"{counts.accepted} of {counts.drafted} accepted, {'the same' if is_same else 'OTHER'} tokens"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL)
    parser.add_argument("--only", choices=["prefix", "drafts"])
    parser.add_argument("--draft", default="ngram")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--conversation", type=int, default=2000, help="tokens")
    parser.add_argument("--new", type=int, default=192, help="tokens")
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine, with --threads 1")
    given = parser.parse_args()
    clock = time.process_time if given.cpu_time else time.perf_counter

    def started(draft: str | None) -> closing[Runtime]:
        runtime = Runtime(
            Config(model=given.model, threads=given.threads, engine=Limits(prefix_cache=False, draft=draft))
        )
        list(runtime.rows(runtime.generations([Prompt(0, text="Warm up.")], Sampling(1))))
        return closing(runtime)

    if given.only != "drafts":
        with Engine(given.model, threads=given.threads) as engine:
            engine.generate("Warm up.", max_tokens=2)
            second_turn(engine, given.conversation, given.rounds, clock)
    if given.only != "prefix":
        with TemporaryDirectory() as folder:
            useless = str(useless_draft_model(given.model, Path(folder, "useless.gguf")))
            for name, prompt, draft in [
                ("copy and edit", COPYING, given.draft),
                ("free text", FREE_TEXT, given.draft),
                ("a useless draft model", FREE_TEXT, useless),
            ]:
                with started(None) as plain, started(draft) as drafting:
                    speculation(name, prompt, plain, drafting, given.new, given.rounds, clock)


if __name__ == "__main__":
    main()
