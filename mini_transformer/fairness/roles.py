"""The table of tensor roles. Initialisation, the optimiser, muP and `params` all read it."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from torch import Tensor, nn

from mini_transformer.config.schema import BUILT_IN_OPTIMIZERS, ArchConfig, Config
from mini_transformer.errors import VariantError
from mini_transformer.fairness.trace import Use

GPT2_STD = 0.02
# With arch.init=local, attention starts with something to say, and the embeddings must keep their common direction.
LOCAL_OUTPUT_SCALE, LOCAL_EMBEDDING_LR = 2.0, 2.0


@dataclass(frozen=True)
class Declared:
    """What a variant declares for a tensor. Where a field is None, the tensor's traced use decides."""

    optimizer: str | None = None
    lr: float | None = None  # as a multiple of optim.lr
    decay: bool | None = None


def declared_roles(ffns: dict[str, nn.Module]) -> tuple[dict[str, Declared], list[str]]:
    """Returns what is declared for each tensor, by its name in the model, and the patterns that match nothing.

    A later pattern wins over an earlier one, and a module over those inside it.
    """
    declared: dict[str, Declared] = {}
    matched: dict[str, bool] = {}
    modules = [named for path, ffn in ffns.items() for named in ffn.named_modules(prefix=path)]
    for path, module in reversed(modules):
        for pattern, wishes in _checked(getattr(module, "tensor_roles", {})).items():
            names = [f"{path}.{name}" for name, _ in module.named_parameters() if fnmatchcase(name, pattern)]
            matched[pattern] = matched.get(pattern, False) or bool(names)
            declared |= {name: replace(declared.get(name, Declared()), **wishes) for name in names}
    return declared, [pattern for pattern in matched if not matched[pattern]]


def _checked(table: object) -> dict[str, dict]:
    if not isinstance(table, dict) or not all(isinstance(key, str) and isinstance(table[key], dict) for key in table):
        raise VariantError('tensor_roles must be a dict such as {"router.*": {"optimizer": "adamw", "lr": 0.1}}.')
    for pattern, wishes in table.items():
        for key, value in wishes.items():
            is_valid = {
                "optimizer": value in ("adamw", "muon"),
                "lr": isinstance(value, int | float) and 0 <= value < math.inf,
                "decay": isinstance(value, int | float) and value in (0, 1),
            }
            if not is_valid.get(key):
                raise VariantError(
                    f"tensor_roles gives '{pattern}' {key}={value!r}. It takes optimizer ('adamw' or 'muon'), "
                    "lr (a multiple of optim.lr, 0 or more) and decay (True or False)."
                )
    return table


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
    config: Config,
    traced: dict[str, Use],
    at_base: dict[str, Use],
    declared: dict[str, Declared],
    only_matrices: bool,
) -> dict[str, Role]:
    """`at_base` has the traced uses at muP's base width. Without muP they are `traced`.

    A user's optimiser takes AdamW's place, or with `only_matrices` Muon's.
    """
    arch, d_model, roles = config.arch, config.model.d_model, {}
    optimizer = "muon" if only_matrices else config.optim.name
    for name, weight in model.named_parameters():
        part, inner_name = _locate(name)
        use = traced.get(name) or _built_in_use(part, inner_name, weight, d_model)
        wish = declared.get(name, Declared())
        if use.kind == "matrix":
            base = at_base.get(name) or _built_in_use(part, inner_name, weight, arch.base_width or d_model)
            role = _matrix_role(part, use, base, arch, wish.optimizer or optimizer, config.model.n_layers)
        else:
            role = _other_role(part, use, arch)
        role = _as_declared(role, wish, inner_name)
        in_place_of_adamw = optimizer not in BUILT_IN_OPTIMIZERS and role.optimizer and not wish.optimizer
        if in_place_of_adamw or (only_matrices and role.optimizer == "muon"):
            role = replace(role, optimizer=config.optim.name)
        roles[name] = role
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


def _locate(name: str) -> tuple[str, str]:
    """A parameter's part of the model, and its name within that part."""
    found = re.fullmatch(r"blocks\.\d+\.(?:first\.)?(ffn|attention)\.(.*)", name)
    if found and (found[1] == "ffn" or "norm." not in found[2]):
        return found[1], found[2]
    return "norm" if "norm." in name else "embedding", name


def _built_in_use(part: str, name: str, weight: Tensor, d_model: int) -> Use:
    if part == "embedding":
        return Use("head" if name == "head.weight" else "embedding")
    if part == "norm":
        return Use("vector")
    if weight.ndim == 1:
        return Use("bias")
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
