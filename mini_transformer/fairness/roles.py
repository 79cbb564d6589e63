"""The table of tensor roles. Initialisation, the optimiser, muP and `params` all read it, and nothing else."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor, nn

from mini_transformer.config.schema import ArchConfig
from mini_transformer.errors import VariantError
from mini_transformer.fairness.declared import Declared
from mini_transformer.fairness.trace import Use
from mini_transformer.fairness.widths import BlockSpec

GPT2_STD = 0.02
# With arch.init=local, attention starts with something to say, and the embeddings must keep their common direction.
LOCAL_OUTPUT_SCALE, LOCAL_EMBEDDING_LR = 2.0, 2.0


@dataclass(frozen=True)
class Role:
    use: Use
    part: str  # embedding, attention, ffn or norm
    std: float | None  # of the standard draw; None leaves the value that the tensor was built with
    optimizer: str | None
    lr: float = 1.0  # as a multiple of optim.lr
    decays: bool = False

    def matrices(self, tensor: Tensor) -> list[Tensor]:
        """The matrices in this tensor, or in one of its shape, as views."""
        whole: Sequence[Tensor] = [tensor]
        if tensor.shape != self.use.shape:  # its leading axes are a batch of matrices
            whole = tensor.reshape(-1, *self.use.shape).unbind()
        if self.use.parts == 1:
            return list(whole)
        return [part for matrix in whole for part in matrix.chunk(self.use.parts, 1 - self.use.fan_in_axis)]


def tensor_roles(
    model: nn.Module,
    arch: ArchConfig,
    optimizer: str,
    specs: list[BlockSpec],
    base_specs: list[BlockSpec],
    declared: dict[str, Declared],
) -> dict[str, Role]:
    """`base_specs` are those at muP's base width. Without muP they are `specs`."""
    roles = {}
    for name, weight in model.named_parameters():
        layer, part, inner_name = _locate(name)
        use = _use(part, inner_name, weight, specs[layer])
        wish = declared.get(name, Declared())
        if use.kind == "matrix":
            at_base = _use(part, inner_name, weight, base_specs[layer])
            role = _matrix_role(part, use, at_base, arch, wish.optimizer or optimizer, len(specs))
        else:
            role = _other_role(part, use, arch)
        roles[name] = _as_declared(role, wish, inner_name)
    return roles


def _as_declared(role: Role, wish: Declared, name: str) -> Role:
    if wish.optimizer == "muon" and role.optimizer == "adamw":
        raise VariantError(f"tensor_roles gives {name} to Muon, which takes only a matrix that multiplies the input.")
    if wish.decay is not None:
        role = replace(role, decays=wish.decay)
    if wish.lr == 0:
        return replace(role, optimizer=None)
    if wish.lr is not None:  # a matrix keeps muP's factor
        return replace(role, lr=wish.lr * role.lr if role.use.kind == "matrix" else wish.lr)
    return role


def _locate(name: str) -> tuple[int, str, str]:
    """A parameter's layer, its part of the model, and its name within that part."""
    found = re.fullmatch(r"blocks\.(\d+)\.(?:first\.)?(ffn|attention)\.(.*)", name)
    if found and (found[2] == "ffn" or "norm." not in found[3]):
        return int(found[1]), found[2], found[3]
    return 0, "norm" if "norm." in name else "embedding", name


def _use(part: str, name: str, weight: Tensor, spec: BlockSpec) -> Use:
    if part == "ffn":
        return spec.traced.uses.get(name, Use("unknown"))
    if part == "embedding":
        return Use("head" if name == "head.weight" else "embedding")
    if part == "norm":
        return Use("vector")
    if weight.ndim == 1:
        return Use("bias")
    d_model = spec.site.d_model
    return Use("matrix", d_model, (d_model, d_model), output=name == "out.weight")


def _other_role(part: str, use: Use, arch: ArchConfig) -> Role:
    if use.kind == "embedding":
        if arch.init == "gpt2" or arch.tie_embeddings:
            return Role(use, part, GPT2_STD, "adamw", decays=True)
        lr = LOCAL_EMBEDDING_LR if arch.init == "local" else (1 / GPT2_STD) ** 0.5  # a larger start takes larger steps
        return Role(use, part, 1.0, "adamw", lr, decays=True)
    if use.kind == "head":
        return Role(use, part, GPT2_STD, "adamw", decays=True)
    if use.kind == "bias":
        return Role(use, part, 0.0, "adamw")
    if use.kind == "frozen":
        return Role(use, part, None, None)
    return Role(use, part, None, "adamw", decays=use.kind == "unknown")


def _matrix_role(part: str, use: Use, at_base: Use, arch: ArchConfig, optimizer: str, n_layers: int) -> Role:
    if at_base.kind != "matrix":
        at_base = use
    growth = use.fan_in / at_base.fan_in
    std = GPT2_STD / math.sqrt(growth) if arch.init == "gpt2" else 1 / math.sqrt(2 * use.fan_in)
    if use.output:
        std /= math.sqrt(2 * n_layers)
    if use.output and part == "attention" and arch.init == "local":
        std *= LOCAL_OUTPUT_SCALE
    if optimizer != "muon" or min(use.shape) == 1:
        return Role(use, part, std, "adamw", 1 / growth, decays=True)
    return Role(use, part, std, "muon", _muon_lr(use) / _muon_lr(at_base), decays=True)


def _muon_lr(matrix: Use) -> float:
    """muP wants an update of spectral norm sqrt(out / in), and Muon's grows as sqrt(max(out, in))."""
    return math.sqrt(matrix.fan_out / matrix.fan_in / max(matrix.fan_out, matrix.fan_in))
