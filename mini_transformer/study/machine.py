"""How a study's runs share this machine."""

import os

import psutil
import torch

from mini_transformer.study.workers import Share
from mini_transformer.training.hardware import SMALL_MODEL, pick_device

RUNS_PER_GPU = 4  # for small models
PRELOAD = ("torch", "torch._dynamo", "scipy.special", "hydra", "rich.progress", "tokenizers")


def share_machine(device_name: str, largest_model: int, workers: int | None) -> Share:
    """`largest_model` is in parameters, and `workers` is the user's choice."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    device = pick_device(device_name)
    gpus = torch.cuda.device_count() if device.type == "cuda" and ":" not in device_name else 0
    given = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    threads = int(given) if given.isdecimal() else 0
    if device.type == "cpu":
        by_memory = psutil.virtual_memory().total // (2**30 + 64 * largest_model)
        room = min(cores // max(threads, 1), psutil.cpu_count(logical=False) or cores, by_memory)
    elif device.type == "cuda" and largest_model < SMALL_MODEL:
        room = max(gpus, 1) * RUNS_PER_GPU
    else:
        room = max(gpus, 1)
    workers = workers or max(room, 1)
    return Share(workers, threads or max(cores // workers, 1), gpus, preload=PRELOAD)
