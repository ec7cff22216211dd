"""Compile the C kernels. setup.py runs this file, so it imports only the standard library."""

import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

# A top-level name, so that a checkout whose `models` shadows the installed one still finds the installed library.
LIBRARY = "_ggufrun_cpu"
SOURCES = Path(__file__).parent / "native"

# Fused multiply-adds are written out. One that the compiler chose in only some loops would let results vary by batch.
_FLAGS = ["-std=gnu11", "-O2", "-ftree-vectorize", "-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing"]
_FLAGS += ["-D_GNU_SOURCE", "-fPIC", "-fvisibility=hidden"]
_OPENMP = platform.system() != "Darwin"  # there, a second OpenMP runtime beside torch's aborts the process
_AVX2 = ("-mavx2", "-mfma", "-mf16c")
_AVX512 = (*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl")
_X86, _ARM = ("x86_64",), ("aarch64", "arm64")


@dataclass(frozen=True)
class InstructionSet:
    name: str
    lanes: int
    dot: Literal["vnni", "neon"] | None  # the instruction that sums products of bytes in 32 bits
    flags: tuple[str, ...]
    machines: tuple[str, ...]  # as platform.machine() names them; empty for all


INSTRUCTION_SETS = (  # fastest first
    InstructionSet("avx512_vnni", 16, "vnni", (*_AVX512, "-mavx512vnni"), _X86),
    InstructionSet("avx512", 16, None, _AVX512, _X86),
    InstructionSet("avx_vnni", 8, "vnni", (*_AVX2, "-mavxvnni"), _X86),
    InstructionSet("avx2", 8, None, _AVX2, _X86),
    InstructionSet("neon", 4, "neon", ("-march=armv8.2-a+dotprod",), _ARM),
    InstructionSet("portable", 4, None, (), ()),
)


def source_hash() -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(SOURCES.glob("*.[ch]")))).hexdigest()


def known_instruction_sets() -> list[InstructionSet]:
    """Those that the compiler can emit. The CPU that runs them may not be this one."""
    machine = platform.machine()
    return [each for each in INSTRUCTION_SETS if not each.flags or (machine in each.machines and accepts(each.flags))]


def build(target: Path, instruction_sets: Sequence[InstructionSet], openmp: bool = _OPENMP) -> None:
    """Raises OSError or CalledProcessError if there is no compiler that works."""
    with tempfile.TemporaryDirectory(dir=target.parent) as folder, ThreadPoolExecutor(os.cpu_count()) as pool:
        threads = "-fopenmp" if openmp and accepts(["-fopenmp"]) else "-pthread"

        def compile_operations(each: InstructionSet) -> str:
            output = f"{folder}/{each.name}.o"
            defines = [f"-DPATH={each.name}", f"-DLANES={each.lanes}"]
            defines += [f"-D{dot.upper()}={int(each.dot == dot)}" for dot in ("vnni", "neon")]
            _compile([*each.flags, *defines, "-c", str(SOURCES / "operations.c"), "-o", output])
            return output

        objects = pool.map(compile_operations, instruction_sets)
        common = [str(path) for path in sorted(SOURCES.glob("*.c")) if path.name != "operations.c"]
        common.append(f'-DSOURCE_HASH="{source_hash()}"')
        _compile([threads, *common, *objects, "-shared", "-lm", "-o", f"{folder}/library"])
        Path(folder, "library").replace(target)  # a process that has the old one loaded keeps it


def accepts(flags: Sequence[str]) -> bool:
    """Whether the compiler builds a program with these flags."""
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "probe.c")
        source.write_text("int main(void) { return 0; }\n")
        command = [*_compiler(), *flags, str(source), "-o", f"{folder}/probe"]
        return subprocess.run(command, capture_output=True).returncode == 0


def _compiler() -> list[str]:
    return shlex.split(os.environ.get("CC") or "cc")


def _compile(arguments: list[str]) -> None:
    subprocess.run([*_compiler(), *_FLAGS, *arguments], check=True)
