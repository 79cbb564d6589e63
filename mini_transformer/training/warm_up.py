"""Before the first step: compiling, capturing, and finding what cannot be done here. None of it trains."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch._dynamo.exc import TorchDynamoException
from torch.utils._pytree import tree_leaves

from mini_transformer.console import say, warn
from mini_transformer.errors import InputError, first_line, out_of_memory
from mini_transformer.training.capture_check import CaptureCheck, check_capture
from mini_transformer.training.step import StepMetrics, Trainer
from mini_transformer.wrapping import wrap_for_training

Capture = Callable[[Callable[[], StepMetrics]], Callable[[], StepMetrics]]


def warm_up(trainer: Trainer) -> None:
    hardware, config, model = trainer.hardware, trainer.config, trainer.model
    graph = config.train.cuda_graph == "true"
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
    elif graph:
        replay_steps(trainer, _cuda_graph)


def _try_gradients(trainer: Trainer) -> None:
    """Takes one backward pass. If that fails, it gives up determinism or compiling where it may, and tries again."""
    hardware, recompute = trainer.hardware, trainer.config.train.activation_checkpointing
    try:
        wrap_for_training(trainer.model, compiled=hardware.compiled, recompute=recompute)
        with trainer.ffn_state_restored():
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
        elif isinstance(error, TorchDynamoException):
            raise InputError(f"Compiling failed: {first_line(error)}. Mend that, or set compile=false.") from None
        else:
            raise
    _try_gradients(trainer)


def why_no_graph(trainer: Trainer, check: CaptureCheck) -> str | None:
    config, processes = trainer.config, trainer.processes
    random = check.random or config.model.dropout or config.ffn_dropout or config.ffn.hidden_dropout
    if check.blocker:
        return check.blocker
    if processes.world > 1:
        return "there are several processes"
    if random and (processes.micro_batch < processes.share or config.train.activation_checkpointing):
        return "dropout is seeded anew for each micro-batch or recomputed block, which a graph cannot do"
    if not trainer.hardware.cuda:
        return f"the device is {trainer.hardware.device}"
    return None


def replay_steps(trainer: Trainer, capture: Capture) -> None:
    """From now on each step replays a capture of `update`. What capturing it trains is undone."""
    fixed_batch, fixed_lr = trainer.inputs(1)
    before, scale = {name: tensor.clone() for name, tensor in trainer.tensors().items()}, trainer.scaler.state_dict()
    with trainer.ffn_state_restored():
        replay = capture(lambda: trainer.update(fixed_batch, fixed_lr))
        # The graph points at any table that a variant built on its first pass, so that must outlive the restoring.
        trainer.held_by_graph = [tree_leaves(vars(part)) for ffn in trainer.model.ffns for part in ffn.module.modules()]
    for name, tensor in trainer.tensors().items():
        tensor.copy_(before[name])
    trainer.scaler.load_state_dict(scale)

    def step(batch: Tensor, lr: Tensor) -> StepMetrics:
        fixed_batch.copy_(batch)
        fixed_lr.copy_(lr)
        return StepMetrics(*(metric.clone() for metric in replay()))  # the next replay overwrites its own

    trainer.replay = step


def _cuda_graph(step: Callable[[], StepMetrics]) -> Callable[[], StepMetrics]:
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
        step()
    torch.cuda.synchronize()
    try:
        with torch.cuda.graph(graph, stream=side):
            metrics = step()
    except RuntimeError as error:  # CUDA may be unusable after this, so the run does not go on
        raise InputError(f"The step cannot be captured: {first_line(error)}. Set train.cuda_graph=false.") from None

    def replay() -> StepMetrics:
        graph.replay()
        return metrics

    return replay
