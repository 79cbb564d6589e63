"""A run of an earlier format, with what it did not record filled in."""

import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from mini_transformer.config.checks import changed
from mini_transformer.config.schema import Config, Settings
from mini_transformer.config.typed import to_config
from mini_transformer.console import warn
from mini_transformer.data.cache import Corpus
from mini_transformer.errors import InputError, VariantError
from mini_transformer.fairness.build import GPT
from mini_transformer.fairness.roles import Role
from mini_transformer.migrate.code import changed_value, format_1_digest
from mini_transformer.migrate.records import DEFAULTS_BY_FORMAT
from mini_transformer.run.fingerprint import maths_fingerprint
from mini_transformer.storage.fingerprint import Fingerprint, first_difference
from mini_transformer.storage.folder import RunFolder
from mini_transformer.storage.identity import Identity, decisive
from mini_transformer.training.capture_check import KEEPS_STATE, check_capture
from mini_transformer.variants.lookup import Variants, can_be_loaded
from mini_transformer.variants.registry import ffns_in_use, is_built_in, keys_in_use
from mini_transformer.variants.source import source_digest

# What formats 1 to 3 computed: two recipes that use all of their maths, and a fingerprint of each with each FFN.
RELEASED = Path(__file__).with_name("released.json")


def in_todays_terms(folder: RunFolder, asked: Config, now: Identity, variants: Variants) -> tuple[Config, Identity]:
    """A stored run's config and identity, for comparing with the run that is asked for."""
    config, identity = folder.config, folder.identity
    if identity.maths is not None:
        return config, identity
    if config.precision == "auto":  # it was killed before it said what that meant
        config = changed(config, {"precision": asked.precision})
    if decisive(config) != decisive(asked):  # so the costlier questions need no answer
        return config, replace(identity, variant=now.variant)
    if identity.variant and _same_code(folder, variants):
        identity = replace(identity, variant=now.variant)
    return config, replace(identity, maths=maths_of(folder, now.maths or {}))


def maths_of(folder: RunFolder, now: Fingerprint, among: str = "") -> Fingerprint:
    """A run without this fingerprint would have had today's, if today's code still computes what was released."""
    if (stored := folder.identity.maths) is not None:
        return stored
    names = tuple(name if is_built_in(name) else "linear" for name in ffns_in_use(folder.config.ffn))
    unchanged = _is_as_released(names, among, json.dumps(now))
    return now if unchanged else {f"{among or 'what'} it computed then": [0.0]}


@lru_cache(maxsize=64)
def _is_as_released(names: tuple[str, ...], among: str, now: str) -> bool:
    """`now` keeps an answer from outliving an edit in this process."""
    released = json.loads(RELEASED.read_text())
    for recipe, settings in released["recipes"].items():
        for name in names:
            config = to_config(DEFAULTS_BY_FORMAT[3] | settings | {"ffn.name": name})
            today = maths_fingerprint(config, Variants(keys_in_use(config)), only_logits=bool(among))
            if first_difference(released["fingerprints"][f"{recipe} {name}"], today, among):
                return False
    return True


def _same_code(folder: RunFolder, variants: Variants) -> bool:
    then, now = folder.code, variants.code
    if then is None:
        return folder.identity.variant == format_1_digest(variants.ffns)
    if not (now and now.modules and then.modules):
        return folder.identity.variant == variants.digest
    # A library was then copied with the user's own files.
    own = {key: place for key, place in then.places.items() if key in now.places or key in then.entries}
    same_source = source_digest(replace(then, places=own), variants.names) == variants.digest
    return same_source and not changed_value(folder.about["module_values"], variants)


def can_be_reused(folder: RunFolder) -> bool:
    """Format 1 missed most edits to a user's code, and without diagnostics it let a run finish far above its best."""
    if folder.about["format"] > 1 or not folder.ended:
        return True
    return not folder.identity.variant and folder.config.train.diagnostics


def evaluation_of_stored(config: Config, corpus: Corpus, stored: Iterable[RunFolder]) -> Settings:
    """A run of format 1 keeps the tokens that it was evaluated on."""
    by_context = {"train.eval_by_context": True}
    for folder in stored if config.train.eval_by_context is None else []:
        with suppress(InputError):
            wanted = decisive(config) | by_context | {"precision": folder.config.precision}
            same_run = (decisive(folder.config), folder.identity.data) == (wanted, corpus.meta["fingerprint"])
            if same_run and (config.run_dir or can_be_reused(folder)):
                return by_context
    return {}


def as_it_began(folder: RunFolder, model: GPT) -> None:
    """For a run that is about to go on."""
    format = folder.about["format"]
    may_lack_state = format < 4 and folder.checkpoints and model.variants.code
    if may_lack_state and KEEPS_STATE in str(check_capture(model).blocker):
        raise InputError(
            f"{folder.path} cannot be resumed: its variant {KEEPS_STATE}, and its checkpoints do not hold that. "
            "Add overwrite=true to start again."
        )
    if format == 1:
        model.roles |= _roles_by_shape(model)
    if format == 1 and model.variants.code:
        warn(f"{folder.path} has no copy of its variant's code, and most edits to that would go unnoticed.")


def _roles_by_shape(model: GPT) -> dict[str, Role]:
    """Format 1 chose the optimiser of an FFN's tensor by its shape alone."""
    roles = {}
    for name, weight in model.named_parameters():
        if model.roles[name].part == "ffn" and weight.requires_grad:
            muon = model.config.optim.name == "muon" and weight.ndim == 2 and min(weight.shape) > 1
            use = replace(model.roles[name].use, shape=tuple(weight.shape), parts=1)  # type: ignore[arg-type]
            roles[name] = Role(use, "ffn", None, "muon" if muon else "adamw", decays=weight.ndim >= 2)
    return roles


def require_its_code(folder: RunFolder, variants: Variants) -> None:
    """For a run that is being loaded, and has no fingerprint of its variant."""
    if not variants.code or folder.identity.ffn is not None:
        return
    if (code := folder.code) and can_be_loaded(code):
        if name := changed_value(folder.about["module_values"], variants):
            raise VariantError(
                f"ffn.module={variants.origin} now gives {name} another value than when its code was copied. "
                "Restore the file or the environment that it reads."
            )
    elif folder.identity.variant != format_1_digest(variants.ffns):
        warn(
            f"{folder.path} has no copy of ffn={folder.config.ffn.label} that can be loaded, and the code seems to "
            "have changed since it was trained. If so, these weights do not belong to it."
        )
