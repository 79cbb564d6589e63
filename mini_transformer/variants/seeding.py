"""Randomness that depends on a seed and a name alone."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from mini_transformer.config.schema import derive_seed


@contextmanager
def seeded(seed: int, name: str) -> Iterator[None]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_seed(seed, name))
        yield
