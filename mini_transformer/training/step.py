"""The training step, and the state that it changes."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mini_transformer.config.schema import Config, derive_seed
from mini_transformer.data.batches import training_batch
from mini_transformer.fairness.build import GPT
from mini_transformer.model.caller import after_step_methods
from mini_transformer.state import state_restored
from mini_transformer.training.evaluation import target_losses
from mini_transformer.training.guard import Guard
from mini_transformer.training.hardware import Hardware
from mini_transformer.training.optim import Optimizer, learning_rate
from mini_transformer.training.python_state import PythonState
from mini_transformer.wrapping import wrap_for_training


class StepMetrics(NamedTuple):
    """What a step measured in this process, still on the device."""

    losses: Tensor  # of each sequence
    penalty: Tensor
    grad_norm: Tensor
    skipped: Tensor  # 1.0 if the update was left out
    clipped: Tensor  # 1.0 if the gradient was clipped adaptively


class Trainer:
    def __init__(self, config: Config, hardware: Hardware, tokens: np.ndarray, model: GPT) -> None:
        self.config, self.tokens = config, tokens
        self.hardware, self.processes = hardware, hardware.processes
        self.model = model.to(hardware.device)
        wrap_for_training(model, compiled=False, recompute=config.train.activation_checkpointing)
        self.wrapped: Any = self.model  # `warm_up` wraps it for several processes
        muon_dtype = torch.bfloat16 if hardware.precision == "bf16" else torch.float32
        self.optimizer = Optimizer(model, config.optim, muon_dtype)
        self.guard = Guard(config.optim, hardware.device)
        self.scaler = torch.amp.GradScaler(hardware.device.type, enabled=hardware.precision == "fp16")
        self.weights = list(model.parameters())
        self.after_step_methods = after_step_methods(model)
        self.replay: Callable[[Tensor, Tensor], StepMetrics] | None = None  # `update`, as a captured graph
        self.held_by_graph: list[object] = []
        self.python_state = PythonState(model)

    def train_step(self, step: int) -> StepMetrics:
        batch, lr = self.inputs(step)
        if self.replay is None:
            return self.update(batch, lr, partial(self.seed, step))
        self.seed(step, 0)
        return self.replay(batch, lr)

    def inputs(self, step: int) -> tuple[Tensor, Tensor]:
        """This process's share of the batch, and the learning rate."""
        first = self.processes.rank * self.processes.share
        batch = training_batch(self.tokens, self.config, step)[first : first + self.processes.share]
        lr = learning_rate(self.config.optim, self.config.train.steps, step)
        return self.hardware.put(batch), torch.full((), lr, device=self.hardware.device)

    def seed(self, step: int, row: int) -> None:
        row_in_global_batch = self.processes.rank * self.processes.share + row
        self.hardware.seed(derive_seed(self.config.seed, "dropout", step, row_in_global_batch))

    def update(self, batch: Tensor, lr: Tensor, seed: Callable[[int], None] | None = None) -> StepMetrics:
        """Tensors in and tensors out, with all state changed in place. `seed` is called ahead of each micro-batch."""
        losses, penalty = self.gradients(batch, seed)
        self.scaler.unscale_(self.optimizer)  # type: ignore[arg-type]
        norm, skip, clipped = self.guard([weight.grad for weight in self.weights if weight.grad is not None])
        self.optimizer.step(lr, skip)
        self.scaler.update()
        with torch.no_grad():
            for after_step in self.after_step_methods:
                after_step()
        return StepMetrics(losses, penalty, norm, skip, clipped)

    def gradients(self, batch: Tensor, seed: Callable[[int], None] | None = None) -> tuple[Tensor, Tensor]:
        """Fills each weight's `grad`. Returns each sequence's loss, and the penalty."""
        sequence_losses, penalties = [], []
        for weight in self.weights:
            weight.grad = None
        for row in range(0, len(batch), self.processes.micro_batch):
            if seed:
                seed(row)
            rows = batch[row : row + self.processes.micro_batch]
            inputs, targets = rows[:, :-1].contiguous(), rows[:, 1:].contiguous()
            part, is_last = len(rows) / len(batch), row + len(rows) == len(batch)
            with self._synchronising(is_last):
                with self.hardware.autocast():
                    losses, penalty = self.wrapped(inputs, targets, self.config.optim.z_loss)
                sequence_losses.append(losses.detach().mean(1))
                penalties.append(penalty.detach() * part)
                self.scaler.scale((losses.mean() + penalty) * part).backward()
        return torch.cat(sequence_losses), torch.stack(penalties).sum()

    def _synchronising(self, now: bool) -> AbstractContextManager[None]:
        """Several processes average their gradients only after the last micro-batch."""
        if now or self.wrapped is self.model:
            return nullcontext()
        return self.wrapped.no_sync()

    def evaluate(self, inputs: np.ndarray, targets: np.ndarray) -> Tensor:
        """The loss of each target. The processes share the batches out."""
        processes, size = self.processes, self.processes.micro_batch
        ours = np.arange(len(inputs)) // size % processes.world == processes.rank
        losses = torch.zeros(targets.shape, device=self.hardware.device)
        with self.observing(), self.hardware.autocast():
            if ours.any():
                losses[ours] = target_losses(self.model, (inputs[ours], targets[ours]), size)
        return processes.sum(losses).cpu()

    @contextmanager
    def own_state_restored(self) -> Iterator[None]:
        """A user's variant may keep state of its own, which only training may change."""
        with ExitStack() as stack:
            if self.model.variants.code:
                for part in self.model.parts:
                    stack.enter_context(state_restored(part.module))
            yield

    @contextmanager
    def observing(self) -> Iterator[None]:
        with self.own_state_restored():
            try:
                self.model.eval()
                yield
            finally:
                self.model.train()

    def tensors(self) -> dict[str, Tensor]:
        """With the scaler, all that a resumed run needs: batches and dropout follow from (seed, step)."""
        parts = {"model": self.model.tensors(), "optimizer": self.optimizer.state, "guard": self.guard.state}
        return {f"{part}.{name}": tensor for part, tensors in parts.items() for name, tensor in tensors.items()}
