"""Watches a forward pass to find what a part does with each parameter, and what that costs."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Size, Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from mini_transformer.isolation import DispatchMode

aten = torch.ops.aten
# Each product, with where its left operand stands among the arguments. A bias comes before it.
PRODUCTS = {"mm": 0, "bmm": 0, "mv": 0, "_grouped_mm": 0, "addmm": 1, "baddbmm": 1, "addmv": 1}
ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
LOOKUPS = {"embedding", "_embedding_bag", "_embedding_bag_forward_only", "index", "index_select", "gather"}
COPYING = {"clone", "_to_copy", "copy", "cat", "stack", "repeat", "flip", "roll", "constant_pad_nd", "tril", "triu"}
ARITHMETIC = {"add", "sub", "mul", "div", "neg", "where", "masked_fill", "lerp", "addcmul"}
LINEAR = {*COPYING, *ARITHMETIC, *LOOKUPS, "sum", "mean", "index_add", "index_put", "scatter_add", "native_dropout"}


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


COUNTED = FlopCounterMode(display=False, custom_mapping=FORMULAS).flop_registry


class FlopCounter(DispatchMode):
    total = 0

    def call(self, func: Any, args: Any, kwargs: Any) -> Any:
        result = func(*args, **kwargs)
        if formula := COUNTED.get(func.overloadpacket):
            self.total += formula(*args, **kwargs, out_val=result)
        return result


@dataclass(frozen=True)
class Use:
    kind: str  # matrix, embedding, bias, vector (a gain or a few scalars), frozen, or unknown
    fan_in: int = 0  # this and the rest are for a matrix
    shape: tuple[int, int] = (0, 0)  # of each matrix in the tensor
    fan_in_axis: int = 1
    parts: int = 1  # projections that are fused in it, such as gate and up
    output: bool = False  # it writes to the residual stream

    @property
    def fan_out(self) -> int:
        return self.shape[1 - self.fan_in_axis] // self.parts


@dataclass
class _Content:
    """What a tensor's memory holds."""

    from_input: bool = False
    weights: frozenset[str] = frozenset()  # parameters, if it is only those, rearranged, scaled or masked
    derived_from: frozenset[str] = frozenset()  # parameters, if it is any function of those alone
    factors: list[tuple[frozenset[str], Tensor]] = field(default_factory=list)  # if it is a product of two weights
    made_by: frozenset[str] = frozenset()  # matrices, if it is their product with the input and nothing more
    last: dict[str, bool] = field(default_factory=dict)  # the latest weights upstream, and if all since is linear


def memory(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor) and leaf.layout is torch.strided]


def axes(tensor: Tensor) -> list[int]:
    return [size for size in tensor.shape if size != 1]


def _matrix_shape(weight: Tensor, fan_in: int) -> tuple[int, int]:
    """The last two axes, with any others as a batch; unless the fan-in shows that several axes act as one."""
    sizes = axes(weight) if len(axes(weight)) > 1 else list(weight.shape)
    splits = [(math.prod(sizes[:i]), math.prod(sizes[i:])) for i in range(1, len(sizes))]
    last = sizes[-2], sizes[-1]
    return next((shape for shape in (last, *splits) if fan_in in shape), last)


