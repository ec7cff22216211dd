"""Repacked weights give the bits that the file's layout gives, which test_weights.py holds to the gguf package."""

import pytest
import torch
from gguf import GGMLQuantizationType as QuantType

from benchmarks.random_weights import random_weight
from models.ops.cpu import kernels as cpu_kernels
from models.weights.packed import Packed, Repacked
from tests.models.ops.cpu.inputs import fenced

_REPACKED = "Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4 NVFP4"


def repacked(kernels, weight):
    """Its `data` is zeros, so that a kernel which reads that fails."""
    copy = kernels.repack(weight, lambda: None)
    return Repacked(torch.zeros_like(weight.data), weight.type, copy.panels)


@pytest.mark.parametrize("name", _REPACKED.split())
def test_every_product_gives_the_same_bits(kernels, name):
    weight = fenced(random_weight(QuantType[name], 3, 37, 2304))
    x, bias, ids = torch.randn(7, 3, 2304), torch.randn(37), torch.tensor([0, 36, 17, 37, -1, 8], dtype=torch.int32)
    chosen, shares = torch.rand(7, 4).argsort()[:, :3].int(), torch.rand(7, 3)

    def results(weight):
        return [
            *(kernels.matmul(x[:tokens, 0], weight[1], bias) for tokens in range(1, 8)),
            kernels.head_matmul(x[:, 1:], weight[1:], False),
            kernels.head_matmul(x[..., :37], weight, True),
            kernels.to_experts(x[:, 0], weight, chosen, 0),
            kernels.from_experts(x, weight, chosen, 0, shares),
            kernels.embed(ids, weight[2], 0),
        ]

    assert all(map(torch.equal, results(repacked(kernels, weight)), results(weight)))


@pytest.mark.parametrize("shape", [(100, 512), (5, 7, 512), (2, 100, 512)])
def test_a_cut_of_columns_is_repacked_in_parts_and_each_is_released(kernels, monkeypatch, shape):
    monkeypatch.setattr(cpu_kernels, "_REPACKED_AT_ONCE", 5000)
    whole, releases = random_weight(QuantType.Q4_K, *shape), []
    weight = Packed(whole.data[..., 144:], whole.type)
    copy = kernels.repack(weight, lambda: releases.append(None))
    if len(shape) == 2:
        copy, weight = copy[None], weight[None]
    x = torch.randn(2, weight.shape[0], 256)
    assert torch.equal(kernels.head_matmul(x, copy, False), kernels.head_matmul(x, weight, False))
    assert len(releases) > 2


@pytest.mark.parametrize(
    ("index", "stays"),
    [
        (slice(5), True),
        (slice(32, 70), True),
        (slice(-38, None), True),
        (slice(-32, None), False),
        ((slice(8, 16), slice(None)), False),
        ((..., slice(8, None), slice(None)), False),
        ([0, 2], False),
        (slice(3, 70), False),
        (slice(0, 70, 2), False),
        (torch.arange(3), False),
    ],
    ids=str,
)
def test_rows_stay_repacked_only_from_the_start_of_a_band(kernels, index, stays):
    weight, x = random_weight(QuantType.Q8_0, 70, 64), torch.randn(2, 64)
    part = kernels.repack(weight, lambda: None)[index]
    assert isinstance(part, Repacked) == stays
    assert torch.equal(kernels.matmul(x, part), kernels.matmul(x, weight[index]))


@pytest.mark.parametrize(("kind", "rows"), [(QuantType.F16, 4), (QuantType.IQ1_S, 4), (QuantType.Q4_K, 0)])
def test_what_gains_nothing_is_left(kernels, kind, rows):
    assert kernels.repack(random_weight(kind, rows, 256), lambda: None) is None
