"""A decoder-only transformer of pre-norm residual blocks."""

from copy import deepcopy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from mini_transformer.config.schema import Config
from mini_transformer.errors import InputError
from mini_transformer.model.attention import Attention, rotary_table
from mini_transformer.model.ffn import NoFFN
from mini_transformer.model.init import initialise, seeded
from mini_transformer.model.loss import token_losses
from mini_transformer.model.norm import EPS, RMSNorm
from mini_transformer.model.registry import build_ffn
from mini_transformer.model.widths import hidden_widths


def make_norm(config: Config) -> nn.Module:
    width = config.model.d_model
    return RMSNorm(width) if config.arch.norm == "rmsnorm" else nn.LayerNorm(width, EPS, bias=config.arch.bias)


def make_table(rows: int, width: int) -> nn.Embedding:
    return nn.Embedding.from_pretrained(torch.empty(rows, width), freeze=False)  # `initialise` fills it


class Block(nn.Module):
    def __init__(self, config: Config, ffn: nn.Module) -> None:
        super().__init__()
        self.attention_norm = make_norm(config)
        self.attention = Attention(config)
        self.attention_dropout = nn.Dropout(config.model.dropout)
        self.ffn_norm = None if isinstance(ffn, NoFFN) else make_norm(config)
        self.ffn: Any = ffn
        self.ffn_dropout = nn.Dropout(config.ffn_dropout)
        self.parallel = config.arch.parallel

    def forward(self, x: Tensor, rotary: Tensor | None) -> tuple[Tensor, Tensor | float]:
        """The residual stream (B, T, d_model), and what the FFN adds to the training loss."""
        attended = x + self.attention_dropout(self.attention(self.attention_norm(x), rotary))
        if self.ffn_norm is None:
            return attended, 0.0
        normed = self.ffn_norm(x if self.parallel else attended)
        penalty = self.ffn.penalty(normed) if hasattr(self.ffn, "penalty") else 0.0
        return attended + self.ffn_dropout(self.ffn(normed)), penalty


class GPT(nn.Module):
    def __init__(self, config: Config, vocab_size: int | None = None) -> None:
        super().__init__()
        vocab_size = vocab_size or config.tokenizer.vocab_size
        if not vocab_size:
            raise InputError(f"With tokenizer={config.tokenizer.kind}, give the size: GPT(config, vocab_size).")
        d_model = config.model.d_model
        self.config, self.widths = config, hidden_widths(config)
        self.tokens = make_table(vocab_size, d_model)
        self.positions = make_table(config.model.context, d_model) if config.arch.position == "learned" else None
        self.dropout = nn.Dropout(config.model.dropout)
        self.blocks: Any = nn.ModuleList()
        for i, hidden in enumerate(self.widths):
            with seeded(config.seed, f"blocks.{i}.ffn"):  # for whatever a variant draws itself
                ffn: Any = self.blocks[0].ffn if i and config.ffn.shared else build_ffn(config, hidden)
            self.blocks.append(Block(config, ffn))
        self.norm = make_norm(config)
        self.head = None if config.arch.tie_embeddings else nn.Linear(d_model, vocab_size, bias=False)
        if not self.tokens.weight.is_meta:
            initialise(self, config)

    def forward(self, tokens: Tensor, targets: Tensor | None = None) -> Any:
        """Logits (B, T, vocab); or, given targets, each token's loss (B, T) and a penalty to train with."""
        config, length = self.config, tokens.shape[1]
        x, rotary = self.tokens(tokens), None
        if self.positions is None:
            rotary = rotary_table(length, config.model.d_model // config.model.n_heads, tokens.device)
        else:
            x = x + self.positions.weight[:length]
        x = self.dropout(x)

        penalties = 0.0
        recompute = self.training and config.train.activation_checkpointing
        for block in self.blocks:
            x, penalty = checkpoint(block, x, rotary, use_reentrant=False) if recompute else block(x, rotary)
            penalties = penalties + penalty / len(self.blocks)

        x, head = self.norm(x), (self.head or self.tokens).weight
        if targets is None:
            return F.linear(x, head)
        losses, z_loss = token_losses(x, head, targets, config.optim.z_loss)
        return losses, z_loss + penalties

    @torch.no_grad()
    def require_causal_ffn(self) -> None:
        """A variant that reads later positions sees its own targets, and would beat every honest one."""
        draw, length = torch.Generator().manual_seed(0), self.config.model.context
        x, other = torch.randn(2, 2, length, self.config.model.d_model, generator=draw).to(self.tokens.weight.device)
        known = (length + 1) // 2
        other[:, :known] = x[:, :known]
        ffn = deepcopy(self.blocks[0].ffn).eval()
        if not torch.allclose(ffn(x)[:, :known], ffn(other)[:, :known], rtol=1e-2, atol=1e-3, equal_nan=True):
            raise InputError(
                f"ffn={self.config.ffn.name} looks ahead: its output at a position changes with later positions, or "
                "at random in evaluation. Its input is (batch, position, d_model): work on the last dimension only."
            )

    def tensors(self) -> dict[str, Tensor]:
        """What a saved model holds: `state_dict`, with a shared tensor under its first name only."""
        first: dict[int, tuple[str, Tensor]] = {}
        for name, tensor in self.state_dict(keep_vars=True).items():
            first.setdefault(id(tensor), (name, tensor.detach()))
        return dict(first.values())
