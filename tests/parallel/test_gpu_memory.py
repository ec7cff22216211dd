"""What takes memory beside the weights and the KV cache."""

import resource
import weakref
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from launcher import Engine
from models.layers.vocabulary import Logits
from models.ops.logits import peaks
from models.ops.reference.kernels import ReferenceKernels
from parallel.machine import hardware, memory
from parallel.place import Place
from parallel.planner.workspace import sampling_bytes
from parallel.worker import sampler
from parallel.worker.profile_run import heaviest_rows


class Peak(TorchDispatchMode):
    """Of the bytes in the tensors that operations give."""

    def __init__(self):
        super().__init__()
        self.alive, self.peak = weakref.WeakKeyDictionary(), 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and not operation.is_view:
                self.alive[tensor.untyped_storage()] = tensor.untyped_storage().nbytes()
        self.peak = max(self.peak, sum(self.alive.values()))
        return result


@pytest.mark.parametrize("tp_size", [1, 8])
def test_the_planner_allows_for_the_heaviest_draw(tp_size):
    vocabulary, rows = 16000, 16
    ids = range(vocabulary // tp_size)
    values = torch.randn(rows, len(ids))
    logits, draws = Logits(values, peaks(ReferenceKernels(), values, 0)), heaviest_rows(rows, sampled=rows)
    with Peak() as seen:
        sampler.sample(logits, ids, vocabulary, draws, ReferenceKernels(), lambda x: torch.stack([x] * tp_size))
    allowed = sampling_bytes(SimpleNamespace(ids=ids, vocabulary=vocabulary), rows, "cpu")
    assert allowed / 3 < seen.peak <= allowed


def test_ranks_that_share_a_gpu_share_its_memory(monkeypatch):
    stand_ins = {"device_count": lambda: 2, "set_device": id, "synchronize": list, "reset_peak_memory_stats": list}
    stand_ins |= {"mem_get_info": lambda: (640, 1000), "memory_reserved": lambda: 0, "max_memory_reserved": lambda: 50}
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    places = [Place(rank, 5, rank, 5) for rank in range(5)]
    devices = [hardware.bind("cuda", 1, place, share_gpus=True) for place in places]
    assert [device.index for device in devices] == [0, 1, 0, 1, 0]
    assert [hardware.sharers(*pair, share_gpus=True) for pair in zip(devices, places, strict=True)] == [3, 2, 3, 2, 3]
    assert memory.vram_left(list, 0, sharers=3) == (640 - 40) // 3 - 50


def test_the_cache_keeps_within_a_limit_on_address_space(zoo):
    """Without the limit it would reserve several GiB, of which it touches only what it uses."""
    limits, metadata = resource.getrlimit(resource.RLIMIT_AS), {"llama": {"context_length": 1 << 20}}
    path, taken = zoo.get("llama").path, memory.psutil.Process().memory_info().vms
    resource.setrlimit(resource.RLIMIT_AS, (taken + (2 << 30), limits[1]))
    try:
        with Engine(path, threads=1, metadata=metadata) as engine:
            assert len(engine.generate("Hello", max_tokens=3, ignore_eos=True)[0]["token_ids"]) == 3
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
