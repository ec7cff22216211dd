"""The GPUs that the planner knows by name. docs/internals/planner.md says how their figures were checked."""

from typing import NamedTuple


class Gpu(NamedTuple):
    size: int  # GB, as it is sold
    free: int  # GiB that a process gets, after ECC and the driver
    bandwidth: int  # GB/s
    tflops: int  # 16-bit matmuls that add in float32, without sparsity
    pcie: int  # GB/s each way
    link: int | None = None  # GB/s each way to the other GPUs of a server, where it has NVLink or Infinity Fabric


CATALOG = {
    "2080 ti": Gpu(11, 10, 616, 54, 16),
    "3060": Gpu(12, 11, 360, 25, 32),
    "3060 ti": Gpu(8, 7, 448, 32, 32),
    "3070": Gpu(8, 7, 448, 41, 32),
    "3070 ti": Gpu(8, 7, 608, 43, 32),
    "3080": Gpu(10, 9, 760, 60, 32),
    "3080 ti": Gpu(12, 11, 912, 68, 32),
    "3090": Gpu(24, 23, 936, 71, 32),
    "3090 ti": Gpu(24, 23, 1008, 80, 32),
    "4060": Gpu(8, 7, 272, 30, 16),
    "4060 ti": Gpu(16, 15, 288, 44, 16),
    "4070": Gpu(12, 11, 504, 58, 32),
    "4070 super": Gpu(12, 11, 504, 71, 32),
    "4070 ti": Gpu(12, 11, 504, 80, 32),
    "4070 ti super": Gpu(16, 15, 672, 88, 32),
    "4080": Gpu(16, 15, 717, 97, 32),
    "4080 super": Gpu(16, 15, 736, 104, 32),
    "4090": Gpu(24, 23, 1008, 165, 32),
    "5060": Gpu(8, 7, 448, 38, 32),
    "5060 ti": Gpu(16, 15, 448, 47, 32),
    "5070": Gpu(12, 11, 672, 62, 64),
    "5070 ti": Gpu(16, 15, 896, 88, 64),
    "5080": Gpu(16, 15, 960, 113, 64),
    "5090": Gpu(32, 31, 1792, 210, 64),
    "7900 xtx": Gpu(24, 23, 960, 123, 32),
    "a4000": Gpu(16, 15, 448, 77, 32),
    "a5000": Gpu(24, 23, 768, 111, 32),
    "a6000": Gpu(48, 47, 768, 155, 32),
    "6000 ada": Gpu(48, 47, 960, 364, 32),
    "pro 6000": Gpu(96, 94, 1792, 504, 64),
    "t4": Gpu(16, 14, 300, 65, 16),
    "l4": Gpu(24, 22, 300, 121, 32),
    "a10": Gpu(24, 22, 600, 125, 32),
    "a30": Gpu(24, 23, 933, 165, 32),
    "a40": Gpu(48, 44, 696, 150, 32),
    "l40": Gpu(48, 44, 864, 181, 32),
    "l40s": Gpu(48, 44, 864, 362, 32),
    "v100": Gpu(32, 31, 900, 125, 16, 150),
    "v100 pcie": Gpu(32, 31, 900, 112, 16),
    "a100": Gpu(80, 78, 2039, 312, 32, 300),
    "a100 pcie": Gpu(80, 78, 1935, 312, 32),
    "h100": Gpu(80, 78, 3350, 989, 64, 450),
    "h100 pcie": Gpu(80, 78, 2000, 756, 64),
    "h100 nvl": Gpu(94, 91, 3900, 835, 64),
    "h200": Gpu(141, 139, 4800, 989, 64, 450),
    "h200 nvl": Gpu(141, 139, 4800, 835, 64),
    "b200": Gpu(180, 176, 8000, 2250, 64, 900),
    "mi300x": Gpu(192, 190, 5300, 1307, 64, 448),
    "mi325x": Gpu(256, 253, 6000, 1307, 64, 448),
}
# GB/s of the models that are also made in another size, with other memory.
OTHER_SIZES = {("a100", 40): 1555, ("3060", 8): 240, ("3080", 12): 912}
