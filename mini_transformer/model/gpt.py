"""A decoder-only transformer."""

from dataclasses import replace
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from mini_transformer.config.schema import Config
from mini_transformer.errors import InputError
from mini_transformer.model.attention import rotary_table
from mini_transformer.model.block import Block, add_hidden_dropout, make_norm
from mini_transformer.model.init import build_ffn, initialise
from mini_transformer.model.loss import token_losses
from mini_transformer.model.roles import tensor_roles
from mini_transformer.model.spec import BlockSpec, block_specs
from mini_transformer.model.variants import Variants, find_variants


def make_table(rows: int, width: int) -> nn.Embedding:
    return nn.Embedding.from_pretrained(torch.empty(rows, width), freeze=False)  # `initialise` fills it


def _run_block(block: Block, x: Tensor, rotary: Tensor | None, tokens: Tensor) -> tuple[Tensor, Tensor | float]:
    return block(x, rotary, tokens)


class GPT(nn.Module):
    def __init__(
        self,
        config: Config,
        vocab_size: int | None = None,
        variants: Variants | None = None,
        widths: list[int] | None = None,
    ) -> None:
        super().__init__()
        vocab_size = vocab_size or config.tokenizer.vocab_size
        if not vocab_size:
            raise InputError(f"With tokenizer={config.tokenizer.kind}, give the size: GPT(config, vocab_size).")
        d_model, base_width = config.model.d_model, config.arch.base_width or config.model.d_model
        variants = variants or find_variants(config)
        self.config, self.specs = config, block_specs(config, vocab_size, variants, widths)
        self.variants, self.compiled = variants, cast(Any, None)
        self.widths = [spec.hidden for spec in self.specs]
        self.logit_scale = base_width / d_model  # muP's

        self.tokens = make_table(vocab_size, d_model)
        self.positions = make_table(config.model.context, d_model) if config.arch.position == "learned" else None
        self.dropout = nn.Dropout(config.model.dropout)
        self.blocks: Any = nn.ModuleList()
        for spec in self.specs:
            ffn: Any = self.blocks[0].ffn if self.blocks and config.ffn.shared else self._make_ffn(spec)
            self.blocks.append(Block(config, ffn))
        self.norm = make_norm(config)
        self.head = None if config.arch.tie_embeddings else nn.Linear(d_model, vocab_size, bias=False)

        at_base = replace(config, model=replace(config.model, d_model=base_width))
        base = self.specs if base_width == d_model else block_specs(at_base, vocab_size, variants)
        self.roles = tensor_roles(self, config, self.specs, base)
        with variants.blame():
            self.init_notes = [] if self.tokens.weight.is_meta else initialise(self, config.seed)

    def _make_ffn(self, spec: BlockSpec) -> nn.Module:
        ffn = build_ffn(spec, self.config.seed)
        if self.config.ffn.hidden_dropout:
            add_hidden_dropout(ffn, spec, self.config.ffn.hidden_dropout)
        return ffn

    def use_compiler(self, on: bool) -> None:
        """For training only. One compiled block serves every layer, in half the time that the whole model takes."""
        self.compiled = [torch.compile(part, dynamic=False) for part in (_run_block, token_losses)] if on else None

    def forward(
        self, tokens: Tensor, targets: Tensor | None = None, z_loss: float = 0.0, recompute: bool = False
    ) -> Any:
        """Logits (B, T, vocab); or, given targets, each token's loss (B, T) and a penalty to train with."""
        shape, length = self.config.model, tokens.shape[1]
        x, rotary = self.tokens(tokens), None
        if self.positions is None:
            rotary = rotary_table(length, shape.d_model // shape.n_heads, tokens.device)
        else:
            x = x + self.positions.weight[:length]
        x = self.dropout(x)

        run, losses_of = self.compiled if self.compiled and self.training else (_run_block, token_losses)
        penalties: Tensor | float = 0.0
        for block in self.blocks:
            x, penalty = (
                checkpoint(run, block, x, rotary, tokens, use_reentrant=False)
                if recompute
                else run(block, x, rotary, tokens)
            )
            penalties = penalties + penalty / len(self.blocks)

        x, head = self.norm(x), (self.head or self.tokens).weight
        if self.logit_scale != 1:
            x = x * self.logit_scale
        if targets is None:
            return F.linear(x, head)
        losses, z_penalty = losses_of(x, head, targets, z_loss)
        return losses, z_penalty + penalties

    def tensors(self) -> dict[str, Tensor]:
        """What a saved model holds: `state_dict`, with a shared tensor under its first name only."""
        first: dict[int, tuple[str, Tensor]] = {}
        for name, tensor in self.state_dict(keep_vars=True).items():
            first.setdefault(id(tensor), (name, tensor.detach()))
        return dict(first.values())
