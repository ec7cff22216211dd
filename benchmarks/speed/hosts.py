"""Two ranks in two network namespaces, one core each, beside llama.cpp's RPC in the same split. It needs root.

python benchmarks/speed/hosts.py MODEL.gguf FOLDER    which holds llama-bench and ggml-rpc-server
"""

import argparse
import os
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from runs import GGUFRUN, WORK, Work, job, medians, run, theirs

from models.families import family_of
from models.weights.parts import read_model

ADDRESSES, RPC_PORT = ("10.78.0.1", "10.78.0.2"), "50052"
NAMES = tuple(f"ggufrun-{os.getpid()}-{host}" for host in range(2))
SPLITS = {"pp": "layer", "tp": "tensor"}  # as llama.cpp names them


def on(host: int) -> list[str]:
    """With a name of its own, so that the ranks share no memory."""
    named = "unshare", "--uts", "sh", "-c", f'hostname host{host} && exec "$@"', "sh"
    return ["ip", "netns", "exec", NAMES[host], *named, "taskset", "-c", str(sorted(os.sched_getaffinity(0))[host])]


@contextmanager
def two_hosts() -> Iterator[None]:
    with ExitStack() as stack:
        for name in NAMES:
            run("ip", "netns", "add", name)
            stack.callback(run, "ip", "netns", "delete", name)
        run("ip", "-n", NAMES[0], "link", "add", "eth0", "type", "veth", "peer", "eth0", "netns", NAMES[1])
        for name, address in zip(NAMES, ADDRESSES, strict=True):
            run("ip", "-n", name, "addr", "add", f"{address}/24", "dev", "eth0")
            for link in ("eth0", "lo"):
                run("ip", "-n", name, "link", "set", link, "up")
        yield


@contextmanager
def beside(command: Sequence[object]) -> Iterator[None]:
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            yield
        finally:
            process.kill()


def ours(model: Path, work: Work, split: str) -> float:
    with job(model, work) as (arguments, rate):
        world = f"MASTER_ADDR={ADDRESSES[0]}", "MASTER_PORT=29500", "WORLD_SIZE=2"
        command = *GGUFRUN, *arguments, "threads=1", f"mapping.{split}_size=2"
        with beside([*on(1), "env", *world, "RANK=1", *command]):
            run(*on(0), "env", *world, "RANK=0", *command)
        return rate()


def rpc(folder: Path, model: Path, work: Work, split: str, both_served: bool) -> float:
    """Its tensor split needs a server on each host. A split by layers may also keep one half in the client."""
    hosts, half = (0, 1) if both_served else (1,), (family_of(read_model(model, {})).n_layers + 1) // 2
    with ExitStack() as stack:
        for host in hosts:
            server = folder / "ggml-rpc-server", "-t", 1, "-H", ADDRESSES[host], "-p", RPC_PORT
            stack.enter_context(beside([*on(host), *server]))
        time.sleep(1)  # for them to listen
        servers = ",".join(f"{ADDRESSES[host]}:{RPC_PORT}" for host in hosts)
        flags = "-t", 1, "--rpc", servers, "-sm", SPLITS[split], "-ngl", 999 if both_served else half
        return theirs(folder, model, work, *flags, inside=on(0))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("peer", type=Path)
    parser.add_argument("--splits", nargs="+", choices=SPLITS, default=list(SPLITS))
    parser.add_argument("--work", nargs="+", choices=["decode", "prefill"], default=["decode", "prefill"])
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()

    with two_hosts():
        for split in given.splits:
            for name in given.work:
                case = given.model, WORK[name], split
                contestants = {"ggufrun": partial(ours, *case), "two servers": partial(rpc, given.peer, *case, True)}
                if split == "pp":
                    contestants["client and server"] = partial(rpc, given.peer, *case, False)
                rates = medians(f"{split} {name}", contestants, given.rounds)
                print(f"{split}=2 {name}: {rates.pop('ggufrun') / max(rates.values()):.2f}x RPC", flush=True)


if __name__ == "__main__":
    main()
