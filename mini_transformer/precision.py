"""The precision of fp32 matrix products, which torch keeps under an old interface and a new one."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch


@contextmanager
def matmul_precision(precision: str) -> Iterator[None]:
    """`highest`, or `high` to allow TF32. The caller's own setting comes back, whichever interface made it."""
    backends = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    by_backend, overall = [backend.fp32_precision for backend in backends], "highest"
    with suppress(RuntimeError):  # the old getter raises once the new interface has been used
        overall = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(precision)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(overall)
        for backend, value in zip(backends, by_backend):
            backend.fp32_precision = value
