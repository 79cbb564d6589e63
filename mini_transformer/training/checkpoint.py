"""Checkpoints and models as safetensors: no pickled code, written atomically, checked when read."""

import json
import zlib
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from mini_transformer.console import warn
from mini_transformer.errors import InputError, first_line
from mini_transformer.formats import FORMAT, require_known_format
from mini_transformer.storage.files import write_atomic
from mini_transformer.storage.folder import RunFolder

BYTES = "bytes of "  # how a tensor's name begins if it holds a value of the state, which the header has no room for


class Damaged(InputError):
    pass


def _checksum(tensors: dict[str, Tensor], state: str) -> int:
    checksum = zlib.crc32(state.encode())
    for name in sorted(tensors):
        checksum = zlib.crc32(tensors[name].flatten().view(torch.uint8).numpy().data, checksum)
    return checksum


def save(path: Path, tensors: dict[str, Tensor], state: dict[str, Any] | None = None) -> None:
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    blobs = {key: value for key, value in (state or {}).items() if isinstance(value, bytes)}
    tensors |= {BYTES + key: torch.frombuffer(bytearray(value), dtype=torch.uint8) for key, value in blobs.items()}
    text = json.dumps(state and {key: value for key, value in state.items() if key not in blobs})
    # One metadata entry, since several would be written in an order that changes from run to run.
    header = json.dumps({"format": FORMAT, "state": text, "checksum": _checksum(tensors, text)})
    write_atomic(path, safetensors.torch.save(tensors, {"mini_transformer": header}))


@torch.no_grad()
def load(path: Path, into: dict[str, Tensor], remedy: str, partly: bool = False) -> Any:
    """Fills `into`, which is left alone if the file is damaged, and returns the state saved with the tensors."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = json.loads(file.metadata()["mini_transformer"])
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if header["format"] <= FORMAT and header["checksum"] != _checksum(tensors, header["state"]):
            raise ValueError("its checksum does not match")
    except (OSError, ValueError, KeyError, TypeError, safetensors.SafetensorError) as error:
        raise Damaged(f"{path} is damaged ({first_line(error)}).") from None
    require_known_format(header["format"], path)
    there = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    here = {name: tuple(tensor.shape) for name, tensor in into.items()}
    compared = here if partly else here | there
    for name in compared:
        if there.get(name) != here.get(name):
            raise InputError(
                f"{path} does not fit the model: {name} is {there.get(name, 'absent')} there and "
                f"{here.get(name, 'absent')} here. {remedy}"
            )
    for name, tensor in into.items():
        tensor.copy_(tensors[name])
    blobs = {name.removeprefix(BYTES): tensors[name].numpy().tobytes() for name in tensors if name.startswith(BYTES)}
    state = json.loads(header["state"])
    return state and state | blobs


def load_latest(folder: RunFolder, into: dict[str, Tensor], remedy: str) -> Any:
    """The state of the newest checkpoint that is sound, or None if the run has saved none."""
    paths = list(folder.checkpoints.values())
    while paths:
        try:
            return load(paths.pop(), into, remedy, partly=True)
        except Damaged as error:
            if not paths:
                raise InputError(f"{error} Restore it from a copy, or add overwrite=true to start again.") from None
            warn(f"{error} Going back to {paths[-1].name}.")
    return None


def prune(folder: RunFolder, step: int, keep: int, trouble_from: int | None) -> None:
    """Keeps the newest `keep` up to `step`, and the last one from before a spike that has not recovered."""
    steps = [saved for saved in folder.checkpoints if saved <= step]
    good = [saved for saved in steps if trouble_from is not None and saved < trouble_from]
    for saved in set(folder.checkpoints) - {*steps[max(len(steps) - keep, 0) :], *good[-1:]}:
        folder.checkpoints[saved].unlink()
