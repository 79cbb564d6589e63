"""The optimisers, their schedules, and gradient clipping. Only a user's optimiser waits for a CUDA device."""

import math
from collections import defaultdict
from contextlib import AbstractContextManager, nullcontext
from functools import reduce

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from mini_transformer.config.schema import BUILT_IN_OPTIMIZERS, OptimConfig
from mini_transformer.fairness.build import GPT
from mini_transformer.training.own_optimizer import OwnOptimizer

NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
NEWTON_SCHULZ_STEPS = 5
DECAY, WARMUP = 0.97, 25  # of the running mean and variance of the gradient norm, as in ZClip
CLIP_Z, SKIP_Z = 2.5, 6.0


def learning_rate(optim: OptimConfig, steps: int, step: int) -> float:
    """The LR at `step` of `steps`, counted from 1."""
    warmup = round(optim.warmup * steps if optim.warmup < 1 else optim.warmup)
    if step <= warmup:
        return optim.lr * step / warmup
    left = (steps - step + 1) / (steps - warmup)  # of the steps after the warm-up, this one included
    if optim.schedule == "cosine":
        height = (1 - math.cos(math.pi * left)) / 2
    elif optim.schedule == "wsd" and optim.decay:
        height = min(max(left, (steps - step + 1) / (optim.decay * steps)), 1.0)
    else:
        height = 1.0
    return optim.lr * (optim.final_lr + (1 - optim.final_lr) * height)


def orthogonalise(x: Tensor) -> Tensor:
    """Moves the singular values of each matrix in a stack (N, rows, columns) to near 1."""
    a, b, c = NEWTON_SCHULZ
    tall = x.shape[1] > x.shape[2]  # it is worked on as it lies, since transposing it in memory is slow
    x = x / torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp(min=1e-7)
    full_precision = x.dtype == torch.float32 and torch.get_float32_matmul_precision() == "highest"
    if full_precision and max(x.shape[1:]) >= 2 * min(x.shape[1:]):
        return x @ _orthogonalising_factor(x.mT @ x).mT if tall else _orthogonalising_factor(x @ x.mT) @ x
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x.mT @ x if tall else x @ x.mT
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.baddbmm(x, x, factor, beta=a) if tall else torch.baddbmm(x, factor, x, beta=a)
    return x


def _orthogonalising_factor(gram: Tensor) -> Tensor:
    """The same iteration on an oblong matrix's small Gram matrix. 16 bits are too coarse for it, and so is TF32."""
    a, b, c = NEWTON_SCHULZ
    factors = []
    for step in range(1, NEWTON_SCHULZ_STEPS + 1):
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        factor.diagonal(dim1=1, dim2=2).add_(a)
        factors.append(factor)
        if step < NEWTON_SCHULZ_STEPS:
            gram = torch.bmm(torch.bmm(factor, gram), factor)
    return reduce(lambda product, factor: torch.bmm(factor, product), factors)


