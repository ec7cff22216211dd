"""A sample of benchmarks/triton_resources.py: the compiler, given what the Python wrappers pass, with no GPU."""

import pytest
import torch
from gguf import GGMLQuantizationType as QuantType

from benchmarks.triton_resources import cases, measure, plain_cases, sources
from models.kernels.triton import unpack_linear
from models.kernels.triton.formats import TYPES
from models.kernels.triton.kernels import TritonKernels
from models.weights.packed import Packed

SAMPLE = [
    ("Q4_K matmul 2048x14336x4096", torch.bfloat16, 90, "wgmma"),
    ("Q6_K matmul 16x14336x4096", torch.float16, 80, "mma"),
    ("IQ1_S experts 2048", torch.bfloat16, 80, "mma"),
    ("Q5_K transposed 64", torch.bfloat16, 90, "wgmma"),
    ("BF16 matmul 64x14336x4096", torch.float32, 80, None),  # with tensor cores it would be tf32
    ("attention llama prefill", torch.bfloat16, 80, "mma"),
    ("attention expanded prefill", torch.float16, 90, "wgmma"),
    ("attention int8 latent decode", torch.bfloat16, 80, "mma"),
    ("store int8 llama keys", torch.bfloat16, 80, None),
    ("attention latent decode", torch.bfloat16, 90, "mma"),
    *((name, torch.bfloat16, 80, None) for name in ("from experts", "route 8 groups", "norm 7168", "swiglu", "add")),
    *((name, torch.bfloat16, 90, None) for name in ("Q8_0 embed", "rope llama", "store llama keys", "concat")),
    *((f"{kind.name} experts 1", torch.bfloat16, 80 + kind % 2 * 10, None) for kind in sorted(TYPES)),
]


def compiled(name, dtype, capability):
    found = [measure(*source, capability) for source in sources(dict(cases(dtype))[name], capability)]
    assert found
    return found


@pytest.mark.parametrize(("name", "dtype", "capability", "instruction"), SAMPLE, ids=str)
def test_kernels_fit_the_card(name, dtype, capability, instruction):
    kernels = compiled(name, dtype, capability)
    assert all(kernel.fits for kernel in kernels), kernels
    assert {used for kernel in kernels for used in kernel.tensor_cores} == {instruction} - {None}


def test_decode_reads_aligned_blocks_in_the_widest_loads_and_unpacks_in_registers():
    [kernel] = compiled("Q4_K matmul 1x14336x4096", torch.bfloat16, 90)
    assert set(kernel.loads) == {128}
    assert kernel.shared <= 128  # only the last sum crosses warps


def specialisations(calls):
    return {source.hash() for call in calls for source, _ in sources(call, 90)}


def test_the_number_of_tokens_causes_no_compilation():
    kernels = TritonKernels(torch.bfloat16)
    first, *others = (specialisations(dict(plain_cases(kernels, tokens)).values()) for tokens in (512, 3, 17, 70001))
    assert all(other == first for other in others)


def test_the_start_up_check_reaches_every_tile_of_the_matmul():
    kernels = TritonKernels(torch.bfloat16)
    weight = Packed(torch.empty(1024, 16 * 144, dtype=torch.uint8, device="meta"), QuantType.Q4_K)

    def with_tokens(counts):
        return specialisations(lambda n=n: kernels.matmul(torch.empty(n, 4096, device="meta"), weight) for n in counts)

    assert with_tokens(kernels.token_counts) == with_tokens([*range(1, 140), 1 << 17])


def test_a_changed_unpacking_function_misses_the_disk_cache(monkeypatch):
    calls = [dict(cases(torch.bfloat16))["Q4_K embed"]]
    before = specialisations(calls)
    monkeypatch.setattr(unpack_linear.q4_k, "hash", "of another source")
    assert specialisations(calls) != before
