"""Before the first step: compiling, capturing, and finding what cannot be done here. None of it trains."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch._dynamo.exc import TorchDynamoException

from mini_transformer.console import say, warn
from mini_transformer.errors import InputError, first_line, out_of_memory
from mini_transformer.model.habits import Habits, ffn_habits
from mini_transformer.training.step import Figures, Trainer

Capture = Callable[[Callable[[], Figures]], Callable[[], Figures]]


def warm_up(trainer: Trainer) -> None:
    hardware, config, model = trainer.hardware, trainer.config, trainer.model
    graph = config.train.cuda_graph == "true"
    habits = ffn_habits(model) if graph or hardware.compiled else Habits()
    if hardware.compiled and habits.unsteady and config.compile == "auto":
        say(f"Running eagerly: {habits.unsteady}.")
        hardware.compiled = False
    hardware.set_deterministic(config.train.deterministic)
    if hardware.compiled or hardware.cuda or model.variants.code:
        _try_gradients(trainer)
    trainer.wrapped = trainer.processes.wrap(model, hardware.device, may_leave_unused=bool(model.variants.code))
    if graph and (reason := why_no_graph(trainer, habits)):
        say(f"Running without a CUDA graph: {reason}.")
    elif graph:
        replay_steps(trainer, _cuda_graph)


def _try_gradients(trainer: Trainer) -> None:
    hardware = trainer.hardware
    try:
        trainer.model.use_compiler(hardware.compiled)
        with trainer.ffns_untouched():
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


def why_no_graph(trainer: Trainer, habits: Habits) -> str | None:
    config, processes = trainer.config, trainer.processes
    random = habits.random or config.model.dropout or config.ffn_dropout or config.ffn.hidden_dropout
    if habits.unsteady:
        return habits.unsteady
    if processes.world > 1:
        return "there are several processes"
    if random and (processes.micro_batch < processes.share or config.train.activation_checkpointing):
        return "dropout is seeded anew for each micro-batch or recomputed block, which a graph cannot do"
    return None if trainer.hardware.cuda else f"the device is {trainer.hardware.device}"


def replay_steps(trainer: Trainer, capture: Capture) -> None:
    """From now on each step replays a capture of `update`. What capturing it trains is undone."""
    fixed_batch, fixed_lr = trainer.inputs(1)
    before, scale = {name: tensor.clone() for name, tensor in trainer.tensors().items()}, trainer.scaler.state_dict()
    with trainer.ffns_untouched():
        replay = capture(lambda: trainer.update(fixed_batch, fixed_lr))
    for name, tensor in trainer.tensors().items():
        tensor.copy_(before[name])
    trainer.scaler.load_state_dict(scale)

    def step(batch: Tensor, lr: Tensor) -> Figures:
        fixed_batch.copy_(batch)
        fixed_lr.copy_(lr)
        return Figures(*(figure.clone() for figure in replay()))  # the next replay overwrites its own

    trainer.replay = step


def _cuda_graph(step: Callable[[], Figures]) -> Callable[[], Figures]:
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
        step()
    torch.cuda.synchronize()
    try:
        with torch.cuda.graph(graph, stream=side):
            figures = step()
    except RuntimeError as error:  # CUDA may be unusable after this, so the run does not go on
        raise InputError(f"The step cannot be captured: {first_line(error)}. Set train.cuda_graph=false.") from None

    def replay() -> Figures:
        graph.replay()
        return figures

    return replay
