"""The device, precision and compilation that `auto` picks, and the processes that torchrun starts."""

import atexit
import ctypes
import os
import platform
import random
import re
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from importlib.util import find_spec
from typing import Any, Literal, TypeVar, cast

import numpy as np
import psutil
import torch
import torch.distributed as dist
from torch import Tensor, nn

from mini_transformer.config.schema import Config, TrainConfig
from mini_transformer.console import say, warn, warned
from mini_transformer.errors import InputError, out_of_memory
from mini_transformer.fairness.accounting import Sizes
from mini_transformer.isolation import matmul_precision, seed_device, seeded, set_deterministic
from mini_transformer.training.launch import launched_processes, launched_rank

T = TypeVar("T")
PARENT = os.getppid()
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# Dense 16-bit TFLOP/s, by the first entry that occurs in the device's name. Other devices get no MFU.
PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H100": 989, "H200 NVL": 835, "H200": 989, "A100": 312}
SMALL_MODEL = 50_000_000  # parameters; below this a GPU waits mostly for kernel launches
COMPILE_FROM_STEPS = 1000


class Processes:
    def __init__(self, config: TrainConfig) -> None:
        self.world = launched_processes()
        self.rank = launched_rank()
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
        """Sums a tensor over all processes."""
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


def has_kernels(index: int) -> bool:
    """A build of torch runs on the GPUs that it was compiled for, and through PTX on later ones."""
    major, minor = torch.cuda.get_device_capability(index)
    built = [found for arch in torch.cuda.get_arch_list() if (found := re.match(r"(sm|compute)_(\d+)(\d)", arch))]
    for kind, built_major, built_minor in (found.groups() for found in built):
        not_newer = (int(built_major), int(built_minor)) <= (major, minor)
        if not_newer and (kind == "compute" or int(built_major) == major):
            return True
    return not built


def pick_device(name: str) -> torch.device:
    device = _named_device(name)
    if device.type != "cuda" or has_kernels(device.index):
        return device
    lacks = f"torch {torch.__version__} has no kernels for the {torch.cuda.get_device_name(device)}"
    if name != "auto":
        raise InputError(f"device={name} cannot be used: {lacks}. Install a build that has, or use device=cpu.")
    if (text := f"Using the CPU, since {lacks}. Install a build that has.") not in warned:
        warn(text)
    return torch.device("cpu")


def _named_device(name: str) -> torch.device:
    counts = {"cuda": torch.cuda.device_count() * torch.cuda.is_available(), "mps": torch.mps.device_count(), "cpu": 1}
    kind, _, index = name.partition(":")
    if launched_processes() > 1:
        if kind == "mps" or (kind == "cuda" and index):
            raise InputError(
                f"Under torchrun, device={name} would be shared by all the processes. Use device=cpu or device=cuda, "
                "and choose GPUs with CUDA_VISIBLE_DEVICES."
            )
        counts["mps"] = 0  # which gloo cannot use
    if name == "auto":
        kind = next(kind for kind in counts if counts[kind])
    if kind not in counts or (index and not index.isdecimal()):
        raise InputError(f"device={name} is not a device. Choose auto, cpu, mps, cuda or cuda:N.")
    if kind == "cuda" and not index:
        index = os.environ.get("LOCAL_RANK", "0")
    number = int(index or 0)
    if number >= counts[kind]:
        raise InputError(
            f"device={name} is not available: torch {torch.__version__} sees {counts[kind]} {kind.upper()} devices. "
            "Use device=cpu, or a build of torch with support for your GPU."
        )
    return torch.device(kind, number) if kind == "cuda" else torch.device(kind)


def native_precision(device: torch.device) -> Literal["fp32", "bf16", "fp16"]:
    """Emulated 16-bit arithmetic is slower than fp32, so it is used only on request."""
    if device.type == "cuda":
        major = torch.cuda.get_device_capability(device)[0]
        if major >= 8:
            return "bf16"
        return "fp16" if major == 7 else "fp32"
    return "bf16" if device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16") else "fp32"


def keep_freed_memory() -> None:
    """glibc hands large freed blocks back to the kernel, and the next step would fault every page in again."""
    if platform.libc_ver()[0] == "glibc":
        libc, trim_threshold, mmap_threshold = ctypes.CDLL(None), -1, -3
        libc.mallopt(trim_threshold, 2**30)
        libc.mallopt(mmap_threshold, 2**25)


@contextmanager
def _determinism_restored() -> Iterator[None]:
    settings = cast(Any, torch.utils.deterministic)
    was_deterministic, filled = torch.are_deterministic_algorithms_enabled(), settings.fill_uninitialized_memory
    settings.fill_uninitialized_memory = False
    try:
        yield
    finally:
        set_deterministic(was_deterministic)
        settings.fill_uninitialized_memory = filled


