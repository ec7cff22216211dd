import gc

import pytest
import torch
from gguf import GGMLQuantizationType as QuantType

from benchmarks.random_weights import random_weight
from models.batch import Batch
from models.huge_pages import map_memory
from models.ops.cpu import tape
from models.ops.cpu.kernels import CpuKernels
from models.ops.cpu.library import installed_library
from models.ops.cpu.pool import Pool
from models.ops.routing import Routing
from models.state.paged import CacheShape
from tests.models.ops.cpu.inputs import filled_cache


@pytest.fixture
def kernels():
    return CpuKernels(installed_library())


def test_a_replay_follows_its_buffers(kernels):
    table, experts = random_weight(QuantType.Q8_0, 9, 256), random_weight(QuantType.Q4_K, 9, 256, 256)
    static = Batch(torch.zeros(Batch.size(2, 2, 100), dtype=torch.int32), 2, 2)
    cache = CacheShape(4, 64, 64).allocate(100, torch.float16, torch.device("cpu"))

    def step():
        x = kernels.embed(static.tokens, table, 0)
        for _ in range(3):
            heads = kernels.norm(x, torch.full((256,), 0.5), None, 1e-5, False).unflatten(1, (4, 64))
            kernels.store(heads, cache.keys, static.slots)
            x = kernels.add(x, kernels.attention(heads, cache, static, 0.1, 1, 0).flatten(1))
            kernels.on_host(lambda x=x: x.mul_(0.01))
            chosen, shares = kernels.route(kernels.matmul(x, table), None, Routing(2))
            x = kernels.from_experts(kernels.to_experts(x, experts, chosen, 0), experts, chosen, 0, shares)
        return x

    replay = kernels.record(step)
    gc.collect()
    for token, spans in enumerate([[(0, 1), (5, 1)], [(1200, 1), (64, 1)], [(17, 1), (90, 1)]]):
        batch, contents = filled_cache(CacheShape(4, 64, 64), torch.float16, spans)
        cache.keys[: len(contents.keys)], cache.values[: len(contents.keys)] = contents.keys, contents.values
        static.buffer[: len(batch.buffer)] = batch.buffer
        static.tokens[0] = token
        assert torch.equal(replay(), step())


def test_recording_runs_nothing(kernels):
    pages, actions = torch.zeros(1, 1, 16, 4), []

    def step():
        kernels.store(torch.ones(1, 1, 4), pages, torch.zeros(1, dtype=torch.int32))
        kernels.on_host(lambda: actions.append(pages.sum().item()))
        return pages

    replay = kernels.record(step)
    assert not actions and not pages.any()
    replay()
    assert actions == [4]


def test_recordings_share_memory_and_leave_eager_results_alone(kernels):
    x, addresses = torch.ones(4, 100), set()

    def step():
        total = x
        for _ in range(50):
            total = kernels.add(total, x)
            addresses.add(total.data_ptr())
        return total

    replays = [kernels.record(step) for _ in range(3)]
    eager = kernels.add(x, x)
    assert len(addresses) == 2
    assert all(replay().eq(51).all() for replay in replays)
    assert eager.eq(2).all()


def test_a_failed_recording_leaves_the_kernels_eager(kernels):
    with pytest.raises(ZeroDivisionError):
        kernels.record(lambda: 1 / 0)
    assert kernels.add(torch.ones(1, 1), torch.ones(1, 1)).item() == 2


def test_a_tape_resumes_where_it_ran_out_of_scratch(kernels):
    weight, x = random_weight(QuantType.Q8_0, 3, 1 << 16), torch.randn(30, 1 << 16)
    pages, slots = torch.zeros(1, 1, 16, 1), torch.zeros(1, dtype=torch.int32)

    def step():
        kernels.store(kernels.add(pages[0, 0, :1], torch.ones(1, 1))[None], pages, slots)
        return kernels.matmul(x, weight)

    replayed = kernels.record(step)()
    assert pages.sum() == 1
    assert torch.equal(replayed, kernels.matmul(x, weight))


def test_scratch_that_cannot_be_had_is_a_memory_error(kernels, monkeypatch):
    weight, x = random_weight(QuantType.Q8_0, 3, 1 << 16), torch.ones(30, 1 << 16)
    monkeypatch.setattr(tape, "map_memory", lambda size: map_memory(size << 36))
    with pytest.raises(MemoryError, match="CPU kernels"):
        kernels.matmul(x, weight)
    assert kernels.add(x, x).eq(2).all()


def test_the_pool_lends_memory_again_only_when_its_last_view_is_gone():
    pool = Pool()
    view = pool.empty((10, 10), torch.float32)[0]
    address = view.data_ptr()
    assert pool.empty((10,), torch.int32).data_ptr() >= address + 400
    del view
    assert pool.empty((10,), torch.int32).data_ptr() == address
    assert pool.empty((1 << 27,), torch.float32).numel() == 1 << 27
