"""Compiling and activation checkpointing, applied to a model from outside. Both act in training only."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from mini_transformer.model.block import Block
from mini_transformer.model.gpt import Transformer
from mini_transformer.state import state_restored


def wrap_for_training(model: Transformer, *, compiled: bool, recompute: bool) -> None:
    """Replaces any earlier wrapping. The parameters keep their names."""
    run_block: Callable[..., object] = Block.forward
    run_losses: Callable[..., object] = Transformer.losses
    if compiled:  # one compiled block serves every layer, in half the time that the whole model takes
        run_block, run_losses = torch.compile(run_block, dynamic=False), torch.compile(run_losses, dynamic=False)
    if recompute:
        run_block = partial(_checkpointed, run_block)
    for block in model.blocks:
        _replace_method(block, Block.forward, run_block)
    _replace_method(model, Transformer.losses, run_losses)


def _checkpointed(run_block: Callable[..., object], block: Block, *arguments: object) -> object:
    """The second pass leaves no trace, so an FFN that counts its tokens counts them once."""

    def contexts() -> tuple[AbstractContextManager[None], AbstractContextManager[None]]:
        return nullcontext(), state_restored(block, parameters=False)

    return checkpoint(run_block, block, *arguments, use_reentrant=False, context_fn=contexts)


def _replace_method(module: nn.Module, plain: Callable[..., object], in_training: Callable[..., object]) -> None:
    vars(module).pop(plain.__name__, None)
    if in_training is not plain:
        vars(module)[plain.__name__] = partial(_call_by_mode, plain, in_training, module)


def _call_by_mode(
    plain: Callable[..., object], in_training: Callable[..., object], module: nn.Module, *arguments: object
) -> object:
    method = in_training if module.training else plain
    return method(module, *arguments)
