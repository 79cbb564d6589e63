"""What torchrun says of the processes that it started. Nothing here imports torch."""

import os


def launched_processes() -> int:
    """The number of processes that torchrun started, or 1."""
    return int(os.environ["WORLD_SIZE"]) if "RANK" in os.environ and "MASTER_ADDR" in os.environ else 1


def launched_rank() -> int:
    return int(os.environ["RANK"]) if launched_processes() > 1 else 0
