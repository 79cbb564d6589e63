"""A top-k mixture of experts of any other variant."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mini_transformer.config.schema import FFNConfig
from mini_transformer.model.registry import VARIANTS, register_ffn


@register_ffn("moe")
class MixtureOfExperts(nn.Module):
    """No token is dropped, so the layer stays position-wise. `hidden` is the width of one expert."""

    def __init__(self, d_model: int, hidden: int, bias: bool, config: FFNConfig) -> None:
        super().__init__()
        self.top_k, self.balance = config.top_k, config.balance
        self.router = nn.Linear(d_model, config.experts, bias=False)
        self.experts = nn.ModuleList(VARIANTS[config.expert](d_model, hidden, bias) for _ in range(config.experts))

    def route(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each expert's probability, and whether it is among the top k: both (..., experts)."""
        probability = self.router(x).type_as(x).softmax(-1)
        chosen = F.one_hot(probability.topk(self.top_k).indices, len(self.experts)).sum(-2)
        return probability, chosen.type_as(x)

    def forward(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, -2)
        probability, chosen = self.route(rows)
        weight = probability * chosen
        weight = weight / weight.sum(-1, keepdim=True)
        out = torch.zeros_like(rows)
        for i, expert in enumerate(self.experts):
            mine = chosen[:, i].nonzero()[:, 0]
            out = out.index_add(0, mine, expert(rows[mine]) * weight[mine, i, None])
        return out.view_as(x)

    def penalty(self, x: Tensor) -> Tensor:
        """The balance loss, taken within each sequence so that the micro-batch size cannot change it."""
        probability, chosen = self.route(x)
        return self.balance * len(self.experts) * (chosen.mean(-2) * probability.mean(-2)).sum(-1).mean()