class Hardware:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.device = pick_device(config.device)
        self.cuda = self.device.type == "cuda"
        self.precision = native_precision(self.device) if config.precision == "auto" else config.precision
        self.processes = Processes(config.train)
        self.read_every = 1 if self.device.type == "cpu" else 10  # steps between waits for the device's metrics
        self.compiled, self.deterministic = self._should_compile(), config.train.deterministic

    def _should_compile(self) -> bool:
        config = self.config
        compilers = [os.environ["CXX"]] if "CXX" in os.environ else ["g++", "clang++", "cl"]
        able = any(map(shutil.which, compilers)) and (not self.cuda or find_spec("triton") is not None)
        if config.compile == "true" and not able:
            raise InputError(
                "compile=true needs a C++ compiler, and Triton on a GPU. Install it, or set compile=false."
            )
        pays = self.cuda and config.train.steps >= COMPILE_FROM_STEPS
        if config.compile == "auto" and pays and not able:
            say("Running eagerly: torch.compile needs a C++ compiler and Triton.")
        return config.compile == "true" or (config.compile == "auto" and pays and able)

    def require_memory(self, sizes: Sizes) -> None:
        """Refuses what certainly cannot fit, from lower bounds on the memory needed."""
        model = self.config.model
        have = psutil.virtual_memory().total
        if self.cuda:
            have = torch.cuda.get_device_properties(self.device).total_memory
        state = sizes.params["total"] * (12 if self.config.optim.name == "muon" else 16)
        layers = 1 if self.config.train.activation_checkpointing else model.n_layers
        per_token = layers * (8 * model.d_model + int(np.mean(sizes.ffn_hidden))) * DTYPES[self.precision].itemsize
        activations = self.processes.micro_batch * model.context * per_token
        if state + activations > have:
            remedy = "Choose a smaller model" if state > have else "Lower train.micro_batch_size"
            raise InputError(
                f"This model cannot fit in memory: its {sizes.params['total']:,} parameters need {state / 1e9:,.1f} GB "
                f"to train and a micro-batch at least {activations / 1e9:,.1f} GB, of {have / 1e9:,.1f} GB. {remedy}."
            )

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Sets the process up for one run, and leaves nothing that would affect the next."""
        if self.cuda:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS is repeatable only with this
            torch.cuda.set_device(self.device)
            torch.cuda.reset_peak_memory_stats()
        else:
            keep_freed_memory()
        self.processes.connect(self.device)
        matmuls = matmul_precision("high" if self.cuda and self.config.precision != "fp32" else "highest")
        try:
            with matmuls, _determinism_restored(), seeded(self.config.seed, "run"), self._compiler_settings():
                yield
        except (RuntimeError, MemoryError) as error:
            if not out_of_memory(error):
                raise
            raise InputError(
                f"Out of memory with {self.processes.micro_batch} sequences at a time. Lower train.micro_batch_size, "
                "which leaves the result as it is, or set train.activation_checkpointing=true."
            ) from None

    @contextmanager
    def _compiler_settings(self) -> Iterator[None]:
        """All layers share one compiled function, and by default torch gives up on it after eight that differ."""
        if not self.compiled:
            yield
            return
        limit = 8 + 4 * self.config.model.n_layers
        try:
            with (
                torch._dynamo.config.patch(recompile_limit=limit, accumulated_recompile_limit=max(limit, 256)),
                torch._inductor.config.patch(deterministic=False),
            ):
                yield
        finally:
            torch.compiler.reset()

    def set_deterministic(self, on: bool) -> None:
        """It is strict, because with `warn_only` fused attention keeps a backward pass that is not repeatable."""
        if on and self.device.type == "mps":
            warn("This run cannot be repeated exactly: some of the gradients on MPS have no deterministic form.")
            on = False
        self.deterministic = on
        set_deterministic(on)
        if self.compiled:
            torch.use_deterministic_algorithms(on)  # which tells the compiler

    def autocast(self) -> AbstractContextManager[Any]:
        mixed, cache = self.precision != "fp32", not self.cuda  # a CUDA graph must cast the weights anew
        return torch.autocast(
            self.device.type, DTYPES[self.precision] if mixed else None, enabled=mixed, cache_enabled=cache
        )

    def seed(self, seed: int) -> None:
        """A variant may draw from any of these generators, whatever the device."""
        seed_device(seed, self.device)
        random.seed(seed)
        np.random.seed(seed % 2**32)

    def put(self, array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(np.ascontiguousarray(array))
        return tensor.pin_memory().to(self.device, non_blocking=True) if self.cuda else tensor.to(self.device)

    def mfu(self, flops_per_second: float) -> float | None:
        name = torch.cuda.get_device_name(self.device) if self.cuda and self.precision != "fp32" else ""
        peak = next((tflops for model, tflops in PEAK_TFLOPS.items() if re.search(rf"\b{model}\b", name)), None)
        return flops_per_second / (peak * 1e12 * self.processes.world) if peak else None

    def peak_memory(self) -> int:
        """Returns bytes: the allocator's peak on a GPU, and otherwise the resident size, which does not fall."""
        return torch.cuda.max_memory_allocated(self.device) if self.cuda else psutil.Process().memory_info().rss

    def describe(self) -> dict[str, Any]:
        cpu = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
        name = torch.cuda.get_device_name(self.device) if self.cuda else cpu
        return {
            "device": self.device.type,
            "name": name,
            "platform": sys.platform,
            "threads": torch.get_num_threads(),
            "processes": self.processes.world,
        }
