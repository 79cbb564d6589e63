"""Any run folders as a comparison. Those that differ only in their seed are one arm."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from mini_transformer.analysis.comparison import Comparison
from mini_transformer.config.schema import Settings, digest
from mini_transformer.errors import InputError
from mini_transformer.storage.folder import REPLACED, RunFolder
from mini_transformer.storage.identity import DEFAULTS, deciding_settings
from mini_transformer.storage.records import StudyRecord, StudyRun


def load_runs(roots: Sequence[Path], baseline: str | None = None) -> Comparison:
    folders, notes = _without_failed_arms(_find(roots))
    settings = list(map(_settings, folders))
    keys = dict.fromkeys(key for found in settings for key in found)
    varying = [key for key in keys if len({digest(found.get(key)) for found in settings}) > 1]
    telling = _telling_keys(varying, settings)

    runs: dict[tuple[str, int], StudyRun] = {}
    for folder, found in zip(folders, settings):
        config, ffn = folder.config, found["ffn"]
        several_sources = len({other["source"] for other in settings if other["ffn"] == ffn}) > 1
        source = [f"source={found['source']}"] if several_sources else []
        tags = [_tag(key, found[key], telling) for key in telling if found.get(key) != DEFAULTS.get(key)]
        name = " ".join([ffn, *tags, *source])
        if twin := runs.get((name, config.seed)):
            raise InputError(f"{twin.run_dir} and {folder.path} are the same run with the same seed. Leave one out.")
        runs[name, config.seed] = StudyRun(name, "confirm", config.seed, config.optim.lr, str(folder.path))
    seeds = Counter(name for name, _ in runs)
    names = list(seeds)
    record = StudyRecord("Runs", names[0], max(seeds.values()), names, list(runs.values()), notes=notes)
    return Comparison(record, Path(), baseline)


def _without_failed_arms(folders: list[RunFolder]) -> tuple[list[RunFolder], list[str]]:
    """Settings with which every run failed make no arm, only a note. A failed seed of another arm stays."""
    worked = {digest(_settings(folder)) for folder in folders if not folder.failure}
    if not worked:
        raise InputError(f"Every run has failed, so there is nothing to report. {folders[0].failure}")
    failed = [folder for folder in folders if digest(_settings(folder)) not in worked]
    notes = [f"{folder.path} failed, as did every run with its settings, and is left out." for folder in failed]
    return [folder for folder in folders if folder not in failed], notes


def _find(roots: Sequence[Path]) -> list[RunFolder]:
    paths: dict[Path, Path] = {}
    for root in roots:
        if not (found := sorted(path for path in root.rglob("run.json") if path.parent.name != REPLACED)):
            raise InputError(f"{root} holds no study and no run folder. Check the path.")
        paths |= {path.parent.resolve(): path.parent for path in found}
    return [RunFolder(path) for path in paths.values()]


def _settings(folder: RunFolder) -> Settings:
    ignored = "seed", "ffn.name", "ffn.layers"
    return {
        "ffn": folder.config.ffn.label,
        **{key: value for key, value in deciding_settings(folder.config).items() if key not in ignored},
        "data": folder.inputs.data,
        "init_from": folder.inputs.init_from,
        "source": digest(folder.code_hashes)[:6],
    }


def _telling_keys(varying: list[str], settings: list[Settings]) -> list[str]:
    """Leaves out a key that others decide, as a preset's size decides its depth, or an FFN its tuned LR."""

    def groups(keys: list[str]) -> int:
        return len({digest([found.get(key) for key in keys]) for found in settings})

    kept: list[str] = []
    for key in sorted(set(varying) - {"ffn", "source"}, key=lambda key: (key == "optim.lr", varying.index(key))):
        deciding = [other for other in kept if other.split(".")[0] == key.split(".")[0]]
        if key == "optim.lr":
            deciding = [*kept, "ffn"]
        if groups([*deciding, key]) > groups(deciding):
            kept.append(key)
    return kept


def _tag(key: str, value: object, keys: list[str]) -> str:
    last = key.removesuffix(".name").split(".")[-1]
    unique = sum(other.endswith(f".{last}") for other in keys) <= 1
    text = f"{value:g}" if isinstance(value, float) else str(value)
    return f"{last if unique else key}={text}"
