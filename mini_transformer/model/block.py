"""A residual block, as a list of branches. Each adds one layer's output to the residual stream."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn

from mini_transformer.model.attention import Attention
from mini_transformer.model.caller import FFNCaller
from mini_transformer.model.ffn import NoFFN
from mini_transformer.model.mixing import LocalMixing
from mini_transformer.model.norm import make_norm
from mini_transformer.model.shape import ModelShape

# Calls a branch's layer with (layer, x, rotary, tokens). It returns the output, and a term for the training loss.
Call = Callable[[nn.Module, Tensor, Tensor | None, Tensor | None], tuple[Tensor, Tensor | float]]


@dataclass(frozen=True)
class Branch:
    """x = on_sum(x + scale * after(layer(before(x))))

    It names its modules and the block holds them, so a parameter has the same name in every kind of block.
    """

    before: tuple[str, ...]
    layer: str
    after: tuple[str, ...]
    on_sum: tuple[str, ...]
    call: Call
    scale: float = 1.0
    parallel: bool = False  # it reads the block's input, and not what the branch before it left


class Block(nn.Module):
    attention: Attention
    ffn: nn.Module

    def __init__(self, shape: ModelShape, *ffns: nn.Module) -> None:
        super().__init__()
        self.shape = shape
        self.branches: list[Branch] = []
        if shape.macaron:
            self.first = nn.Module()  # holds the FFN that comes before attention
            self._add_ffn("first.ffn", ffns[0])
        self.branches.append(self._branch("attention", Attention(shape), _call_attention, shape.dropout))
        self._add_ffn("ffn", ffns[-1])

    def forward(self, x: Tensor, rotary: Tensor | None, tokens: Tensor | None = None) -> tuple[Tensor, Tensor | float]:
        """The residual stream (B, T, D), and what the FFN adds to the training loss."""
        block_input = x
        penalties: Tensor | float = 0.0
        for branch in self.branches:
            given = self._through(branch.before, block_input if branch.parallel else x)
            output, penalty = branch.call(self.get_submodule(branch.layer), given, rotary, tokens)
            x = self._through(branch.on_sum, torch.add(x, self._through(branch.after, output), alpha=branch.scale))
            penalties = penalties + branch.scale * penalty
        return x, penalties

    def _through(self, names: tuple[str, ...], x: Tensor) -> Tensor:
        for name in names:
            x = self.get_submodule(name)(x)
        return x

    def _add_ffn(self, name: str, ffn: nn.Module) -> None:
        if isinstance(ffn, NoFFN):
            self._hold(name, ffn)
            return
        branch = self._branch(name, ffn, partial(_call_ffn, FFNCaller(ffn)), self.shape.ffn_dropout)
        if self.shape.local_mixing:
            branch = replace(branch, before=(*branch.before, self._hold(f"{name}_mixing", LocalMixing())))
        self.branches.append(replace(branch, scale=0.5 if self.shape.macaron else 1.0, parallel=self.shape.parallel))

    def _branch(self, name: str, layer: nn.Module, call: Call, dropout: float) -> Branch:
        """Gives the layer its norms and its dropout."""
        before, after, on_sum = [], [], []
        norm = self._hold(f"{name}_norm", make_norm(self.shape))
        if self.shape.norm_position == "post":
            before.append(self._hold(f"{name}_copy", Copy()))
            on_sum.append(norm)
        else:
            before.append(norm)
        self._hold(name, layer)
        if self.shape.norm_position == "sandwich":
            after.append(self._hold(f"{name}_out_norm", make_norm(self.shape)))
        if dropout:
            after.append(self._hold(f"{name}_dropout", nn.Dropout(dropout)))
        return Branch(tuple(before), name, tuple(after), tuple(on_sum), call)

    def _hold(self, name: str, module: nn.Module) -> str:
        owner, _, attribute = name.rpartition(".")
        self.get_submodule(owner).add_module(attribute, module)
        return name


class Copy(nn.Module):
    """Stands in for a norm before a layer, which may work in place on its input."""

    def forward(self, x: Tensor) -> Tensor:
        return x.clone()


def _call_attention(layer: nn.Module, x: Tensor, rotary: Tensor | None, _: Tensor | None) -> tuple[Tensor, float]:
    return layer(x, rotary), 0.0


def _call_ffn(
    caller: FFNCaller, ffn: nn.Module, x: Tensor, _: Tensor | None, tokens: Tensor | None
) -> tuple[Tensor, Tensor | float]:
    return caller(ffn, x, tokens)
