"""`kernels=triton` as users meet it: the choice, the start-up check, and whole models."""

import os
from unittest import mock

import pytest
import torch
from gguf import GGMLQuantizationType as QuantType

from models.cache import CacheShape
from models.errors import UserError
from models.kernels import select
from models.kernels.interface import AttentionShape
from models.kernels.triton import launch
from models.kernels.triton.kernels import TritonKernels
from tests.running import GGUFRUN, run, write_rows
from tests.zoo import EXACT_TOLERANCE, TEXT

ATTENTION = ("attention", AttentionShape(2, CacheShape(2, 32, 32), 2, 1))
NEEDS = {("matmul", QuantType.Q4_0), ("add", None), ATTENTION}


def choose(name, device, dtype=torch.float16, needs=NEEDS):
    return select.select_kernels(name, torch.device(device), dtype, dtype, needs)


def test_a_cpu_needs_the_interpreter():
    with pytest.raises(UserError, match="TRITON_INTERPRET=1"):
        choose("triton", "cpu")


def test_bfloat16_passes_the_start_up_check(device):
    """Its rounding is the coarsest, and unquantized weights have the tightest tolerance."""
    needs = {("matmul", QuantType.F16), ATTENTION, ("store", None)}
    kernels, fallbacks = choose("triton", device, torch.bfloat16, needs)
    assert isinstance(kernels, TritonKernels) and fallbacks == []


@pytest.mark.parametrize(("broken", "label"), [("_matvec", "matmul Q4_0"), ("_merge", "attention")])
@pytest.mark.parametrize("fault", ["raises", "writes nothing"])
def test_one_broken_variant_is_caught(device, broken, label, fault):
    def faulty(kernel, *args, run=launch.run, **constants):
        if kernel.__name__ != broken:
            run(kernel, *args, **constants)
        elif fault == "raises":
            raise RuntimeError("ptxas failed")

    needs = {need for need in NEEDS if need[0] in ("add", label.split()[0])}
    with mock.patch.object(launch, "run", faulty), pytest.raises(UserError, match=f"reference for {label}\\."):
        choose("triton", device, torch.float32, needs)


# One layer of each kind, because the interpreter is slow.
@pytest.mark.parametrize(("family", "layers", "ranks"), [("llama", 1, 2), ("deepseek-v3", 2, 1)])
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_whole_model(zoo, tmp_path, where, family, layers, ranks):
    if where == "cuda" and torch.cuda.device_count() < ranks:
        pytest.skip(f"needs {ranks} GPU(s)")
    specimen = zoo.dequantized(family, "Q4_0", layers)
    rows = write_rows(tmp_path / "in.jsonl", [{"prompt_ids": TEXT[:5]}])
    # A step of three tokens takes the prefill kernels, and a shorter one the matrix-vector kernel.
    settings = ["task=score", "kernels=triton", "dtype=float32", "engine.max_batch_tokens=3", f"device={where}"]
    environment = os.environ | {"TRITON_INTERPRET": str(int(where == "cpu"))}
    done = run(
        *GGUFRUN, f"model={specimen.path}", f"input={rows}", f"mapping.tp_size={ranks}", *settings, env=environment
    )
    assert done.status == 0, done.err
    assert done.rows[0]["logprobs"] == pytest.approx(specimen.logprobs[:4], abs=EXACT_TOLERANCE)
