"""The table of tensor roles. Initialisation, the optimiser, muP and `params` all read it, and nothing else."""

import math
import re
from dataclasses import dataclass, replace

from torch import Tensor, nn

from mini_transformer.config.schema import Config
from mini_transformer.model.spec import BlockSpec
from mini_transformer.model.trace import Use

GPT2_STD = 0.02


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
        whole = [tensor] if tensor.shape == self.use.shape else tensor.reshape(-1, *self.use.shape).unbind()
        if self.use.parts == 1:
            return list(whole)
        return [part for matrix in whole for part in matrix.chunk(self.use.parts, 1 - self.use.fan_in_axis)]


def tensor_roles(model: nn.Module, config: Config, specs: list[BlockSpec], base: list[BlockSpec]) -> dict[str, Role]:
    """`base` is the model at muP's base width, and without muP the model itself."""
    roles = {}
    for name, weight in model.named_parameters():
        layer, part, inner = _place(name)
        use, at_base = (_use(part, inner, weight, blocks[layer]) for blocks in (specs, base))
        roles[name] = _role(config, part, use, at_base)
    return roles


def _place(name: str) -> tuple[int, str, str]:
    found = re.fullmatch(r"blocks\.(\d+)\.(ffn|attention)\.(.*)", name)
    if found and (found[2] == "ffn" or "norm." not in found[3]):
        return int(found[1]), found[2], found[3]
    return 0, "norm" if "norm." in name else "embedding", name


def _use(part: str, name: str, weight: Tensor, spec: BlockSpec) -> Use:
    d_model = spec.site.d_model
    if part == "ffn":
        return spec.traced.uses.get(name, Use("unknown"))
    if part == "embedding":
        return Use("head" if name == "head.weight" else "embedding")
    if part == "norm":
        return Use("vector")
    return Use("matrix", d_model, (d_model, d_model), output=name == "out.weight") if weight.ndim == 2 else Use("bias")


def _role(config: Config, part: str, use: Use, base: Use) -> Role:
    arch = config.arch
    if use.kind == "matrix":
        return _matrix_role(config, part, use, base if base.kind == "matrix" else use)
    if use.kind == "embedding":
        std = 1.0 if arch.init == "fan_in" and not arch.tie_embeddings else GPT2_STD
        return Role(use, part, std, "adamw", (std / GPT2_STD) ** 0.5, decays=True)  # a larger start takes larger steps
    if use.kind == "frozen":
        return Role(use, part, None, None)
    std = {"head": GPT2_STD, "bias": 0.0}.get(use.kind)  # type: ignore[assignment]
    return Role(use, part, std, "adamw", decays=use.kind in ("head", "unknown"))


def _matrix_role(config: Config, part: str, use: Use, base: Use) -> Role:
    growth = use.fan_in / base.fan_in
    std = GPT2_STD / math.sqrt(growth) if config.arch.init == "gpt2" else 1 / math.sqrt(2 * use.fan_in)
    if use.output:
        std /= math.sqrt(2 * config.model.n_layers)
    if config.optim.name != "muon" or min(use.shape) == 1:
        return Role(use, part, std, "adamw", 1 / growth, decays=True)

    def muon_lr(matrix: Use) -> float:
        """muP wants an update of spectral norm sqrt(out / in), and Muon's grows as sqrt(max(out, in))."""
        return math.sqrt(matrix.fan_out / matrix.fan_in / max(matrix.fan_out, matrix.fan_in))

    return Role(use, part, std, "muon", muon_lr(use) / muon_lr(base), decays=True)


def format_1_roles(model: nn.Module, config: Config, roles: dict[str, Role]) -> dict[str, Role]:
    """That format gave out optimisers by shape alone, and a run that it began must end as it began."""
    roles = dict(roles)
    for name, weight in model.named_parameters():
        if roles[name].part == "ffn" and weight.requires_grad:
            muon = config.optim.name == "muon" and weight.ndim == 2 and min(weight.shape) > 1
            use = replace(roles[name].use, shape=tuple(weight.shape), parts=1)  # type: ignore[arg-type]
            roles[name] = Role(use, "ffn", None, "muon" if muon else "adamw", decays=weight.ndim >= 2)
    return roles
