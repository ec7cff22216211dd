"""The parts of running on a card that a CPU can stand in for."""

import logging
from contextlib import contextmanager, nullcontext

import pytest
import torch
from gguf import GGMLQuantizationType as QuantType

from launcher import Engine, UserError
from models.ops.cpu.kernels import CpuKernels
from models.ops.graphs import LADDER, Graphs
from models.ops.interface import RecordingFailed
from models.ops.reference.kernels import ReferenceKernels
from models.weights.packed import Packed
from parallel.comm.world import talking_to
from parallel.machine import hardware, memory
from parallel.place import Place
from parallel.worker.profile_run import profile_run
from tests.zoo import NEW_TOKENS, PROMPT, TEXT

ROWS = [{"prompt_ids": PROMPT}, *({"prompt_ids": TEXT[n : 2 * n]} for n in (3, 9, 20, 40))]
SETTINGS = {"threads": 1, "dtype": "float32", "sampling": {"max_tokens": NEW_TOKENS, "ignore_eos": True}}


@pytest.fixture
def ladder(monkeypatch):
    """The CPU's recordings, made as a card's are: at start-up, for a ladder of sizes. Gives the sizes recorded."""
    sizes, record = [], CpuKernels.record

    def noting(kernels, step):
        sizes.append(step.args[0])
        return record(kernels, step)

    monkeypatch.setattr(CpuKernels, "record", noting)
    monkeypatch.setattr(CpuKernels, "recorded_sizes", LADDER)
    monkeypatch.setattr(CpuKernels, "records_ahead", True)
    return sizes


# Latent attention reads a prompt's chunks on the host.
@pytest.mark.parametrize(("family", "prompts"), [("qwen3", [(50, 24), (32, 16), (16, 8)]), ("deepseek-v3", [])])
def test_padding_to_a_recorded_size_changes_no_token(zoo, ladder, family, prompts):
    specimen, sizes = zoo.get(family), [*prompts, (8, 8), (4, 4), (2, 2), (1, 1), 8, 4, 2, 1]
    with Engine(specimen.path, kernels="reference", **SETTINGS) as engine:
        expected = [row["token_ids"] for row in engine.generate(ROWS)]
    with Engine(specimen.path, engine={"max_seqs": 6, "max_batch_tokens": 50}, **SETTINGS) as engine:
        assert ladder == sizes
        for count in (5, 3):
            assert [row["token_ids"] for row in engine.generate(ROWS[:count])] == expected[:count]
    assert expected[0] == specimen.greedy and ladder == sizes


def test_a_failed_capture_falls_back_with_a_warning_or_is_an_error(zoo, ladder, monkeypatch, caplog):
    def fail(kernels, step):
        raise RecordingFailed("operation not permitted")

    monkeypatch.setattr(CpuKernels, "record", fail)
    specimen = zoo.get("llama")
    with caplog.at_level(logging.WARNING), Engine(specimen.path, **SETTINGS) as engine:
        assert engine.generate(ROWS)[0]["token_ids"] == specimen.greedy
        assert engine.report()["fallbacks"] == ["CUDA graphs"] and "operation not permitted" in caplog.text
    with pytest.raises(UserError, match="operation not permitted"):
        Engine(specimen.path, kernels="cpu", **SETTINGS)


@pytest.mark.parametrize("family", ["llama", "deepseek-v3"])
def test_the_profile_run_has_a_full_chunk_at_the_end_of_the_context(zoo, monkeypatch, family):
    with Engine(zoo.get(family).path, engine={"max_batch_tokens": 100, "max_seqs": 7}, **SETTINGS) as engine:
        model, seen = engine._runtime().executor._worker.model, []
        model.stage.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[1].positions.tolist()))
        profile_run(engine._runtime().job, model.stage, model.kernels, model.cache_dtype, model.device)
    assert seen == [[511] * 7, list(range(412, 512))]


@pytest.mark.parametrize(("planned", "left"), [(100, 650 - 120 - 40), (500, 500), (600, 650 - 120 - 10)])
def test_the_cache_takes_what_the_worst_step_leaves(monkeypatch, planned, left):
    peak = [300]
    stand_ins = {"memory_reserved": lambda: 300, "max_memory_reserved": lambda: peak[0]}
    stand_ins |= {"mem_get_info": lambda: (650, 1000), "synchronize": list, "reset_peak_memory_stats": list}
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    assert memory.vram_left(lambda: peak.insert(0, 420), planned) == left


def test_running_out_of_memory_names_the_key(zoo, monkeypatch):
    def fail(*_, **__):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    with Engine(zoo.get("llama").path, **SETTINGS) as engine:
        monkeypatch.setattr(CpuKernels, "swiglu", fail)
        with pytest.raises(UserError, match=r"There is no memory .* 13 tokens\. Lower engine\.max_batch_tokens"):
            engine.generate(ROWS[0])
    monkeypatch.setattr("models.weights.loader.Loader.load", fail)
    with pytest.raises(UserError, match=r"There is no memory .* weights\. Lower memory\.device"):
        Engine(zoo.get("llama").path, kernels="reference", **SETTINGS)


def test_a_rank_takes_the_card_of_its_local_rank(monkeypatch):
    bound = []
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_device", bound.append)
    assert hardware.bind("cuda", 1, Place(3, 4, 1, 2)) == torch.device("cuda", 1) and bound == [1]
    with pytest.raises(UserError, match=r"4 rank.*sees 2"):
        hardware.bind("cuda", 1, Place(0, 4, 0, 4))


@pytest.mark.parametrize(("native", "expected"), [(True, torch.bfloat16), (False, torch.float16)])
def test_auto_takes_bfloat16_only_where_the_card_has_it(monkeypatch, native, expected):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation=True: native or including_emulation)
    assert hardware.dtypes("auto", torch.device("cuda")) == (expected, expected)


def test_an_nccl_error_keeps_its_cause():
    with pytest.raises(UserError, match="No space left"), talking_to("rank 1"):
        raise torch.distributed.DistBackendError("NCCL error: No space left in /dev/shm")


def test_the_reference_does_not_overflow_in_float16():
    ones = Packed(torch.ones(1, 32).view(torch.uint8), QuantType.F32)
    assert ReferenceKernels(torch.float16).matmul(torch.full((1, 32), 3000.0), ones).item() == 96000


def test_a_capture_is_cut_around_work_on_the_host(monkeypatch):
    events, open_graphs, pools = [], [], []

    class Graph(list):
        __hash__, __eq__ = object.__hash__, object.__eq__

        def replay(self):
            events.append(list(self))

    @contextmanager
    def capturing(graph, pool, capture_error_mode):
        open_graphs.append(graph)
        pools.append(pool)
        yield
        open_graphs.pop()

    stand_ins = {"CUDAGraph": Graph, "graph": capturing, "stream": nullcontext}
    for name, stand_in in (stand_ins | {"graph_pool_handle": object, "current_stream": list}).items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(torch, "empty", lambda shape, device: torch.zeros(shape))
    graphs = Graphs()

    def step():
        open_graphs[-1].append("before")
        out = graphs.outside(lambda: events.append("host") or torch.ones(2), (2,))
        open_graphs[-1].append("after")
        return out

    replay = graphs.capture(step)
    assert not events and not open_graphs
    assert replay().tolist() == [1, 1] and events == [["before"], "host", ["after"]]
    assert graphs.outside(lambda: "at once", ()) == "at once"
    other = graphs.capture(step)
    assert len(set(pools)) == 1
    del replay, other
    graphs.capture(step)
    assert len(set(pools)) == 2  # a pool ends with its last graph
