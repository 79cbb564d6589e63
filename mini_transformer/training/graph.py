"""The whole training step as one CUDA graph. Without it, a small model's step is mostly kernel launches."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from mini_transformer.errors import InputError, first_line, out_of_memory
from mini_transformer.training.step import StepMetrics, Trainer

Step = Callable[[], StepMetrics]


class WaitsForDevice(Exception):
    """The step makes the host wait for the GPU, which a graph cannot do."""


def replay_steps(trainer: Trainer, capture: Callable[[Step], Step]) -> None:
    """From now on each step replays a capture of `update`."""
    fixed_batch, fixed_lr = trainer.inputs(1)
    with _training_undone(trainer):
        replay = capture(lambda: trainer.update(fixed_batch, fixed_lr))
        parts = trainer.model.parts
        # The graph points at any table that a variant built on its first pass, so that must outlive the undoing.
        trainer.held_by_graph = [tree_leaves(vars(inner)) for part in parts for inner in part.module.modules()]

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
    except RuntimeError as error:  # CUDA may be unusable after this, so the run does not go on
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
