"""A stored run of a user's variant counts only while today's code reproduces its witnesses.

The first is of a new model, and is part of the run's identity. The second is taken with the run's final weights.
"""

from collections.abc import Callable

import torch

from mini_transformer.config.checks import changed
from mini_transformer.config.formats import FORMAT
from mini_transformer.config.schema import Config
from mini_transformer.errors import InitNotChosen, InputError
from mini_transformer.fairness.build import GPT
from mini_transformer.fairness.witness import IN_EVALUATION, take_witness
from mini_transformer.storage.files import to_json, write_atomic
from mini_transformer.storage.folder import WITNESS, RunFolder
from mini_transformer.storage.witness import Witness, first_difference
from mini_transformer.training import checkpoint
from mini_transformer.variants.lookup import Variants


def first_witness(config: Config, vocab_size: int, variants: Variants) -> Witness | None:
    """At seed 0, so that all of an arm's runs have the same. Built-in variants need none."""
    if not variants.code:
        return None
    return _witness(variants, lambda: GPT(changed(config, {"seed": 0}), vocab_size, variants))


def write_final_witness(folder: RunFolder, model: GPT) -> None:
    """After the final weights have been saved."""
    witness = _final_witness(folder, model.variants, model.shape.vocab_size, model.widths)
    write_atomic(folder.path / WITNESS, to_json({"format": FORMAT, "witness": witness}))


def why_not_replayed(folder: RunFolder, variants: Variants, only_evaluation: bool = False) -> str | None:
    """None also for a run that has no second witness: it is built in, unfinished, or of an earlier format."""
    stored, result = folder.final_witness, folder.result
    if not stored or not result or not (folder.path / "model.safetensors").exists():
        return None
    now = _final_witness(folder, variants, result.data["vocab_size"], folder.widths)
    if only_evaluation:
        stored, now = ({key: part[key] for key in part if key.startswith(IN_EVALUATION)} for part in (stored, now))
    what = first_difference(stored, now)
    return what and f"with its final weights, today's code does not reproduce {what}"


def _final_witness(folder: RunFolder, variants: Variants, vocab_size: int, widths: list[int] | None) -> Witness:
    def trained_model() -> GPT:
        model = GPT(folder.config, vocab_size, variants, widths)
        checkpoint.load(folder.path / "model.safetensors", model.tensors())
        return model

    return _witness(variants, trained_model)


def _witness(variants: Variants, build: Callable[[], GPT]) -> Witness:
    """It is empty if the variant fails. Training then meets the same error, and reports it."""
    try:
        with variants.report_user_errors(), torch.device("cpu"):
            return take_witness(build())
    except InitNotChosen:
        raise
    except (InputError, RuntimeError):
        return {}
