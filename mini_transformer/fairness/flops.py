"""torch's FLOP counter, with the matrix products that it takes to be free. Each formula gets its tensors' shapes."""

import math
from typing import Any

import torch
from torch import Size
from torch.utils.flop_counter import FlopCounterMode

aten = torch.ops.aten


def _grouped(left: Size, right: Size, *_: Any, **__: Any) -> int:
    """Each row meets one group's matrix, unless both sides are stacks."""
    stacks = left[0] if len(left) == len(right) == 3 else 1
    return 2 * stacks * left[-2] * left[-1] * right[-1]


def _attention(query: Size, key: Size, value: Size, *_: Any, **__: Any) -> int:
    return 2 * math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])


def _bilinear(first: Size, weight: Size, *_: Any, out_shape: Size, **__: Any) -> int:
    return 2 * math.prod(out_shape) * math.prod(weight[1:])


def _distances(points: Size, *_: Any, out_shape: Size, **__: Any) -> int:
    return 2 * math.prod(out_shape) * points[-1]


def _times_vector(left: Size, *_: Any, **__: Any) -> int:
    return 2 * math.prod(left)


def _biased_times_vector(bias: Size, left: Size, *_: Any, **__: Any) -> int:
    return 2 * math.prod(left)


def _summed_products(bias: Size, left: Size, right: Size, *_: Any, **__: Any) -> int:
    return 2 * math.prod(left) * right[-1]


def _bag(table: Size, indices: Size, *rest: Any, **__: Any) -> int:
    """A plain lookup is free. A weighted sum of rows is a product with a sparse matrix."""
    is_weighted = len(rest) > 4 and rest[4] is not None
    return 2 * math.prod(indices) * table[-1] if is_weighted else 0


FORMULAS = {
    aten._grouped_mm: _grouped,
    aten._scaled_dot_product_flash_attention_for_cpu: _attention,
    aten._trilinear: _bilinear,
    aten._cdist_forward: _distances,
    aten._euclidean_dist: _distances,
    aten.mv: _times_vector,
    aten.dot: _times_vector,
    aten.addmv: _biased_times_vector,
    aten.addbmm: _summed_products,
    aten._embedding_bag: _bag,
    aten._embedding_bag_forward_only: _bag,
}


def flop_counter() -> FlopCounterMode:
    return FlopCounterMode(display=False, custom_mapping=FORMULAS)


COUNTED = frozenset(flop_counter().flop_registry)
