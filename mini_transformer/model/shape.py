"""All that decides what a model computes, apart from its parts and its weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class ModelShape:
    vocab_size: int
    context: int
    d_model: int
    n_layers: int
    n_heads: int
    norm_position: str = "pre"  # or post, or sandwich
    position: str = "rotary"  # or learned
    qk_norm: bool = True
    bias: bool = False
    tie_embeddings: bool = False
    parallel: bool = False  # attention and the FFN both read the block's input
    macaron: bool = False  # half an FFN before attention, and half after it
    local_mixing: bool = False  # each FFN also sees the two positions before
    dropout: float = 0.0
    ffn_dropout: float = 0.0
    ffn_gain: float = 1.0  # a block computes ffn(gain * x) / gain
    logit_scale: float = 1.0  # below 1 under muP

    @property
    def head_dim(self) -> int:
        return self.d_model // self.n_heads


# A part is given only its sizes. A built-in one, or a subclass of it, finds the model's other settings here.
BUILDING = ContextVar("shape", default=ModelShape(vocab_size=1, context=1, d_model=1, n_layers=1, n_heads=1))  # noqa: B039


@contextmanager
def building(shape: ModelShape) -> Iterator[None]:
    before = BUILDING.set(shape)
    try:
        yield
    finally:
        BUILDING.reset(before)
