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

# A top-level name, so that a checkout whose `models` shadows the installed one still finds the installed library.
LIBRARY = "_ggufrun_cpu"
SOURCES = Path(__file__).parent / "native"

# Fused multiply-adds are written out. One that the compiler chose in only some loops would let results vary by batch.
_FLAGS = ["-std=gnu11", "-O2", "-ftree-vectorize", "-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing"]
_FLAGS += ["-fPIC", "-fvisibility=hidden"]
_AVX2 = ("-mavx2", "-mfma", "-mf16c")
_AVX512 = (*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl")


@dataclass(frozen=True)
class InstructionSet:
    name: str
    lanes: int
    vnni: bool
    flags: tuple[str, ...]


INSTRUCTION_SETS = (  # fastest first
    InstructionSet("avx512_vnni", 16, True, (*_AVX512, "-mavx512vnni")),
    InstructionSet("avx512", 16, False, _AVX512),
    InstructionSet("avx_vnni", 8, True, (*_AVX2, "-mavxvnni")),
    InstructionSet("avx2", 8, False, _AVX2),
    InstructionSet("portable", 4, False, ()),
)


def source_hash() -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(SOURCES.glob("*.[ch]")))).hexdigest()


def known_instruction_sets() -> list[InstructionSet]:
    """Those that the compiler can emit. The CPU that runs them may not be this one."""
    x86 = platform.machine() == "x86_64"
    return [each for each in INSTRUCTION_SETS if not each.flags or (x86 and accepts(each.flags))]


def build(target: Path, instruction_sets: Sequence[InstructionSet]) -> None:
    """Raises OSError or CalledProcessError if there is no compiler that works."""
    with tempfile.TemporaryDirectory(dir=target.parent) as folder, ThreadPoolExecutor(os.cpu_count()) as pool:
        # On macOS a second OpenMP runtime beside torch's aborts the process.
        openmp = ["-fopenmp"] if platform.system() != "Darwin" and accepts(["-fopenmp"]) else []

        def compile_operations(each: InstructionSet) -> str:
            output = f"{folder}/{each.name}.o"
            defines = [f"-DPATH={each.name}", f"-DLANES={each.lanes}", f"-DVNNI={int(each.vnni)}"]
            _compile([*each.flags, *defines, "-c", str(SOURCES / "operations.c"), "-o", output])
            return output

        objects = pool.map(compile_operations, instruction_sets)
        common = [str(path) for path in sorted(SOURCES.glob("*.c")) if path.name != "operations.c"]
        common.append(f'-DSOURCE_HASH="{source_hash()}"')
        _compile([*openmp, *common, *objects, "-shared", "-lm", "-o", f"{folder}/library"])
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
