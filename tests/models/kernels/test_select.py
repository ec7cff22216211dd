import sys

import pytest
import torch
from gguf import GGMLQuantizationType as QuantType

from models.cache import CacheShape, Int8Pages
from models.errors import UserError
from models.kernels import select
from models.kernels.cpu import library
from models.kernels.cpu.kernels import CpuKernels
from models.kernels.interface import AttentionShape, Kernels
from models.kernels.reference.kernels import ReferenceKernels
from models.kernels.samples import random_weight
from tests.models.kernels.cpu.inputs import FLOATS, QUANTIZED

WEIGHTED = {"embed", "matmul", "head_matmul", "to_experts", "from_experts"}
ATTENTION = ("attention", AttentionShape(2, CacheShape(2, 32, 32), 2, 1))
NEEDS = {(name, QuantType.Q4_K if name in WEIGHTED else None) for name in Kernels.__abstractmethods__ - {"attention"}}
NEEDS |= {ATTENTION, ("attention", AttentionShape(2, CacheShape(1, 576, 512, values_in_keys=True), 2, 0))}
FEW = {("matmul", QuantType.Q4_K), ATTENTION}


def choose(name, needs, device="cpu", cache_dtype=torch.float16):
    return select.select_kernels(name, torch.device(device), torch.float32, cache_dtype, needs)


@pytest.mark.parametrize("cache_dtype", [torch.float16, torch.bfloat16, torch.float32, torch.int8])
def test_every_need_passes_its_check(cache_dtype):
    needs = NEEDS | {(name, kind) for name in WEIGHTED for kind in FLOATS + QUANTIZED}
    kernels, fallbacks = choose("auto", needs, cache_dtype=cache_dtype)
    assert isinstance(kernels, CpuKernels) and fallbacks == []


@pytest.mark.parametrize("operation", sorted(Kernels.__abstractmethods__))
@pytest.mark.parametrize("factor", [1.05, torch.nan])
def test_a_wrong_kernel_is_caught(monkeypatch, operation, factor):
    right = getattr(CpuKernels, operation)

    def wrong(self, *arguments):
        result = right(self, *arguments)
        (arguments[1] if operation == "store" else result[1] if operation == "route" else result).mul_(factor)
        return result

    monkeypatch.setattr(CpuKernels, operation, wrong)
    label = f"{operation} Q4_K" if operation in WEIGHTED else operation
    assert choose("auto", NEEDS)[1] == [label]
    with pytest.raises(UserError, match=label):
        choose("cpu", NEEDS)


@pytest.mark.parametrize("operation", ["store", "attention"])
def test_a_kernel_that_is_wrong_only_in_8_bits_is_caught(monkeypatch, operation):
    right = getattr(CpuKernels, operation)

    def wrong(self, x, cache, *rest):
        pages = cache if operation == "store" else cache.values
        return right(self, x * 1.05 if isinstance(pages, Int8Pages) else x, cache, *rest)

    monkeypatch.setattr(CpuKernels, operation, wrong)
    needs = {ATTENTION, ("store", None)}
    assert [choose("auto", needs, cache_dtype=dtype)[1] for dtype in (torch.float16, torch.int8)] == [[], [operation]]


def test_only_a_type_without_a_kernel_runs_on_the_reference():
    kernels, fallbacks = choose("auto", FEW | {("matmul", QuantType.NVFP4)})
    assert fallbacks == ["matmul NVFP4"]
    x = torch.randn(2, 256, generator=torch.Generator().manual_seed(0))
    for kind, expected in [(QuantType.NVFP4, ReferenceKernels()), (QuantType.Q4_K, choose("cpu", FEW)[0])]:
        weight = random_weight(kind, 8, 256)
        assert torch.equal(
            kernels.record(lambda weight=weight: kernels.matmul(x, weight))(), expected.matmul(x, weight)
        )


def test_the_reference_by_name_is_no_fallback():
    kernels, fallbacks = choose("reference", FEW)
    assert isinstance(kernels, ReferenceKernels) and fallbacks == []


def test_cuda_without_triton(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(UserError, match="Install the triton package"):
        choose("triton", FEW, "cuda")
    kernels, fallbacks = choose("auto", FEW, "cuda")
    assert isinstance(kernels, ReferenceKernels) and fallbacks == ["attention", "matmul Q4_K"]
    with pytest.raises(UserError, match="device=cpu"):
        choose("cpu", FEW, "cuda")


def test_without_the_library(monkeypatch, caplog):
    monkeypatch.setattr(library, "LIBRARY", "_never_built")
    monkeypatch.setattr(select, "installed_library", library.installed_library.__wrapped__)
    monkeypatch.setattr(select.logger, "handlers", [caplog.handler])
    monkeypatch.setattr(select.logger, "propagate", False)
    kernels, fallbacks = choose("auto", FEW)
    assert isinstance(kernels, ReferenceKernels) and fallbacks == ["attention", "matmul Q4_K"]
    (warning,) = caplog.messages
    assert "slow" in warning and "C compiler" in warning
    with pytest.raises(UserError, match="C compiler"):
        choose("cpu", FEW)
