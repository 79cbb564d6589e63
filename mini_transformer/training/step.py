"""The training step and the evaluation pass, with the state that they change."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from mini_transformer.config.schema import Config, derive_seed
from mini_transformer.data.batches import Rows, training_batch
from mini_transformer.fairness.build import GPT
from mini_transformer.isolation import state_restored
from mini_transformer.model.block import Block
from mini_transformer.model.caller import after_step_methods
from mini_transformer.model.gpt import Transformer
from mini_transformer.training.device import DTYPES, Hardware
from mini_transformer.training.optim import Guard, Optimizer, learning_rate
from mini_transformer.training.python_state import PythonState

BATCH_TOKENS = 4096


class StepMetrics(NamedTuple):
    """What a step measured in this process, still on the device."""

    losses: Tensor  # of each sequence
    penalty: Tensor
    grad_norm: Tensor
    skipped: Tensor  # 1.0 if the update was left out
    clipped: Tensor  # 1.0 if the gradient was clipped adaptively


class Trainer:
    def __init__(self, config: Config, hardware: Hardware, tokens: np.ndarray, model: GPT, skip: int = 0) -> None:
        """`skip` is as for `training_batch`."""
        self.config = config
        self.batch_of = partial(training_batch, tokens, config, skip=skip)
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
        self.wants_graph = False  # until `capture_graph` has tried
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
        batch = self.batch_of(step)[first : first + self.processes.share]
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
        if not self.config.train.micro_batch_size:
            size = max(size, BATCH_TOKENS // inputs.shape[1])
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
        """All that a resumed run needs but the scaler. Batches and dropout follow from the seed and the step."""
        parts = {"model": self.model.tensors(), "optimizer": self.optimizer.state, "guard": self.guard.state}
        return {f"{part}.{name}": tensor for part, tensors in parts.items() for name, tensor in tensors.items()}


def wrap_for_training(model: Transformer, *, compiled: bool, recompute: bool) -> None:
    """Replaces any earlier wrapping. The parameters keep their names."""
    run_block: Callable[..., object] = Block.forward
    run_losses: Callable[..., object] = Transformer.losses
    if compiled:  # one compiled block serves every layer, in half the time that the whole model takes
        run_block, run_losses = torch.compile(run_block, dynamic=False), torch.compile(run_losses, dynamic=False)
    if recompute:
        run_block = partial(_checkpointed, run_block)
    for block in model.blocks:
        _replace_method(block, Block.forward, run_block)
    _replace_method(model, Transformer.losses, run_losses)


def _checkpointed(run_block: Callable[..., object], block: Block, *arguments: object) -> object:
    """The second pass leaves no trace, so an FFN that counts its tokens counts them once."""

    def contexts() -> tuple[AbstractContextManager[None], AbstractContextManager[None]]:
        return nullcontext(), state_restored(block, parameters=False)

    return checkpoint(run_block, block, *arguments, use_reentrant=False, context_fn=contexts)


def _replace_method(module: nn.Module, plain: Callable[..., object], in_training: Callable[..., object]) -> None:
    vars(module).pop(plain.__name__, None)
    if in_training is not plain:
        vars(module)[plain.__name__] = partial(_call_by_mode, plain, in_training, module)


def _call_by_mode(
    plain: Callable[..., object], in_training: Callable[..., object], module: nn.Module, *arguments: object
) -> object:
    method = in_training if module.training else plain
    return method(module, *arguments)


@torch.no_grad()
def target_losses(model: nn.Module, rows: Rows, batch_size: int) -> Tensor:
    """The loss of each target, and 0 where it is -1. `model` is any module from tokens to logits."""
    device = next(model.parameters(), torch.empty(0)).device
    inputs, targets = (torch.from_numpy(part).to(device).split(batch_size) for part in rows)
    losses = []
    for x, y in zip(inputs, targets):
        if isinstance(model, Transformer):  # which need not hold all the logits at once
            losses.append(model(x, y)[0])
        else:
            losses.append(F.cross_entropy(model(x).float().mT, y, ignore_index=-1, reduction="none"))
    return torch.cat(losses)


def mean_loss(model: nn.Module, rows: Rows, precision: str) -> float:
    """The mean in evaluation mode, summed in float64. The model is left in the mode that it had."""
    device, was_training, mixed = next(model.parameters(), torch.empty(0)).device, model.training, precision != "fp32"
    try:
        with torch.autocast(device.type, DTYPES[precision] if mixed else None, mixed):
            losses = target_losses(model.eval(), rows, max(BATCH_TOKENS // rows[0].shape[1], 1))
    finally:
        model.train(was_training)
    return float(losses.cpu().double().sum()) / int((rows[1] >= 0).sum())
