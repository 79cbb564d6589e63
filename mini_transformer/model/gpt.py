"""A decoder-only transformer.

By default it has rotary positions, QK-norm, an untied head and no biases. `ModelShape` can make it GPT-2.
Its parts are given to it. Initialisation, compiling and activation checkpointing are applied from outside.

Shapes: B is the batch, T the positions, D the model's width and V the vocabulary.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from mini_transformer.model.attention import rotary_table
from mini_transformer.model.block import Block
from mini_transformer.model.caller import Penalty
from mini_transformer.model.shape import ModelShape

MAX_LOGITS = 2**26  # 256 MB in fp32
Head = Callable[[Tensor], Tensor]


class Transformer(nn.Module):
    blocks: Sequence[Block]

    def __init__(
        self,
        shape: ModelShape,
        make_norm: Callable[[int], nn.Module],
        make_attention: Callable[[int], nn.Module],
        ffns: Sequence[Sequence[nn.Module]],
    ) -> None:
        """The two functions take a layer's number. `ffns` has each block's FFNs: one, or two in a Macaron block."""
        super().__init__()
        self.shape = shape
        self.tokens = nn.Embedding(shape.vocab_size, shape.d_model)
        self.positions = nn.Embedding(shape.context, shape.d_model) if shape.position == "learned" else None
        self.dropout = nn.Dropout(shape.dropout)
        blocks = [
            Block(shape, partial(make_norm, layer), make_attention(layer), *reversed(block_ffns))
            for layer, block_ffns in enumerate(ffns)
        ]
        self.blocks = nn.ModuleList(blocks)  # type: ignore[assignment]
        self.norm = make_norm(shape.n_layers)
        self.head = None if shape.tie_embeddings else nn.Linear(shape.d_model, shape.vocab_size, bias=False)

    def forward(
        self, tokens: Tensor, targets: Tensor | None = None, z_loss: float = 0.0
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Logits (B, T, V). Given targets (B, T), it returns each token's loss and a penalty to train with."""
        x, parts_penalty = self.features(tokens)
        if targets is None:
            return self.logits(x)
        losses, z_penalty = self.losses(x, targets, z_loss)
        return losses, z_penalty + parts_penalty

    def features(self, tokens: Tensor, start: int = 0) -> tuple[Tensor, Penalty]:
        """What the head reads, (B, T, D), and the parts' penalty. `start` is the position of the first token."""
        end = start + tokens.shape[1]
        x, rotary = self.tokens(tokens), None
        if self.positions is None:
            rotary = rotary_table(end, self.shape.head_dim, tokens.device)[:, start:]
        else:
            x = x + self.positions(torch.arange(start, end, device=tokens.device))
        x = self.dropout(x)

        parts_penalty: Penalty = 0.0
        for block in self.blocks:
            x, penalty = block(x, rotary, tokens)
            parts_penalty = parts_penalty + penalty / len(self.blocks)
        return self.norm(x), parts_penalty

    def logits(self, x: Tensor) -> Tensor:
        if self.shape.logit_scale != 1:
            x = x * self.shape.logit_scale
        if self.head is None:
            return F.linear(x, self.tokens.weight)
        return self.head(x)

    def losses(self, x: Tensor, targets: Tensor, z_loss: float) -> tuple[Tensor, Tensor]:
        return token_losses(x, self.logits, self.shape.vocab_size, targets, z_loss)


def token_losses(x: Tensor, head: Head, vocab_size: int, targets: Tensor, z_loss: float) -> tuple[Tensor, Tensor]:
    """The loss of each target (0 where it is -1), and the mean z-loss."""
    x, flat_targets = x.flatten(0, 1), targets.flatten()
    rows = max(MAX_LOGITS // vocab_size, 1)
    if len(x) <= rows or torch.compiler.is_compiling():  # the compiler fuses the upcast into the softmax
        losses, penalty = _losses(x, head, flat_targets, z_loss)
    else:
        chunks = zip(x.split(rows), flat_targets.split(rows))
        parts = [checkpoint(_losses, xs, head, ys, z_loss, use_reentrant=False) for xs, ys in chunks]
        losses = torch.cat([chunk_losses for chunk_losses, _ in parts])
        penalty = torch.stack([chunk_penalty for _, chunk_penalty in parts]).sum()
    return losses.view_as(targets), penalty / len(x)


def _losses(x: Tensor, head: Head, targets: Tensor, z_loss: float) -> tuple[Tensor, Tensor]:
    logits = head(x)
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))  # the softmax needs more than 16 bits
    penalty = logits.new_zeros(())
    if z_loss:
        penalty = z_loss * logits.logsumexp(-1).square().sum()
    return F.cross_entropy(logits, targets, reduction="none", ignore_index=-1), penalty
