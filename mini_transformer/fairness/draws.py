"""Whether a constructor's values are a plain random draw: independent, centred on zero, and at any scale."""

import math

import torch
from torch import Tensor

CHANCE = 6  # standard deviations, past which a figure is not put down to chance
ROWS = 256  # of a matrix, which are enough to show its structure


def is_plain_draw(first: Tensor, second: Tensor) -> bool:
    """They are one tensor, as built from two seeds."""
    if first.shape != second.shape:
        return True
    first, second = first.double().squeeze(), second.double().squeeze()
    shared = (first * second).sum() / (first.norm() * second.norm())  # high for a constant, or identity plus noise
    if torch.equal(first, second) or not abs(shared) < CHANCE / math.sqrt(first.numel()):
        return False
    if (first == 0).double().mean() > 0.1:
        return False
    return first.ndim < 2 or _has_independent_rows(first.reshape(-1, *first.shape[-2:])[0])


def _has_independent_rows(matrix: Tensor) -> bool:
    """Independent rows of n values have a mean squared cosine of 1 / n. Orthogonal ones have 0, and a low rank more."""
    rows = (matrix if matrix.shape[0] <= matrix.shape[1] else matrix.T)[:ROWS]
    unit, pairs = torch.nn.functional.normalize(rows, dim=1, eps=1e-300), math.comb(len(rows), 2)
    if pairs < 6:  # too few to tell
        return True
    overlap = float((unit @ unit.T).triu(1).square().sum()) * rows.shape[1] / pairs
    return 1e-3 < overlap < 1.25 + 2 * CHANCE / math.sqrt(pairs)
