"""Many streaming chat clients at once, a fifth of which hang up at random moments.

python benchmarks/serving/load.py MODEL.gguf [KEY=VALUE ...] [--llama-server PATH]
python benchmarks/serving/load.py http://HOST:PORT      a server that is running; its key is taken from GGUFRUN_API_KEY

The status is 1 if a request to ggufrun fails, a cache page leaks, or its memory grows.
"""

import argparse
import asyncio
import json
import os
import random
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass, field

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families
from servers import GGUFRUN, serving

CONTEXT, SEQUENCES = 512, 32
MOST_GROWTH = 0.02  # of resident memory, from the run's middle third to its last
SYSTEM = "You are a careful writer. Answer in plain words, give an example where one helps, and do not repeat yourself."
WORDS = "river engine winter market garden letter bridge signal harbour forest island mirror ladder candle".split()  # noqa: SIM905


@dataclass
class Tally:
    first_token_s: list[float] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    memory: list[float] = field(default_factory=list)
    answered: int = 0
    dropped: int = 0
    tokens: int = 0  # of whole answers
    latest_s: float = 5.0  # how long the last whole answer took


async def ask(http: httpx.AsyncClient, rng: random.Random, new: int, tally: Tally) -> None:
    question = f"Write a story with these words: {', '.join(rng.choices(WORDS, k=rng.randint(4, 24)))}."
    body = {
        "messages": [{"role": "system", "content": SYSTEM}, {"role": "user", "content": question}],
        **{"max_tokens": new, "ignore_eos": True, "temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0},
        **{"model": "any", "stream": True, "stream_options": {"include_usage": True}},
    }
    start, first_s, tokens, done = time.perf_counter(), None, 0, False
    async with http.stream("POST", "/v1/chat/completions", json=body) as response:
        response.raise_for_status()
        async for line in response.aiter_lines():
            done |= line == "data: [DONE]"
            if line.startswith("data: {"):
                chunk = json.loads(line.removeprefix("data: "))
                if "error" in chunk:
                    raise ValueError(chunk["error"])
                if first_s is None and any(
                    any(map(c["delta"].get, ("content", "reasoning_content"))) for c in chunk["choices"]
                ):
                    tally.first_token_s.append(first_s := time.perf_counter() - start)
                tokens = (chunk.get("usage") or {}).get("completion_tokens", tokens)
    if not done or tokens != new:
        raise ValueError(f"the stream ended after {tokens} of {new} tokens")
    tally.answered, tally.tokens, tally.latest_s = tally.answered + 1, tally.tokens + new, time.perf_counter() - start


async def client(http: httpx.AsyncClient, index: int, until: float, new: int, tally: Tally) -> None:
    rng = random.Random(index)
    while time.perf_counter() < until:
        try:
            async with asyncio.timeout(rng.uniform(0, tally.latest_s) if index % 5 == 0 else None):
                await ask(http, rng, new, tally)
        except TimeoutError:
            tally.dropped += 1
        except (httpx.HTTPError, ValueError) as error:
            tally.failures.append(repr(error))
            await asyncio.sleep(1)


async def metrics(http: httpx.AsyncClient) -> dict[str, float]:
    response = await http.get("/metrics")
    families = text_string_to_metric_families(response.text if response.is_success else "")
    return {sample.name: sample.value for family in families for sample in family.samples}


async def resident(http: httpx.AsyncClient, pid: int | None) -> float:
    """Of all the server's processes if we started it, or else of the one that answers."""
    if pid is None:
        return (await metrics(http)).get("process_resident_memory_bytes", 0)
    server = psutil.Process(pid)
    return sum(process.memory_info().rss for process in (server, *server.children(recursive=True)))


async def measure(name: str, url: str, pid: int | None, given: argparse.Namespace) -> bool:
    """Prints the figures, and says whether the server held."""
    tally, start = Tally(), time.perf_counter()
    until, key = start + given.seconds, os.environ.get("GGUFRUN_API_KEY", "none")
    options = {"headers": {"Authorization": f"Bearer {key}"}, "limits": httpx.Limits(), "trust_env": False}
    async with httpx.AsyncClient(base_url=url, timeout=600, **options) as http:
        clients = asyncio.gather(*(client(http, n, until, given.tokens, tally) for n in range(given.clients)))
        for _ in range(30):
            await asyncio.sleep(given.seconds / 30)
            tally.memory.append(await resident(http, pid))
        await clients
        seconds = time.perf_counter() - start
        await asyncio.sleep(2)
        pages = (await metrics(http)).get("ggufrun_cache_pages_used")

    print(
        f"{name}: {tally.answered} answered, {tally.dropped} hung up, {len(tally.failures)} failed", *tally.failures[:3]
    )
    if len(tally.first_token_s) > 1:
        cuts = statistics.quantiles(tally.first_token_s, n=20, method="inclusive")
        print(f"  time to first token: median {cuts[9]:.2f} s, 95th percentile {cuts[18]:.2f} s")
    print(f"  throughput: {tally.tokens / seconds:.1f} tokens/s in whole answers, over {seconds:.0f} s")
    first, middle, last = (statistics.median(tally.memory[at : at + 10]) / 2**20 for at in (0, 10, 20))
    print(f"  resident memory by thirds: {first:.0f}, {middle:.0f}, {last:.0f} MiB")
    print(f"  cache pages held afterwards: {'not reported' if pages is None else int(pages)}")
    return tally.answered > 0 and not tally.failures and not pages and last <= middle * (1 + MOST_GROWTH)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("settings", nargs="*")
    parser.add_argument("--llama-server")
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--tokens", type=int, default=64, help="in an answer")
    parser.add_argument("--threads", type=int, default=2)
    given = parser.parse_args()
    if given.model.startswith(("http://", "https://")):
        return not asyncio.run(measure(given.model, given.model.rstrip("/").removesuffix("/v1"), None, given))

    limits = [f"threads={given.threads}", f"engine.context={CONTEXT}", f"engine.max_seqs={SEQUENCES}"]
    with serving([*GGUFRUN, f"model={given.model}", *limits, *given.settings]) as server:
        held = asyncio.run(measure("ggufrun", *server, given))
    if given.llama_server:
        options = ["-m", given.model, "-t", given.threads, "-c", CONTEXT * SEQUENCES, "-np", SEQUENCES]
        options += ["--threads-http", given.clients + 8, "--port", "PORT"]
        with serving([given.llama_server, *options], subprocess.DEVNULL) as server:
            asyncio.run(measure("llama-server", *server, given))
    return not held


if __name__ == "__main__":
    sys.exit(main())
