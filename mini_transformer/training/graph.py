"""Compiles the step, and captures it as a CUDA graph. Neither changes a weight."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from mini_transformer.console import say, warn
from mini_transformer.errors import InputError, first_line, out_of_memory
from mini_transformer.training.capture_check import CaptureCheck, check_capture
from mini_transformer.training.step import StepMetrics, Trainer, wrap_for_training

Step = Callable[[], StepMetrics]


def warm_up(trainer: Trainer) -> None:
    hardware, config, model = trainer.hardware, trainer.config, trainer.model
    graph = config.train.cuda_graph == "true" or (config.train.cuda_graph == "auto" and hardware.cuda)
    check = check_capture(model) if graph or hardware.compiled else CaptureCheck()
    if hardware.compiled and check.blocker and config.compile == "auto":
        say(f"Running eagerly: {check.blocker}.")
        hardware.compiled = False
    elif hardware.compiled and check.blocker:
        warn(f"Parts of this run may not stay compiled: {check.blocker}.")
    hardware.set_deterministic(config.train.deterministic)
    _try_gradients(trainer)
    trainer.wrapped = trainer.processes.wrap(model, hardware.device, may_leave_unused=bool(model.variants.code))
    if graph and (reason := why_no_graph(trainer, check)):
        say(f"Running without a CUDA graph: {reason}.")
    else:
        trainer.wants_graph = graph


def warm_up_for_timing(trainer: Trainer) -> None:
    """After this, each step runs as those in the middle of a run do."""
    warm_up(trainer)
    if trainer.wants_graph:
        trainer.train_step(1)
        capture_graph(trainer)


def _try_gradients(trainer: Trainer) -> None:
    """Takes one backward pass. If that fails, it gives up determinism or compiling where it may, and tries again."""
    hardware, recompute = trainer.hardware, trainer.config.train.activation_checkpointing
    try:
        wrap_for_training(trainer.model, compiled=hardware.compiled, recompute=recompute)
        with trainer.own_state_restored():
            trainer.seed(1, 0)
            trainer.gradients(trainer.inputs(1)[0])
        return
    except Exception as error:
        if out_of_memory(error):
            raise
        if hardware.deterministic and "use_deterministic_algorithms" in str(error):
            warn(f"This run cannot be repeated exactly: {first_line(error).partition(', but you set')[0]}.")
            hardware.set_deterministic(False)
        elif not hardware.compiled:
            raise
        elif trainer.config.compile == "auto":
            say(f"Running eagerly, since compiling failed: {first_line(error)}.")
            hardware.compiled = False
        elif isinstance(error, torch._dynamo.exc.TorchDynamoException):
            raise InputError(f"Compiling failed: {first_line(error)}. Mend that, or set compile=false.") from None
        else:
            raise
    _try_gradients(trainer)


def why_no_graph(trainer: Trainer, check: CaptureCheck) -> str | None:
    config, processes = trainer.config, trainer.processes
    random = check.random or config.model.dropout or config.ffn_dropout or config.ffn.hidden_dropout
    if check.blocker:
        return check.blocker
    if trainer.optimizer.own:
        return f"optim.name={config.optim.name} takes its learning rate as a Python number"
    if processes.world > 1:
        return "there are several processes"
    if random and (processes.micro_batch < processes.share or config.train.activation_checkpointing):
        return "dropout is seeded anew for each micro-batch or recomputed block, which a graph cannot do"
    if not trainer.hardware.cuda:
        return f"the device is {trainer.hardware.device}"
    return None


def capture_graph(trainer: Trainer) -> None:
    """Call it after a real step. A graph holds the tensors that it saw, so all must have been restored or built."""
    trainer.wants_graph = False
    try:
        replay_steps(trainer, cuda_graph)
        return
    except WaitsForDevice:
        pass
    gc.collect()  # the abandoned pass would tie later gradients to the capture's stream
    who = trainer.model.variants.title or "The step"
    say(f"Running without a CUDA graph: {who} waits for the GPU, as a copy from the CPU does.")


class WaitsForDevice(Exception):
    """The step makes the host wait for the GPU, which a graph cannot do."""


def replay_steps(trainer: Trainer, capture: Callable[[Step], Step]) -> None:
    """Makes each later step replay a capture of `update`."""
    fixed_batch, fixed_lr = trainer.inputs(1)
    with _training_undone(trainer):
        replay = capture(lambda: trainer.update(fixed_batch, fixed_lr))

    def step(batch: Tensor, lr: Tensor) -> StepMetrics:
        fixed_batch.copy_(batch)
        fixed_lr.copy_(lr)
        return StepMetrics(*(metric.clone() for metric in replay()))  # the next replay overwrites its own

    trainer.replay = step


@contextmanager
def _training_undone(trainer: Trainer) -> Iterator[None]:
    before = {name: tensor.to("cpu", copy=True) for name, tensor in trainer.tensors().items()}
    scale = trainer.scaler.state_dict()
    try:
        with trainer.own_state_restored():
            yield
    finally:
        for name, tensor in trainer.tensors().items():
            tensor.copy_(before[name])
        trainer.scaler.load_state_dict(scale)


def cuda_graph(step: Step) -> Step:
    """Two real steps come first. One fills every cache, and the other shows whether the step can be captured."""
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    try:
        with torch.cuda.stream(side):
            step()
            with _waiting_forbidden():
                step()
    finally:
        torch.cuda.synchronize()
    gc.collect()  # freeing an earlier run's graph during the capture would spoil it
    try:
        with torch.cuda.graph(graph, stream=side):
            metrics = step()
    except RuntimeError as error:  # CUDA may be unusable after this, so the run stops
        if out_of_memory(error):
            raise
        raise InputError(f"The step cannot be captured: {first_line(error)}. Set train.cuda_graph=false.") from None

    def replay() -> StepMetrics:
        graph.replay()
        return metrics

    return replay


@contextmanager
def _waiting_forbidden() -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # torch calls this mode a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    except RuntimeError as error:
        if "synchronizing CUDA operation" in str(error):
            raise WaitsForDevice from error
        raise
    finally:
        torch.cuda.set_sync_debug_mode(before)
