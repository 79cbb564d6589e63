"""Local mixing: part of each FFN's input comes from the two positions before.

A tiny model's attention learns to fetch the last few tokens at a pace that is mostly luck. Giving every FFN those
tokens for free removes that noise from a comparison. It has no parameters and takes no arithmetic.
"""

import torch
import torch.nn.functional as F
from torch import Tensor


def mix_locally(x: Tensor) -> Tensor:
    """The third quarter of the channels is taken from the position before, and the fourth from two before."""
    quarter = x.shape[-1] // 4
    here, one_before, two_before = x.split([x.shape[-1] - 2 * quarter, quarter, quarter], -1)
    return torch.cat([here, _delayed(one_before, 1), _delayed(two_before, 2)], -1)


def _delayed(x: Tensor, positions: int) -> Tensor:
    """(B, T, channels), with zeros at the start."""
    positions = min(positions, x.shape[1])
    return F.pad(x, (0, 0, positions, -positions))