class Tracer(DispatchMode):
    def __init__(self, ffn: nn.Module, x: Tensor, tokens: Tensor) -> None:
        super().__init__()
        self.length = x.shape[1]
        self.parameters = dict(ffn.named_parameters())
        self.names = {memory(weight): name for name, weight in self.parameters.items()}
        self.contents: dict[int, _Content] = defaultdict(_Content)
        self.contents |= {memory(given): _Content(from_input=True) for given in (x, tokens)}
        for name, weight in self.parameters.items():
            trained = frozenset([name] if weight.requires_grad else [])
            self.contents[memory(weight)] = _Content(weights=trained, derived_from=frozenset([name]))
        self.accounted: set[str] = set()  # parameters that met the input in a counted product, or in a lookup
        self.found: dict[str, Use] = {}
        self.read: dict[str, dict[object, int]] = defaultdict(dict)  # by parameter, the size of each piece read
        self.alive: list[Tensor] = []  # so that no memory is used twice

    def call(self, func: Any, args: Any, kwargs: Any) -> Any:
        result = func(*args, **kwargs)
        op, given, made = func.overloadpacket.__name__.rstrip("_"), _tensors((args, kwargs)), _tensors(result)
        if not given or not made:
            return result
        self.alive += [*given, *made]
        if func.is_view or op == "_unsafe_view":
            self._view(op, given[0], made[0])
            return result
        if made[0].numel():
            self._note_reads(op, given, made[0])
        content = self._combine(op, given, made[0])
        if content.from_input and (func.overloadpacket in COUNTED or op in LOOKUPS):
            self.accounted.update(*(self._of(tensor).derived_from for tensor in given))
        if op in PRODUCTS:
            self._product(content, given[: PRODUCTS[op]], *given[PRODUCTS[op] :][:2])
        elif op == ATTENTION:
            query, keys, values = given[:3]
            self._product(content, [], query, keys.mT)
            self._product(content, [], made[0], values)
        elif op == "convolution":
            self._convolution(content, given[1], given[2:], transposed=args[6], groups=args[8])
        elif op in LOOKUPS:
            self._lookup(content, given[0])
        elif op == "add" and any(self._of(tensor).made_by for tensor in given):
            self._biases(given)
            if any(self._of(tensor).weights for tensor in given):
                content.made_by = frozenset().union(*(self._of(tensor).made_by for tensor in given))
        self.contents |= {memory(tensor): content for tensor in made}
        return result

    def _note_reads(self, op: str, given: list[Tensor], made: Tensor) -> None:
        for tensor in given:
            if name := self.names.get(memory(tensor)):
                size = made.numel() if op in LOOKUPS else tensor.numel()
                self.read[name][tensor.storage_offset(), size] = size

    def _of(self, tensor: Tensor) -> _Content:
        return self.contents[memory(tensor)]

    def _combine(self, op: str, given: list[Tensor], made: Tensor) -> _Content:
        contents = [self._of(tensor) for tensor in given]
        content = _Content(from_input=any(source.from_input for source in contents))
        if not content.from_input:
            content.derived_from = frozenset().union(*(source.derived_from for source in contents))
        keeps = op in LINEAR or op in PRODUCTS or op == "convolution"
        for source in contents:
            content.last |= {
                name: (linear and keeps) or content.last.get(name, False) for name, linear in source.last.items()
            }
        if op in COPYING:
            content.weights = frozenset().union(*(source.weights for source in contents))
        elif op in ARITHMETIC and not content.from_input:
            whole = [self._of(tensor).weights for tensor in given if tensor.numel() == made.numel()]
            if (
                op != "mul" or len(set(filter(None, whole))) == 1
            ):  # in a product of two parameters, either could be the mask
                content.weights = frozenset().union(*whole)
        return content

    def _product(self, content: _Content, biases: list[Tensor], left: Tensor, right: Tensor) -> None:
        sides = [(self._of(left), left, -1), (self._of(right), right, -2 if right.ndim > 1 else -1)]
        if not content.from_input:
            content.factors = [(source.weights, operand) for source, operand, _ in sides]
            return
        for source, operand, axis in sides:
            along_rows = operand.stride(axis) != 1
            # In x @ (A @ B), A comes first; in (A @ B) @ x, B does.
            if not source.factors:
                steps = [(source.weights, operand, axis)]
            elif along_rows:
                steps = [(names, factor, -2) for names, factor in source.factors]
            else:
                steps = [(names, factor, -1) for names, factor in reversed(source.factors)]
            for names, factor, contracted in steps:
                if matrices := frozenset(name for name in names if self.parameters[name].ndim > 1):
                    for name in matrices:
                        self._matrix(name, factor.shape[contracted], factor.stride(contracted) == 1)
                    content.made_by, content.last = matrices, dict.fromkeys(matrices, True)
        self._biases(biases)

    def _matrix(self, name: str, fan_in: int, along_last_axis: bool) -> None:
        """A matrix that is used twice keeps the figures of its first use."""
        if name not in self.found or self.found[name].kind != "matrix":
            rows, columns = shape = _matrix_shape(self.parameters[name], fan_in)
            axis = int(along_last_axis) if rows == columns or fan_in not in shape else shape.index(fan_in)
            self.found[name] = Use("matrix", fan_in, shape, axis)

    def _convolution(
        self, content: _Content, kernel: Tensor, biases: list[Tensor], transposed: bool, groups: int
    ) -> None:
        names = self._of(kernel).weights
        if groups > 1 and kernel.shape[1] == 1:  # a depthwise filter is treated as a gain
            self.found |= dict.fromkeys(names, Use("vector"))
        elif names and not transposed:
            fan_in = math.prod(kernel.shape[1:])
            self.found |= dict.fromkeys(names, Use("matrix", fan_in, (len(kernel) // groups, fan_in)))
            content.made_by, content.last = names, dict.fromkeys(names, True)
            self._biases(biases)

    def _lookup(self, content: _Content, table: Tensor) -> None:
        names = self._of(table).weights
        if content.from_input and len(axes(table)) == 2:
            for name in names:
                self.found.setdefault(name, Use("embedding"))
                content.last = {name: True}  # whatever chose the rows, it is they that are passed on
        else:  # such as the chosen experts' matrices
            content.weights = names

    def _biases(self, tensors: list[Tensor]) -> None:
        """One for each expert is a bias too, and one for each position is not."""
        for tensor in tensors:
            if len(axes(tensor)) <= 1 or self.length not in tensor.shape[:-1]:
                for name in self._of(tensor).weights:
                    self.found.setdefault(name, Use("bias"))

    def _view(self, op: str, whole: Tensor, piece: Tensor) -> None:
        """A fused gate-and-up matrix counts as two matrices. It shows when its output is cut into equal pieces."""
        if op not in ("split", "split_with_sizes", "slice") or not piece.numel() or not whole.ndim:
            return
        parts, rest = divmod(whole.shape[-1], piece.shape[-1])
        if rest or piece.stride(-1) != whole.stride(-1):
            return
        for name in self._of(whole).made_by:
            if self.found[name].parts == 1 and self.found[name].fan_out == whole.shape[-1]:
                self.found[name] = replace(self.found[name], parts=parts)

    def uses(self, output: Tensor) -> dict[str, Use]:
        last = self._of(output).last
        writers = [name for name in last if last[name]] or list(last)  # a gate or a router is squashed on the way
        writers = [name for name in writers if self.found[name].fan_out == output.shape[-1]] or writers
        found = self.found | {
            name: replace(self.found[name], output=True) for name in writers if self.found[name].fan_in
        }

        def family(name: str) -> object:
            return re.sub(r"\.\d+\.", ".", name), self.parameters[name].shape

        alike = {family(name): use for name, use in found.items()}  # for an expert that no token chose
        uses = {}
        for name, weight in self.parameters.items():
            if not weight.requires_grad:
                uses[name] = Use("frozen")
            elif name in found:
                uses[name] = found[name]
            elif name not in self.read and family(name) in alike:
                uses[name] = alike[family(name)]
            else:
                uses[name] = Use("vector" if len(axes(weight)) <= 1 else "unknown")
        return uses

    def free_matrices(self, uses: dict[str, Use]) -> list[str]:
        """Those that were used, but in no operation that has a count of FLOPs."""
        doubtful = [name for name in self.read if uses[name].kind in ("unknown", "frozen")]
        return [name for name in doubtful if len(axes(self.parameters[name])) > 1 and name not in self.accounted]

    def active(self) -> int:
        """How many parameters have been read."""
        return sum(min(sum(pieces.values()), self.parameters[name].numel()) for name, pieces in self.read.items())
