"""Data parallelism: how the processes that torchrun starts share a batch, and agree."""

import atexit
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from mini_transformer.config.schema import TrainConfig
from mini_transformer.errors import InputError

T = TypeVar("T")
PARENT = os.getppid()


def launched_processes() -> int:
    """By torchrun."""
    return int(os.environ["WORLD_SIZE"]) if "RANK" in os.environ and "MASTER_ADDR" in os.environ else 1


class Processes:
    def __init__(self, config: TrainConfig) -> None:
        self.world = launched_processes()
        self.rank = int(os.environ["RANK"]) if self.world > 1 else 0
        if config.batch_size % self.world:
            raise InputError(f"train.batch_size={config.batch_size} must be a multiple of the {self.world} processes.")
        self.share = config.batch_size // self.world
        self.micro_batch = min(config.micro_batch_size or self.share, self.share)

    @property
    def orphaned(self) -> bool:
        """torchrun dies of a signal that it does not forward, such as SIGUSR1, and leaves its processes running."""
        return "TORCHELASTIC_RUN_ID" in os.environ and os.getppid() != PARENT

    def connect(self, device: torch.device) -> None:
        if self.world > 1 and not dist.is_initialized():
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
            atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())

    def wrap(self, model: nn.Module, device: torch.device, may_leave_unused: bool) -> nn.Module:
        if self.world == 1:
            return model
        devices = [device] if device.type == "cuda" else None
        return nn.parallel.DistributedDataParallel(model, devices, find_unused_parameters=may_leave_unused)

    def gather(self, tensor: Tensor) -> Tensor:
        """Every process's tensor, along a new first axis."""
        table = tensor.new_zeros(self.world, *tensor.shape)
        table[self.rank] = tensor
        return self.sum(table)

    def sum(self, tensor: Tensor) -> Tensor:
        """Over all processes."""
        if self.world > 1:
            dist.all_reduce(tensor)
        return tensor

    def on_main(self, action: Callable[[], T]) -> T:
        """Runs on the first process. All get what it returns, or its refusal."""
        if self.world == 1:
            return action()
        outcome: list[Any] = [None]
        if self.rank == 0:
            try:
                outcome = [action()]
            except InputError as error:
                outcome = [error]
        dist.broadcast_object_list(outcome)
        if isinstance(outcome[0], InputError):
            raise outcome[0]
        return outcome[0]


@contextmanager
def alone() -> Iterator[None]:
    """Hides the other processes, from code that only some of them run."""
    group = dist.GroupMember.WORLD
    hidden = {name: os.environ.pop(name) for name in ("RANK", "WORLD_SIZE") if name in os.environ}
    dist.GroupMember.WORLD = None
    try:
        yield
    finally:
        dist.GroupMember.WORLD = group
        os.environ.update(hidden)
