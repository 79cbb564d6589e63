"""Runs a user's optimiser as its authors wrote it, on our schedule, and saves its state."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from mini_transformer.errors import InputError, VariantCrashed, VariantError, out_of_memory
from mini_transformer.fairness.build import GPT
from mini_transformer.fairness.roles import Role
from mini_transformer.plugins.imports import located
from mini_transformer.plugins.registry import key_of, takes_only_matrices, title
from mini_transformer.plugins.site import Signature
from mini_transformer.training.python_state import CannotBeSaved, PythonState, dump_plain, is_plain, load_plain

LR_NAMES = ("lr", "learning_rate")
TRIAL_LR, TRIAL_STEPS = 0.01, 1000
SMALLEST_STEP = 0.05  # as a share of the LR. An optimiser that starts with less has a step size of its own


class OwnOptimizer:
    """One is built for each LR multiple, so that the user's code gets a plain list of parameters and one rate."""

    def __init__(self, model: GPT) -> None:
        self.key, self.config = key_of("optimizer", model.config), model.config.optim
        self.builder = model.variants.classes[self.key]
        own = {
            model.get_parameter(name): role for name, role in model.roles.items() if role.optimizer == self.config.name
        }
        self.weights: list[Tensor] = list(own)
        self.decaying: list[Tensor] = [weight for weight, role in own.items() if role.decays]
        self.stand_ins: dict[Tensor, tuple[Role, list[nn.Parameter]]] = {}
        by_multiple: dict[float, list[nn.Parameter]] = defaultdict(list)
        only_matrices = takes_only_matrices(self.builder)
        for weight, role in own.items():
            given = [weight]
            if only_matrices and (weight.ndim, role.use.parts, role.use.fan_in_axis) != (2, 1, 1):
                given = [nn.Parameter(matrix.contiguous().clone()) for matrix in _as_linear(role, weight.data)]
                self.stand_ins[weight] = role, given
            by_multiple[role.lr] += given

        advice = f' If it takes only matrices, write register_optimizer("{self.config.name}", only="matrices").'
        self.advice = ""  # for a failure between the trial, which is on a matrix, and the end of the first step
        self._require_schedule_and_decay(model.tokens.weight.device)
        self.advice = "" if only_matrices else advice
        self.peak = self.config.lr or 1.0
        self.optimizers = [self._build(weights, self.peak * multiple) for multiple, weights in by_multiple.items()]
        self.peaks = [[float(group["lr"]) for group in one.param_groups] for one in self.optimizers]
        self.with_modes, self.is_evaluating = list(filter(_has_modes, self.optimizers)), False
        self.with_inner = _with_inner(self.optimizers)
        owners = {f"optimizer {i}": one for i, one in enumerate(self.with_inner)}
        saved_here = [part for one in self.with_inner for part in (one, _state(one), one.param_groups)]
        self.python_state = PythonState(model, owners, saved_here)

    def _build(self, weights: list[nn.Parameter], lr: float) -> Any:
        lr_name = next((name for name in Signature(self.builder, "optimizer").names if name in LR_NAMES), None)
        positional, keywords = ([], {lr_name: lr}) if lr_name else ([lr], {})
        with self._failure(VariantError, f"Cannot build {title(self.key)} from (parameters, lr)"):
            optimizer = self.builder(weights, *positional, **keywords, **deepcopy(self.config.options))
            if _has_modes(optimizer):
                optimizer.train()
        if not _is_optimizer(optimizer):
            raise VariantError(f"{title(self.key)} must give a torch optimiser, and gave a {type(optimizer).__name__}.")
        return optimizer

    def _require_schedule_and_decay(self, device: torch.device) -> None:
        """Refuses one that would silently go without the schedule, or that our weight decay does not suit."""
        moves, has_modes = self._trial(1.0, device)
        if moves.any() and torch.equal(moves, self._trial(0.5, device)[0]):
            raise VariantError(f'{title(self.key)} ignores the schedule. Read group["lr"] in each step.')
        if self.config.weight_decay and (has_modes or 0 < moves[0].abs().max() < SMALLEST_STEP * TRIAL_LR):
            reason = "keeps a copy of the weights" if has_modes else "sets its own step size"
            raise VariantError(
                f"{title(self.key)} {reason}, so the trainer cannot apply optim.weight_decay at the LR. Set "
                f"optim.weight_decay=0, and use its own decay: optim.options.weight_decay={self.config.weight_decay:g}."
            )

    @torch.no_grad()
    def _trial(self, share: float, device: torch.device) -> tuple[Tensor, bool]:
        """Returns how far a small matrix has moved after each of three steps, from the first that moves it."""
        start = torch.ones(8, 8, device=device).triu()  # its zeros show a step of any size
        weight, moves = nn.Parameter(start.clone()), list[Tensor]()
        optimizer = self._build([weight], TRIAL_LR)
        with self._failure(VariantError):
            for group in optimizer.param_groups:
                group["lr"] *= share
            for _ in range(TRIAL_STEPS):
                weight.grad = torch.linspace(-1, 2, 64, device=device).view(8, 8)
                optimizer.step()
                if (weight != start).any():
                    moves.append(weight - start)
                if len(moves) == 3:
                    break
        return torch.stack(moves or [0 * start]), _has_modes(optimizer)

    @contextmanager
    def _failure(self, kind: type[VariantError], what: str = "") -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if out_of_memory(error):
                raise
            what = what or f"{title(self.key)} cannot take a step"
            raise kind(f"{what}: {located(error)}.{self.advice}") from error

    @contextmanager
    def _through_stand_ins(self) -> Iterator[None]:
        """A fused, stacked or transposed weight is updated as separate matrices, as it is under Muon."""
        for weight, (role, stand_ins) in self.stand_ins.items():
            torch._foreach_copy_([*stand_ins], _as_linear(role, weight))
            for stand_in, grad in zip(stand_ins, [] if weight.grad is None else _as_linear(role, weight.grad)):
                stand_in.grad = grad.contiguous()
        yield
        for weight, (role, stand_ins) in self.stand_ins.items():
            torch._foreach_copy_(_as_linear(role, weight), [*stand_ins])

    def step(self, lr: float) -> None:
        if self.config.weight_decay and self.decaying:
            torch._foreach_mul_(self.decaying, 1 - lr * self.config.weight_decay)
        with self._failure(VariantCrashed), self._through_stand_ins():
            for optimizer, peaks in zip(self.optimizers, self.peaks):
                for group, peak in zip(optimizer.param_groups, peaks):
                    group["lr"] = peak * (lr / self.peak)
                optimizer.step()
        self.advice = ""

    @contextmanager
    @torch.no_grad()
    def evaluating(self) -> Iterator[None]:
        """Puts in the weights that `eval()` gives. Those for training come back exactly, where `train()` rounds."""
        if self.is_evaluating or not self.with_modes:
            yield
            return
        for_training = [weight.clone() for weight in self.weights]
        self._set_mode("eval")
        try:
            yield
        finally:
            self._set_mode("train")
            torch._foreach_copy_(self.weights, for_training)

    def _set_mode(self, mode: str) -> None:
        self.is_evaluating = mode == "eval"
        with self._through_stand_ins():
            for optimizer in self.with_modes:
                getattr(optimizer, mode)()

    def save(self) -> dict[str, bytes]:
        """Plain values only. torch's own `load_state_dict` would cast them to their parameter's type."""
        groups = [
            ({**group, "params": None}, [dict(_state(one).get(weight, {})) for weight in group["params"]])
            for one in self.with_inner
            for group in one.param_groups
        ]
        unbound = [
            {key: value for key, value in _state(one).items() if not torch.is_tensor(key)} for one in self.with_inner
        ]
        if not is_plain([groups, unbound]):
            raise CannotBeSaved(f"The state of {title(self.key)}")
        saved: dict[str, object] = {"own optimizer": (groups, self.python_state.save())}
        if any(unbound):  # state that belongs to no one parameter
            saved["unbound state"] = unbound
        if self.with_modes:  # the checkpoint's model has the weights for evaluation
            saved["training weights"] = [weight.detach() for weight in self.weights]
        return {key: dump_plain(value) for key, value in saved.items()}

    @torch.no_grad()
    def load(self, saved: dict[str, Any], from_cpu: bool) -> None:
        def part(key: str) -> Any:
            return load_plain(saved[key], self.python_state.device, from_cpu) if key in saved else []

        groups, python_state = part("own optimizer")
        ours = [(one, group) for one in self.with_inner for group in one.param_groups]
        if len(groups) != len(ours):
            raise InputError(f"The checkpoint lacks state of {title(self.key)}. Add overwrite=true to start again.")
        for (optimizer, group), (settings, states) in zip(ours, groups):
            group.update(settings, params=group["params"])
            _state(optimizer).update({weight: state for weight, state in zip(group["params"], states) if state})
        for optimizer, state in zip(self.with_inner, part("unbound state")):
            _state(optimizer).update(state)
        self.python_state.load(python_state, from_cpu)
        if weights := part("training weights"):
            torch._foreach_copy_(self.weights, weights)


def _is_optimizer(value: object) -> bool:
    """Some wrappers are no subclass of torch's."""
    return not isinstance(value, type) and all(hasattr(value, name) for name in ("step", "param_groups"))


def _state(optimizer: object) -> dict:
    """A wrapper may have none of its own."""
    return getattr(optimizer, "state", {})


def _has_modes(optimizer: object) -> bool:
    return callable(getattr(optimizer, "eval", None)) and callable(getattr(optimizer, "train", None))


def _with_inner(optimizers: list[Any]) -> list[Any]:
    """Adds those that they wrap, at any depth."""
    found = list(optimizers)
    for optimizer in found:
        for value in vars(optimizer).values():
            held = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
            found += [inner for inner in held if _is_optimizer(inner) and inner not in found]
    return found


def _as_linear(role: Role, tensor: Tensor) -> list[Tensor]:
    """Its matrices as views, each (out, in) as in `nn.Linear`."""
    return [matrix if role.use.fan_in_axis else matrix.mT for matrix in role.matrices(tensor)]
