"""Compile the Triton kernels at Llama-8B's and DeepSeek-R1's shapes, with no GPU, and print what each one uses.

    python benchmarks/triton_resources.py [--targets 80 90] [--dtype bfloat16] [--only REGEX]

Exits with 1 if a kernel spills registers or needs more shared memory than every card from Ampere on has.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any
from unittest import mock

import torch
import triton
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as QuantType
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from models.batch import Batch
from models.cache import CacheShape
from models.kernels.interface import Rotation, Routing
from models.kernels.triton.formats import TYPES
from models.kernels.triton.kernels import TritonKernels
from models.weights.packed import Packed

MOST_SHARED = 99 << 10  # sm_86 and sm_89

Case = tuple[str, Callable[[], object]]
_empty = partial(torch.empty, device="meta")


@dataclass(frozen=True)
class Resources:
    registers: int
    spilled: int  # bytes a thread
    shared: int
    loads: Counter[int]  # instructions that read global memory, by their width in bits
    tensor_cores: Counter[str]

    @property
    def fits(self) -> bool:
        return not self.spilled and self.shared <= MOST_SHARED

    def __str__(self) -> str:
        loads = " ".join(f"{count}x{bits}" for bits, count in sorted(self.loads.items(), reverse=True))
        cores = " ".join(f"{count} {name}" for name, count in self.tensor_cores.items())
        return f"{self.registers:4} {self.spilled:5} {self.shared / 1024:6.1f}  {loads:30} {cores}"


def sources(call: Callable[[], object], capability: int) -> list[tuple[ASTSource, dict[str, Any]]]:
    """What `call` would compile on a card, specialised by the code that Triton runs before a launch."""
    backend, found = make_backend(GPUTarget("cuda", capability, 32)), []

    def intercept(
        kernel: triton.JITFunction, *args: Any, grid: tuple[int, ...], warmup: bool, **constants: Any
    ) -> None:
        assert grid[0] < 1 << 31 and all(size < 1 << 16 for size in grid[1:])
        bound = create_function_from_signature(kernel.signature, kernel.params, backend)(*args, **constants)
        options, signature, constexprs, attributes = kernel._pack_args(backend, constants, *bound)
        found.append((ASTSource(kernel, signature, constexprs, attributes), vars(options)))

    with mock.patch.object(triton.JITFunction, "run", intercept):
        call()
    return found


def measure(source: ASTSource, options: dict[str, Any], capability: int) -> Resources:
    compiled = triton.compile(source, GPUTarget("cuda", capability, 32), options)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    registers, stack = (int(re.findall(rf"{name}:(\d+)", usage)[0]) for name in ("REG", "STACK"))
    ptx = compiled.asm["ptx"]
    loads = Counter(int(n or 1) * int(bits) for n, bits in re.findall(r"ld\.global\S*?(?:\.v(\d))?\.[a-z](\d+)\s", ptx))
    loads.update(8 * int(size, 0) for size in re.findall(r"cp\.async\.c[ag]\.shared\.global[^,]*,[^,]*, (\w+)", ptx))
    cores = Counter(re.findall(r"\b(wgmma|mma)\.(?:mma_async|sync)", ptx))
    return Resources(registers, stack, compiled.metadata.shared, loads, cores)


def _packed(kind: QuantType, *shape: int) -> Packed:
    block, size = GGML_QUANT_SIZES[kind]
    return Packed(_empty(*shape[:-1], shape[-1] // block * size, dtype=torch.uint8), kind)


def _batch(tokens: int, sequences: int) -> Batch:
    return Batch(_empty(Batch.size(tokens, sequences, 8192), dtype=torch.int32), tokens, sequences)


def weighted_cases(kernels: TritonKernels, kind: QuantType) -> Iterator[Case]:
    """Every kernel and tile of one type. Other shapes of these models compile to the same code."""
    name, packed = kind.name, partial(_packed, kind)
    yield f"{name} embed", partial(kernels.embed, _empty(1, dtype=torch.int32), packed(128256, 4096), 0)
    for rows, columns in (14336, 4096), (1024, 4096):
        yield f"{name} matmul 1x{rows}x{columns}", partial(kernels.matmul, _empty(1, columns), packed(rows, columns))
    for tokens in 16, 64, 2048:
        yield f"{name} matmul {tokens}x14336x4096", partial(kernels.matmul, _empty(tokens, 4096), packed(14336, 4096))
    heads = packed(128, 128, 512)
    yield f"{name} heads 1", partial(kernels.head_matmul, _empty(1, 128, 512), heads, False)
    for tokens in 1, 64, 2048:
        yield f"{name} transposed {tokens}", partial(kernels.head_matmul, _empty(tokens, 128, 128), heads, True)
    for tokens in 1, 64, 2048, 8192:
        arguments = _empty(tokens, 7168), packed(256, 2048, 7168), _empty(tokens, 8, dtype=torch.int32), 0
        yield f"{name} experts {tokens}", partial(kernels.to_experts, *arguments)


def plain_cases(kernels: TritonKernels, tokens: int = 512) -> Iterator[Case]:
    attentions = {
        "llama": (32, CacheShape(8, 128, 128)),
        "latent": (128, CacheShape(1, 576, 512, values_in_keys=True)),
        "expanded": (16, CacheShape(16, 192, 128, transient=True)),
    }
    cache_types = {"": kernels.dtype, "int8 ": torch.int8}
    for (kind, dtype), (name, (heads, shape)) in product(cache_types.items(), attentions.items()):
        cache = shape.allocate(8192, dtype, torch.device("meta"))
        for phase, batch in ("decode", _batch(1, 1)), ("prefill", _batch(tokens, 2)):
            q = _empty(batch.n_tokens, heads, shape.key_size)
            arguments = q, cache, batch, 0.1, heads // shape.heads, 0
            yield f"attention {kind}{name} {phase}", partial(kernels.attention, *arguments)
    for name, heads, size in ("llama", 8, 128), ("latent", 1, 64):
        x, rotation = _empty(tokens, heads, size), Rotation(_empty(tokens, size // 2), _empty(tokens, size // 2), True)
        yield f"rope {name}", partial(kernels.rope, x, rotation)
        for kind, dtype in cache_types.items():
            pages = CacheShape(heads, size, size).allocate(8192, dtype, torch.device("meta")).keys
            yield f"store {kind}{name} keys", partial(kernels.store, x, pages, _batch(tokens, 2).slots, rotation)
            yield f"store {kind}{name} values", partial(kernels.store, x, pages, _batch(tokens, 2).slots)
    for width in 512, 1536, 4096, 7168:
        yield f"norm {width}", partial(kernels.norm, _empty(tokens, width), _empty(width), None, 1e-6, False)
    yield "swiglu", partial(kernels.swiglu, _empty(tokens, 8, 2048), _empty(tokens, 8, 2048))
    yield "add", partial(kernels.add, _empty(tokens, 7168), _empty(tokens, 7168))
    yield "concat", partial(kernels.concat, _empty(tokens, 128, 512), _empty(tokens, 128, 64))
    for groups in 1, 8:
        routing = Routing(8, True, True, 2.5, groups, min(groups, 4))
        yield f"route {groups} groups", partial(kernels.route, _empty(tokens, 256), _empty(256), routing)
    down, chosen = _packed(QuantType.IQ1_S, 256, 7168, 2048), _empty(1, 8, dtype=torch.int32)
    yield "from experts", partial(kernels.from_experts, _empty(1, 8, 2048), down, chosen, 0, _empty(1, 8))


def cases(dtype: torch.dtype) -> Iterator[Case]:
    kernels = TritonKernels(dtype)
    yield from plain_cases(kernels)
    for kind in sorted(TYPES):
        yield from weighted_cases(kernels, kind)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--targets", type=int, nargs="+", default=[80, 90], help="compute capabilities")
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument("--only", default="", help="a regular expression that the name of a case must contain")
    arguments = parser.parse_args()

    print(f"{'case':32} {'kernel':13} sm regs spill    KiB  {'global loads (count x bits)':30} tensor cores")
    seen, misfits = set(), 0
    for name, call in cases(getattr(torch, arguments.dtype)):
        for capability in arguments.targets if re.search(arguments.only, name) else ():
            for source, options in sources(call, capability):
                if (key := (source.hash(), capability, options["num_warps"], options["num_stages"])) not in seen:
                    seen.add(key)
                    resources = measure(source, options, capability)
                    misfits += not resources.fits
                    print(f"{name:32} {source.name:13} {capability} {resources}", flush=True)
    print(f"{len(seen)} kernels, of which {misfits} spill or need more than {MOST_SHARED >> 10} KiB of shared memory")
    return 1 if misfits else 0


if __name__ == "__main__":
    sys.exit(main())
