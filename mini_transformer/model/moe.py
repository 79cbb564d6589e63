"""A top-k mixture of experts of any other variant."""

from typing import Any, Protocol

import torch
from torch import Tensor, nn

from mini_transformer.errors import InputError
from mini_transformer.model.caller import Caller, Penalty, has_own_init
from mini_transformer.model.ffn import DENSE_FFNS

MAX_EXPERTS = 1024
ROUND_TO = 32
MOST_WASTE = 4  # all experts run on every token only if that is at most so many times the work


class ExpertSource(Protocol):
    config: Any  # has the defaults of `expert`, `experts`, `top_k` and `balance`

    def build(self, name: str, hidden: int) -> nn.Module: ...


class MixtureOfExperts(nn.Module):
    """No token is dropped, so the layer stays position-wise. `hidden` is the width of one expert."""

    def __init__(
        self,
        d_model: int,
        hidden: int,
        bias: bool,
        site: ExpertSource,
        expert: str | None = None,
        experts: int | None = None,
        top_k: int | None = None,
        balance: float | None = None,
        normalise: bool | None = None,
    ) -> None:
        super().__init__()
        expert = expert or site.config.expert
        experts = site.config.experts if experts is None else experts
        self.top_k = site.config.top_k if top_k is None else top_k
        self.balance = site.config.balance if balance is None else balance
        # One probability, normalised, is always 1, and the loss would teach the router nothing.
        self.normalise = self.top_k > 1 if normalise is None else normalise
        if expert in ("moe", "none"):
            raise InputError(f"ffn.expert={expert} cannot be an expert. Choose another variant, such as swiglu.")
        if not 1 <= self.top_k <= experts <= MAX_EXPERTS:
            raise InputError(
                f"ffn.top_k={self.top_k} must be from 1 to ffn.experts={experts}, and that at most {MAX_EXPERTS:,}."
            )
        self.router = nn.Linear(d_model, experts, bias=False)
        self.experts = nn.ModuleList(site.build(expert, hidden) for _ in range(experts))
        self.run_expert = Caller(self.experts[0])
        # Another's expert may look at its whole batch, and so must get only its own tokens.
        self.may_mask = type(self.experts[0]) in DENSE_FFNS.values() and experts <= MOST_WASTE * self.top_k
        if has_own_init(self.experts[0]):
            self.reset_parameters = self._reset_experts

    def forward(self, x: Tensor, tokens: Tensor | None = None) -> Tensor | tuple[Tensor, Tensor]:
        """If the experts return penalties, so does this: their mean, weighted by the tokens that each got."""
        if self.may_mask and x.is_cuda and self.training:
            return self._masked(x)
        rows = x.flatten(0, -2)  # (N, D), a row for each token
        weight, choice = self.router(rows).type_as(x).softmax(-1).topk(self.top_k)  # each (N, k)
        if self.normalise:
            weight = weight / weight.sum(-1, keepdim=True)

        # Sort the (token, choice) pairs by expert, so that each expert runs once, on its own rows.
        order = choice.flatten().argsort(stable=True)
        source_row, sizes = order // self.top_k, self._batch_sizes(choice.flatten())
        batches = rows.index_select(0, source_row).split(sizes)
        ids = [None] * len(sizes) if tokens is None else tokens.flatten()[source_row].split(sizes)
        outputs, penalties = zip(*map(self._run, self.experts, batches, ids))

        weighted = torch.cat(outputs) * weight.flatten().index_select(0, order)[:, None]
        output = torch.zeros_like(rows).index_add(0, source_row, weighted).view_as(x)
        penalty = sum(size / len(order) * penalty for size, penalty in zip(sizes, penalties) if size)
        return (output, penalty) if isinstance(penalty, Tensor) else output

    def _masked(self, x: Tensor) -> Tensor:
        """Every expert runs on every token. No shape depends on a value, so a CUDA graph can hold the step."""
        probability, chosen = self.route(x)
        weight = probability * chosen
        if self.normalise:
            weight = weight / weight.sum(-1, keepdim=True)
        outputs = torch.stack([expert(x) for expert in self.experts], -1)  # (..., D, experts)
        return (outputs * weight[..., None, :]).sum(-1).type_as(x)

    def route(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each expert's probability, and whether it is among the top k: both (..., experts)."""
        probability = self.router(x).type_as(x).softmax(-1)
        best, numbers = probability.topk(self.top_k).indices, torch.arange(len(self.experts), device=x.device)
        return probability, (best[..., None] == numbers).any(-2).type_as(probability)

    def penalty(self, x: Tensor, tokens: Tensor | None = None) -> Tensor:
        """The balance loss, plus the mean of the experts' own penalties.

        The balance is taken within each sequence, so that the micro-batch size cannot change it.
        """
        probability, chosen = self.route(x)
        balance = self.balance * len(self.experts) * (chosen.mean(-2) * probability.mean(-2)).sum(-1).mean()
        return balance + sum(self.run_expert.penalty(expert, x, tokens) for expert in self.experts) / len(self.experts)

    def _run(self, expert: nn.Module, rows: Tensor, tokens: Tensor | None) -> tuple[Tensor, Penalty]:
        """Runs one expert. In 16 bits a CPU builds a kernel for each new shape, so there the rows are padded."""
        count, padding = len(rows), -len(rows) % ROUND_TO
        if rows.is_cpu and torch.is_autocast_enabled("cpu") and padding and count > ROUND_TO:
            rows = torch.cat([rows, rows[:padding]])
            if tokens is not None:
                tokens = torch.cat([tokens, tokens[:padding]])
        output, penalty = self.run_expert.forward(expert, rows, tokens)
        return output[:count], penalty

    def _batch_sizes(self, choices: Tensor) -> list[int]:
        if choices.is_meta:  # its FLOPs are being counted, and any routing costs the same
            return [len(part) for part in choices.tensor_split(len(self.experts))]
        return choices.bincount(minlength=len(self.experts)).tolist()

    def _reset_experts(self) -> None:
        for expert in self.experts:
            expert.reset_parameters()  # type: ignore[operator]
