import gguf
import torch
from torch import Tensor

from models.weights.packed import Packed

TYPES = frozenset(gguf.quants._type_traits) | {gguf.GGMLQuantizationType.F32, gguf.GGMLQuantizationType.F16}


def dequantize(weight: Packed) -> Tensor:
    if not weight.data.numel():
        return torch.zeros(weight.shape)
    return torch.from_numpy(gguf.quants.dequantize(weight.data.contiguous().numpy(), weight.type).copy())
