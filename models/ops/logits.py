"""The passes over whole rows of logits that sampling makes."""

import math

import torch
from torch import Tensor

from models.ops.operation import operation

_MOST_NOISY = 1 << 22  # logits at a time, since each takes several float64 values


@operation()
def peaks(logits: Tensor, first: int) -> Tensor:
    """[T, V] -> float64 [T, 3]: a row's log-sum-exp, then the id and the value of its first largest logit.

    Ids start at `first`. The log-sum-exp is finite only if the whole row is.
    """
    best, index = logits.max(-1, keepdim=True)
    shifted = logits - best
    # Zero times the least logit adds nothing, unless that is not finite.
    total = shifted.amin(-1).mul_(0) + shifted.exp_().sum(-1).log_() + best[:, 0]
    return torch.stack([column.double() for column in (total, index[:, 0] + first, best[:, 0])], 1)


@operation()
def noisy_peaks(scaled: Tensor, keys: Tensor, floors: Tensor, first: int) -> tuple[Tensor, Tensor]:
    """Float64 [T, V] -> where and what each row's largest is, of those that reach its floor, with noise added.

    That is Gumbel noise from a hash of the row's key and the id, which starts at `first`.
    """
    noisy = scaled + _gumbel(keys[:, None], torch.arange(first, first + scaled.shape[1], device=scaled.device))
    best, index = noisy.masked_fill_(~(scaled >= floors[:, None]), -math.inf).max(-1)
    return index, best


@operation()
def draw(logits: Tensor, keys: Tensor, temperatures: Tensor, first: int) -> Tensor:
    """Samples without filters. [T, V] -> float64 [T, 4]: as `peaks` but for the sampled token, and then its merit.

    The merit is its logit over the row's float64 temperature, plus the noise of `noisy_peaks`. At temperature 0 it is
    just the logit.
    """
    ids = torch.arange(first, first + logits.shape[1], device=logits.device)
    rows, at_once = [], max(1, _MOST_NOISY // len(ids))
    for x, key, temperature in zip(*(each.split(at_once) for each in (logits, keys, temperatures)), strict=True):
        temperature, wide = temperature[:, None], x.double()
        noisy = torch.where(temperature > 0, wide / temperature + _gumbel(key[:, None], ids), wide)
        merit, index = noisy.max(-1, keepdim=True)
        rows.append(torch.cat([peaks.plain(x, first)[:, :1], ids[index].double(), wide.gather(1, index), merit], 1))
    return torch.cat(rows)


def _gumbel(keys: Tensor, ids: Tensor) -> Tensor:
    """SplitMix64 in int64, whose products wrap around; the masks make the shifts unsigned."""
    x = (ids + 1) * _signed(0x9E3779B97F4A7C15) + keys
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x ^= (x >> shift).bitwise_and_((1 << 64 - shift) - 1)
        x *= _signed(multiplier)
    uniform = x.bitwise_right_shift_(12).bitwise_and_((1 << 52) - 1).double().add_(0.5).mul_(2.0**-52)
    return uniform.log_().neg_().log_().neg_()


def _signed(value: int) -> int:
    return value - (1 << 64)
