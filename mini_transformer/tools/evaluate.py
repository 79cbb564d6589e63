"""The `evaluate` command: a run's scores, on its own text or on another."""

from functools import cache
from pathlib import Path

from mini_transformer.config.compose import build, parse
from mini_transformer.config.schema import Settings
from mini_transformer.errors import InputError
from mini_transformer.plugins.registry import of_kind
from mini_transformer.plugins.snapshot import snapshot_module
from mini_transformer.run.load import Run, load_run, splits_of_text
from mini_transformer.storage.code import CODE_FOLDER, Code
from mini_transformer.study.scores import BUILT_IN, find_score

DEFAULT = ["loss", "perplexity", "bits_per_byte"]


def evaluate_run(
    path: Path, names: list[str], overrides: list[str], module: str | None, trust_code: bool
) -> dict[str, float | None]:
    run, changes = load_run(path, trust_code), _data_settings(overrides)
    modules = [snapshot_module(module)] if module else []
    given = of_kind("score", modules[0].names) if modules else []
    if stored := _stored_scores(run, set(names) - {*BUILT_IN, *given}):
        modules.append(stored)
    scores = [find_score(name, modules) for name in dict.fromkeys(names or DEFAULT)]
    text = splits_of_text(run, changes) if changes else None
    read_once = cache(run.read_splits)

    def load() -> Run:
        fresh = load_run(path, trust_code)
        fresh.read_splits = read_once
        if text:
            fresh.splits, fresh.on_other_text = text[0], not text[1]
        return fresh

    shared = load()  # the default scores change nothing, and all come from one loss
    return {found.score.name: found.measure(shared if found.score.name in DEFAULT else load()) for found in scores}


def _data_settings(overrides: list[str]) -> Settings:
    typed = parse(overrides)
    if others := [key for key in typed if not key.startswith("data.")]:
        raise InputError(f"evaluate takes only data settings, such as data.path=other.txt, and not {others[0]}.")
    data = build(typed).data
    return {key: getattr(data, key.removeprefix("data.")) for key in typed}


def _stored_scores(run: Run, wanted: set[str]) -> Code | None:
    """The run's copy of its ffn.module, if that registers a score which is still wanted."""
    if not (code := run.code) or not wanted & set(of_kind("score", code.names)):
        return None
    if not run.trust_code:
        code.require_own(run.path, run.path / CODE_FOLDER)
    return code
