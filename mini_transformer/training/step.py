"""The training step, and the state that it changes."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import NamedTuple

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
        self.wrapped = hardware.wrap(self.model)
        self.optimizer = Optimizer(
            self.model, config, torch.bfloat16 if hardware.precision == "bf16" else torch.float32
        )
        self.guard = Guard(config.optim, hardware.device)
        self.scaler = torch.amp.GradScaler(hardware.device.type, enabled=hardware.precision == "fp16")
        self.weights = list(self.model.parameters())

    def train_step(self, step: int) -> Figures:
        hardware, processes = self.hardware, self.processes
        first, end = processes.rank * processes.share, (processes.rank + 1) * processes.share
        batch = hardware.put(training_batch(self.tokens, self.config, step)[first:end])
        z_loss, recompute = self.config.optim.z_loss, self.config.train.activation_checkpointing
        sequence_losses, penalties = [], []
        for weight in self.weights:
            weight.grad = None
        if hardware.compiled:
            torch.compiler.cudagraph_mark_step_begin()

        for row, rows in zip(range(first, end, processes.micro_batch), batch.split(processes.micro_batch)):
            hardware.seed(derive_seed(self.config.seed, "dropout", step, row))
            more_to_come, part = processes.world > 1 and row + len(rows) < end, len(rows) / processes.share
            with self.wrapped.no_sync() if more_to_come else nullcontext():
                inputs, targets = rows[:, :-1].contiguous(), rows[:, 1:].contiguous()
                with hardware.autocast():
                    losses, penalty = self.wrapped(inputs, targets, z_loss, recompute)
                sequence_losses.append(losses.detach().mean(1))
                penalties.append(penalty.detach() * part)
                self.scaler.scale((losses.mean() + penalty) * part).backward()

        self.scaler.unscale_(self.optimizer)  # type: ignore[arg-type]
        norm, skip, clipped = self.guard([weight.grad for weight in self.weights if weight.grad is not None])
        self.optimizer.step(learning_rate(self.config, step), skip)
        self.scaler.update()
        return Figures(torch.cat(sequence_losses), torch.stack(penalties).sum(), norm, skip, clipped)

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
    def observing(self) -> Iterator[None]:
        """Evaluation mode, in which a user's variant cannot change its own state."""
        with ExitStack() as stack:
            stack.callback(self.model.train)
            for block in self.model.blocks if self.hardware.variants.code else ():
                stack.enter_context(untouched(block.ffn))
            self.model.eval()
            yield

    def tensors(self) -> dict[str, Tensor]:
        """With the scaler, all that a resumed run needs: batches and dropout follow from (seed, step)."""
        parts = {"model": self.model.tensors(), "optimizer": self.optimizer.state, "guard": self.guard.state}
        return {f"{part}.{name}": tensor for part, tensors in parts.items() for name, tensor in tensors.items()}
