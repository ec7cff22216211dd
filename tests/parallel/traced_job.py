"""Under torchrun: run a mixed load on several mappings, and write down each rank's calls to torch.distributed."""

import atexit
import json
import os
import random
import sys
from pathlib import Path
from types import SimpleNamespace

import torch.distributed as dist

from launcher import Engine
from parallel.comm import links
from parallel.comm.world import World

links.CpuCollectives = lambda group, stopwatch, hosts: links.Collectives(group, stopwatch)  # as on GPUs
links.Pipes = lambda capacity: SimpleNamespace(**dict.fromkeys(["open", "send", "receive", "close"], lambda *_: None))

model, folder, *layouts = sys.argv[1:]
calls = []
atexit.register(lambda: Path(folder, f"{os.environ['RANK']}.json").write_text(json.dumps(calls)))


def trace(name, kind, tensor_at):
    original = getattr(dist, name)

    def traced(*arguments, group=None):
        tensor = arguments[tensor_at]
        members = [arguments[1]] if kind in ("send", "receive") else dist.get_process_group_ranks(group)
        result = original(*arguments, group=group)
        calls.append([kind, group.group_name, members, list(tensor.shape), str(tensor.dtype)])
        return result

    setattr(dist, name, traced)


def post_bytes(world, body, peers, real=World.post_bytes):
    peers = list(peers)
    calls.extend(["send", None, [peer], len(body)] for peer in peers)
    return real(world, body, peers)


def receive_bytes(world, peer, real=World.receive_bytes):
    body = real(world, peer)  # a worker's last one raises, when the job ends
    calls.append(["receive", None, [peer], len(body)])
    return body


World.post_bytes, World.receive_bytes = post_bytes, receive_bytes
trace("isend", "send", 0)
trace("irecv", "receive", 0)
trace("all_reduce", "all_reduce", 0)
trace("all_gather", "all_gather", 1)

pick = random.Random(0)
rows = [{"prompt_ids": pick.choices(range(3, 290), k=pick.randint(1, 50))} for _ in range(6)]
for layout in layouts:
    pp_size, tp_size = map(int, layout.split("x"))
    limits = {"max_batch_tokens": 20, "context": 64, "cache_tokens": 128}
    with Engine(model, threads=1, mapping={"pp_size": pp_size, "tp_size": tp_size}, engine=limits) as engine:
        engine.generate(rows, max_tokens=6, temperature=2, top_p=0.95, seed=0)
        engine.score(rows[:2])
        engine.report()
