"""The training step, and the state that it changes."""

from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor

from mini_transformer.config import Config, derive_seed
from mini_transformer.data.batches import training_batch
from mini_transformer.model.gpt import GPT
from mini_transformer.training.guard import Guard
from mini_transformer.training.optim import Optimizer, learning_rate
from mini_transformer.training.runtime import Runtime


class Trainer:
    def __init__(self, config: Config, runtime: Runtime, tokens: np.ndarray, vocab_size: int) -> None:
        self.config, self.runtime, self.tokens = config, runtime, tokens
        self.model = GPT(config, vocab_size).to(runtime.device)
        self.wrapped = runtime.wrap(self.model)
        self.optimizer = Optimizer(self.model, config, torch.bfloat16 if runtime.precision == "bf16" else torch.float32)
        self.guard = Guard(config.optim, runtime.device)
        self.scaler = torch.amp.GradScaler(runtime.device.type, enabled=runtime.precision == "fp16")
        self.weights = list(self.model.parameters())

    def train_step(self, step: int) -> Tensor:
        """One update. Returns, still on the device, the gradient's norm, whether the update was skipped, whether it
        was clipped adaptively, the penalty, and the loss of each sequence. Summed over processes, each is whole."""
        runtime, size = self.runtime, self.config.train.batch_size
        first, end = runtime.rank * runtime.share, (runtime.rank + 1) * runtime.share
        batch = runtime.put(training_batch(self.tokens, self.config, step)[first:end])
        figures = torch.zeros(4 + size, device=runtime.device)
        for weight in self.weights:
            weight.grad = None
        if runtime.compiled:
            torch.compiler.cudagraph_mark_step_begin()

        for row, rows in zip(range(first, end, runtime.micro_batch), batch.split(runtime.micro_batch)):
            runtime.seed(derive_seed(self.config.seed, "dropout", step, row))
            more_to_come = runtime.world > 1 and row + len(rows) < end
            with self.wrapped.no_sync() if more_to_come else nullcontext():
                with runtime.autocast():
                    losses, penalty = self.wrapped(rows[:, :-1].contiguous(), rows[:, 1:].contiguous())
                figures[4 + row : 4 + row + len(rows)] = losses.detach().mean(1)
                figures[3] += penalty.detach() * (len(rows) / size)
                self.scaler.scale((losses.mean() + penalty) * (len(rows) / runtime.share)).backward()

        self.scaler.unscale_(self.optimizer)  # type: ignore[arg-type]
        norm, skip, clipped = self.guard([weight.grad for weight in self.weights if weight.grad is not None])
        self.optimizer.step(learning_rate(self.config, step), skip)
        self.scaler.update()
        if runtime.rank == 0:
            figures[:3] = torch.stack([norm, skip, clipped])
        return figures

    @torch.no_grad()
    def evaluate(self, inputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """The summed loss of each row. The processes share the rows out."""
        runtime = self.runtime
        sums = torch.zeros(len(inputs), device=runtime.device)
        self.model.eval()
        for start in range(runtime.rank * runtime.micro_batch, len(inputs), runtime.world * runtime.micro_batch):
            rows = slice(start, start + runtime.micro_batch)
            with runtime.autocast():
                sums[rows] = self.model(runtime.put(inputs[rows]), runtime.put(targets[rows]))[0].sum(1)
        self.model.train()
        return runtime.sum(sums).cpu().double().numpy()

    def tensors(self) -> dict[str, Tensor]:
        """With the scaler, all that a resumed run needs: batches and dropout follow from (seed, step)."""
        parts = {"model": self.model.tensors(), "optimizer": self.optimizer.state, "guard": self.guard.state}
        return {f"{part}.{name}": tensor for part, tensors in parts.items() for name, tensor in tensors.items()}
