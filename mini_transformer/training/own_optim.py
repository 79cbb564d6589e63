"""A user's optimiser, under our schedule and weight decay."""

import io
from collections import defaultdict

import torch
from torch import Tensor, nn

from mini_transformer.errors import VariantError, out_of_memory
from mini_transformer.fairness.build import GPT
from mini_transformer.training.python_state import CannotBeSaved, PythonState, is_plain, load_plain
from mini_transformer.variants.imports import located
from mini_transformer.variants.registry import key_of, title

TRIAL_LR = 0.01


class OwnOptimizer:
    """One is built for each LR multiple, so that the user's code gets a plain list of parameters and one rate."""

    def __init__(self, model: GPT) -> None:
        self.key, self.config = key_of("optimizer", model.config), model.config.optim
        self.builder = model.variants.classes[self.key]
        own = {name: role for name, role in model.roles.items() if role.optimizer == self.config.name}
        by_multiple = defaultdict(list)
        for name, role in own.items():
            by_multiple[role.lr].append(model.get_parameter(name))
        self._require_scheduled(by_multiple[min(by_multiple)][0])
        self.decaying: list[Tensor] = [model.get_parameter(name) for name, role in own.items() if role.decays]
        self.peak = self.config.lr or 1.0
        self.optimizers = [self._build(weights, self.peak * multiple) for multiple, weights in by_multiple.items()]
        self.peaks = [[float(group["lr"]) for group in one.param_groups] for one in self.optimizers]
        self.python_state = PythonState(model, {f"optimizer {i}": one for i, one in enumerate(self.optimizers)})

    def _build(self, weights: list[nn.Parameter], lr: float) -> torch.optim.Optimizer:
        try:
            optimizer = self.builder(weights, lr)
        except Exception as error:
            raise VariantError(f"Cannot build {title(self.key)} from (parameters, lr): {located(error)}.") from error
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise VariantError(f"{title(self.key)} must give a torch optimiser, and gave a {type(optimizer).__name__}.")
        return optimizer

    @torch.no_grad()
    def _require_scheduled(self, like: Tensor) -> None:
        """One that keeps the rate that it was built with would silently go without warm-up and decay."""
        ends = []
        for share in 1.0, 0.5:
            weight = nn.Parameter(torch.ones(8, 8, device=like.device))
            optimizer = self._build([weight], TRIAL_LR)
            try:
                for group in optimizer.param_groups:
                    group["lr"] *= share
                for _ in range(3):
                    weight.grad = torch.linspace(-1, 2, 64, device=like.device).view(8, 8)
                    optimizer.step()
            except Exception as error:
                if out_of_memory(error):
                    raise
                raise VariantError(f"{title(self.key)} cannot take a step: {located(error)}.") from error
            ends.append(weight)
        if torch.equal(*ends):
            raise VariantError(f'{title(self.key)} ignores the schedule. Read group["lr"] in each step.')

    def step(self, lr: float) -> None:
        if self.config.weight_decay and self.decaying:
            torch._foreach_mul_(self.decaying, 1 - lr * self.config.weight_decay)
        for optimizer, peaks in zip(self.optimizers, self.peaks):
            for group, peak in zip(optimizer.param_groups, peaks):
                group["lr"] = peak * (lr / self.peak)
            optimizer.step()

    def save(self) -> bytes:
        """Plain values only. torch's own `load_state_dict` would cast them to their parameter's type."""
        groups = [
            ({**group, "params": None}, [dict(one.state.get(weight, {})) for weight in group["params"]])
            for one in self.optimizers
            for group in one.param_groups
        ]
        if not is_plain(groups):
            raise CannotBeSaved(f"The state of {title(self.key)}")
        torch.save((groups, self.python_state.save()), file := io.BytesIO())
        return file.getvalue()

    def load(self, saved: bytes) -> None:
        groups, python_state = load_plain(saved, self.python_state.device)
        ours = [(one, group) for one in self.optimizers for group in one.param_groups]
        for (optimizer, group), (settings, states) in zip(ours, groups, strict=True):
            group.update(settings, params=group["params"])
            optimizer.state.update({weight: state for weight, state in zip(group["params"], states) if state})
        self.python_state.load(python_state)
