"""What the prefix cache and speculation gain on a real model, which must have a chat template.

python benchmarks/engine.py MODEL.gguf [--draft ngram]
"""

import argparse
import random
import statistics
import time
from collections.abc import Callable
from typing import Any

from launcher import Engine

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
PROMPTS = {
    "copy and edit": f"```python\n{CODE}```\nRepeat this code, with the function renamed to add_up_orders.",
    "free text": "Write a story about a lighthouse keeper.",
}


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


def speculation(plain: Engine, drafting: Engine, new: int, rounds: int, clock: Callable[[], float]) -> None:
    """Whole requests, with their prompts. The two engines take turns, so that noise falls on both."""
    for name, prompt in PROMPTS.items():
        runs = [[timed(engine, chat(prompt), new, clock) for engine in (plain, drafting)] for _ in range(rounds)]
        slow, fast = (statistics.median(seconds for _, seconds in column) for column in zip(*runs, strict=True))
        expected, got = (result["token_ids"] for result, _ in runs[0])
        print(
            f"{name}, {len(expected)} tokens: {slow:.2f} s, with drafts {fast:.2f} s, {slow / fast:.2f}x, "
            f"{'the same' if got == expected else 'OTHER'} tokens"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--draft", default="ngram")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--conversation", type=int, default=2000, help="tokens")
    parser.add_argument("--new", type=int, default=192, help="tokens")
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine, with --threads 1")
    given = parser.parse_args()

    clock = time.process_time if given.cpu_time else time.perf_counter
    with Engine(given.model, threads=given.threads) as engine:
        engine.generate("Warm up.", max_tokens=2)
        second_turn(engine, given.conversation, given.rounds, clock)
    with (
        Engine(given.model, threads=given.threads, engine={"prefix_cache": False}) as plain,
        Engine(given.model, threads=given.threads, engine={"prefix_cache": False, "draft": given.draft}) as drafting,
    ):
        speculation(plain, drafting, given.new, given.rounds, clock)


if __name__ == "__main__":
    main()