class Optimizer:
    """Muon, AdamW and a user's own, each for the tensors whose role names it. One learning rate drives both."""

    def __init__(self, model: GPT, config: OptimConfig, muon_dtype: torch.dtype) -> None:
        self.config, self.muon_dtype, self.roles = config, muon_dtype, model.roles
        self.weights = dict(model.named_parameters())
        self.param_groups = [{"params": list(self.weights.values())}]  # what GradScaler reads
        self.own = None if config.name in BUILT_IN_OPTIMIZERS else OwnOptimizer(model)
        self.state: dict[str, Tensor] = {}
        self.muon: dict[tuple[float, int, int], list[str]] = defaultdict(list)  # by LR multiple and shape
        self.adam: dict[tuple[float, bool], list[str]] = defaultdict(list)  # by LR multiple and whether they decay
        for name, weight in self.weights.items():
            role = self.roles[name]
            if role.optimizer in BUILT_IN_OPTIMIZERS:
                self.state[f"{name}.mean"] = torch.zeros_like(weight)
            if role.optimizer == "muon":
                rows, columns = role.matrices(weight)[0].shape
                self.muon[role.lr, rows, columns].append(name)
            elif role.optimizer == "adamw":
                self.state[f"{name}.square"] = torch.zeros_like(weight)
                self.state[f"{name}.count"] = torch.zeros((), device=weight.device)
                self.adam[role.lr, role.decays].append(name)

    @torch.no_grad()
    def step(self, lr: Tensor, skip: Tensor) -> None:
        """`skip` is 1.0 to leave the weights and the state as they are, else 0.0."""
        if skip.is_mps and skip:  # its fused kernel ignores `found_inf` in torch 2.11
            return
        for weight in self.weights.values():
            if weight.grad is None and weight.requires_grad:
                weight.grad = torch.zeros_like(weight)
        for (multiple, decays), names in self.adam.items():
            weights, grads = self._weights(names)
            means, squares, counts = (
                [self.state[f"{name}.{part}"] for name in names] for part in ("mean", "square", "count")
            )
            # Weight decay ignores the LR multiple, by which the kernel would multiply it.
            adamw(
                *(weights, grads, means, squares, [], counts),
                fused=True,
                found_inf=skip,
                amsgrad=False,
                maximize=False,
                beta1=self.config.beta1,
                beta2=self.config.beta2,
                lr=lr * multiple,
                weight_decay=self.config.weight_decay / multiple if decays else 0.0,
                eps=1e-8,
            )
        for (multiple, _, _), names in self.muon.items():
            self._muon(names, lr, multiple, 1 - skip)
        if self.own and not skip:
            self.own.step(float(lr))

    def evaluating(self) -> AbstractContextManager[None]:
        """Gives the model the weights to score and to store. A schedule-free optimiser trains at others."""
        return self.own.evaluating() if self.own else nullcontext()

    def _weights(self, names: list[str]) -> tuple[list[Tensor], list[Tensor]]:
        weights: list[Tensor] = [self.weights[name] for name in names]
        return weights, [weight.grad for weight in weights if weight.grad is not None]

    def _muon(self, names: list[str], lr: Tensor, multiple: float, apply: Tensor) -> None:
        """`apply` is 1.0, or 0.0 in a step that is skipped."""

        def matrices(tensors: list[Tensor]) -> list[Tensor]:
            return [matrix for name, tensor in zip(names, tensors) for matrix in self.roles[name].matrices(tensor)]

        weights, grads = map(matrices, self._weights(names))
        means, momentum = matrices([self.state[f"{name}.mean"] for name in names]), self.config.momentum
        grad = torch.stack(grads).nan_to_num_(0.0, 0.0, 0.0)  # only a skipped step has any
        mean = torch.stack(means).lerp_(grad, apply * (1 - momentum))
        torch._foreach_copy_(means, list(mean))
        update = orthogonalise(grad.lerp_(mean, momentum).to(self.muon_dtype)).to(grad.dtype)  # Nesterov
        if self.config.weight_decay:
            torch._foreach_mul_(weights, 1 - apply * (lr * self.config.weight_decay))
        # This scale gives the update about the RMS of AdamW's, whatever the matrix's shape.
        step_size = -lr * multiple * 0.2 * math.sqrt(max(update.shape[1:]))
        torch._foreach_add_(weights, list(update.mul_(apply * step_size)))


class Guard:
    """Decides with tensors alone, so that the host never waits for the answer."""

    def __init__(self, config: OptimConfig, device: torch.device) -> None:
        self.config = config
        self.state = {name: torch.zeros((), device=device) for name in ("count", "mean", "variance")}

    @torch.no_grad()
    def __call__(self, grads: list[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        """Clips in place. Returns the norm before clipping, whether to skip the update, and whether ZClip acted.

        The last two are 0.0 or 1.0.
        """
        norm = torch.nn.utils.get_total_norm(grads)
        skip, clipped, allowed = ~norm.isfinite(), torch.zeros_like(norm), norm
        if self.config.adaptive_clip or self.config.skip_spikes:
            mean, sd = self.state["mean"].clone(), self.state["variance"].sqrt().clamp(min=1e-12)
            z = torch.where(self.state["count"] >= WARMUP, (norm - mean) / sd, 0.0)
            if self.config.skip_spikes:
                skip = skip | (z > SKIP_Z)
            if self.config.adaptive_clip:
                clipped = (z > CLIP_Z) & ~skip
                allowed = torch.where(z > CLIP_Z, mean + CLIP_Z**2 * sd / z, norm)
            # A spike enters the statistics only up to the threshold, so that it cannot hide the next one.
            self._learn(torch.where(z > SKIP_Z, mean + SKIP_Z * sd, norm if self.config.skip_spikes else allowed))
        if self.config.clip:
            allowed = allowed.clamp(max=self.config.clip)
        if self.config.clip or self.config.adaptive_clip:
            torch._foreach_mul_(grads, (allowed / norm.clamp(min=1e-12)).clamp(max=1))
        return norm, skip.float(), clipped.float()

    def _learn(self, norm: Tensor) -> None:
        count, mean, variance = self.state["count"], self.state["mean"], self.state["variance"]
        finite = norm.isfinite()
        count += finite
        rate = (1 / count.clamp(min=1)).clamp(min=1 - DECAY) * finite  # a plain average at first
        change = torch.where(finite, norm - mean, 0.0)
        mean += rate * change
        variance.copy_((1 - rate) * (variance + rate * change**2))
