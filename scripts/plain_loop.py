"""The loop that one would write first, over transformers' GPT-2 of a config's shape."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import GPT2Config, GPT2LMHeadModel

from mini_transformer.config.schema import Config
from mini_transformer.training.device import Hardware


class PlainLoop:
    def __init__(self, config: Config, tokens: np.ndarray, vocab_size: int) -> None:
        self.config, self.hardware, self.tokens = config, Hardware(config), torch.tensor(tokens, dtype=torch.long)
        shape = config.model
        settings = GPT2Config(
            vocab_size=vocab_size,
            n_positions=shape.context,
            n_embd=shape.d_model,
            n_layer=shape.n_layers,
            n_head=shape.n_heads,
            activation_function="gelu",
            use_cache=False,
            bos_token_id=None,
            eos_token_id=None,
            resid_pdrop=shape.dropout,
            embd_pdrop=shape.dropout,
            attn_pdrop=shape.dropout,
        )
        self.model: torch.nn.Module = GPT2LMHeadModel(settings)
        self.model.to(self.hardware.device)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), fused=self.hardware.cuda or None)
        self.forward = torch.compile(self.model) if self.hardware.compiled else self.model

    def loss(self, inputs: Tensor, targets: Tensor) -> Tensor:
        with self.hardware.autocast():
            logits = self.forward(inputs.to(self.hardware.device)).logits
            return F.cross_entropy(logits.flatten(0, 1), targets.to(logits.device).flatten(), ignore_index=-1)

    def step(self, lr: float = 1e-3) -> None:
        torch.use_deterministic_algorithms(False)
        context = self.config.model.context
        starts = torch.randint(len(self.tokens) - context, (self.config.train.batch_size, 1))
        rows = self.tokens[starts + torch.arange(context + 1)].to(self.hardware.device)
        self.optimizer.zero_grad()
        self.loss(rows[:, :-1], rows[:, 1:]).backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.param_groups[0]["lr"] = lr
        self.optimizer.step()
