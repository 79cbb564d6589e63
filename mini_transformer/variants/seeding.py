"""Randomness that depends on a seed and a name alone."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from mini_transformer.config.schema import derive_seed


@contextmanager
def seeded(seed: int, name: str) -> Iterator[None]:
    """Seeds the CPU's generators of torch, numpy and Python, and afterwards puts them back."""
    seed, python_state, numpy_state = derive_seed(seed, name), random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            random.seed(seed)
            np.random.seed(seed % 2**32)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def seed_device(seed: int, device: torch.device) -> None:
    """And the CPU. `torch.manual_seed` would also record a traceback for each device that is absent."""
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)
