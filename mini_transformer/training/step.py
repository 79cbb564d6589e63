"""The training step, and the state that it changes."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mini_transformer.config.schema import Config, derive_seed
from mini_transformer.data.batches import training_batch
from mini_transformer.model.causality import untouched
from mini_transformer.model.gpt import GPT
from mini_transformer.training.guard import Guard
from mini_transformer.training.hardware import Hardware
from mini_transformer.training.optim import Optimizer, learning_rate


class Figures(NamedTuple):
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
        self.wrapped: Any = self.model  # `warm_up` wraps it for several processes
        self.optimizer = Optimizer(model, config, torch.bfloat16 if hardware.precision == "bf16" else torch.float32)
        self.guard = Guard(config.optim, hardware.device)
        self.scaler = torch.amp.GradScaler(hardware.device.type, enabled=hardware.precision == "fp16")
        self.weights = list(model.parameters())
        self.replay: Callable[[Tensor, Tensor], Figures] | None = None  # `update`, as a captured graph

    def train_step(self, step: int) -> Figures:
        batch, lr = self.inputs(step)
        if self.replay is None:
            return self.update(batch, lr, partial(self.seed, step))
        self.seed(step, 0)
        return self.replay(batch, lr)

    def inputs(self, step: int) -> tuple[Tensor, Tensor]:
        """This process's share of the batch, and the learning rate."""
        first = self.processes.rank * self.processes.share
        batch = training_batch(self.tokens, self.config, step)[first : first + self.processes.share]
        return self.hardware.put(batch), torch.full((), learning_rate(self.config, step), device=self.hardware.device)

    def seed(self, step: int, row: int) -> None:
        self.hardware.seed(
            derive_seed(self.config.seed, "dropout", step, self.processes.rank * self.processes.share + row)
        )

    def update(self, batch: Tensor, lr: Tensor, seed: Callable[[int], None] | None = None) -> Figures:
        """Tensors in and tensors out, with all state changed in place. `seed` is called ahead of each micro-batch."""
        losses, penalty = self.gradients(batch, seed)
        self.scaler.unscale_(self.optimizer)  # type: ignore[arg-type]
        norm, skip, clipped = self.guard([weight.grad for weight in self.weights if weight.grad is not None])
        self.optimizer.step(lr, skip)
        self.scaler.update()
        return Figures(losses, penalty, norm, skip, clipped)

    def gradients(self, batch: Tensor, seed: Callable[[int], None] | None = None) -> tuple[Tensor, Tensor]:
        """Fills each weight's `grad`. Returns each sequence's loss, and the penalty."""
        z_loss, recompute = self.config.optim.z_loss, self.config.train.activation_checkpointing
        sequence_losses, penalties = [], []
        for weight in self.weights:
            weight.grad = None
        for row in range(0, len(batch), self.processes.micro_batch):
            if seed:
                seed(row)
            rows = batch[row : row + self.processes.micro_batch]
            more_to_come, part = row + len(rows) < len(batch), len(rows) / len(batch)
            with self.wrapped.no_sync() if more_to_come and self.wrapped is not self.model else nullcontext():
                with self.hardware.autocast():
                    losses, penalty = self.wrapped(
                        rows[:, :-1].contiguous(), rows[:, 1:].contiguous(), z_loss, recompute
                    )
                sequence_losses.append(losses.detach().mean(1))
                penalties.append(penalty.detach() * part)
                self.scaler.scale((losses.mean() + penalty) * part).backward()
        return torch.cat(sequence_losses), torch.stack(penalties).sum()

    @torch.no_grad()
    def evaluate(self, inputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """The summed loss of each row. The processes share the rows out."""
        hardware, processes = self.hardware, self.processes
        sums, size = torch.zeros(len(inputs), device=hardware.device), processes.micro_batch
        with self.observing(), hardware.autocast():
            for start in range(processes.rank * size, len(inputs), processes.world * size):
                rows = slice(start, start + size)
                sums[rows] = self.model(hardware.put(inputs[rows]), hardware.put(targets[rows]))[0].sum(1)
        return processes.sum(sums).cpu().double().numpy()

    @contextmanager
    def ffns_untouched(self) -> Iterator[None]:
        """A user's variant may keep state of its own, which only training may change."""
        with ExitStack() as stack:
            for block in self.model.blocks if self.model.variants.code else ():
                stack.enter_context(untouched(block.ffn))
            yield

    @contextmanager
    def observing(self) -> Iterator[None]:
        with self.ffns_untouched():
            try:
                self.model.eval()
                yield
            finally:
                self.model.train()

    def tensors(self) -> dict[str, Tensor]:
        """With the scaler, all that a resumed run needs: batches and dropout follow from (seed, step)."""
        parts = {"model": self.model.tensors(), "optimizer": self.optimizer.state, "guard": self.guard.state}
        return {f"{part}.{name}": tensor for part, tensors in parts.items() for name, tensor in tensors.items()}
