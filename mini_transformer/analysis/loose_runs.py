"""Any run folders as a comparison. Those that differ only in their seed are one arm."""

from collections.abc import Sequence
from pathlib import Path

from mini_transformer.analysis.comparison import Comparison
from mini_transformer.config.formats import FORMAT, MEANT
from mini_transformer.config.schema import Settings, digest
from mini_transformer.errors import InputError
from mini_transformer.storage.folder import REPLACED, RunFolder
from mini_transformer.storage.identity import decisive
from mini_transformer.storage.records import Placed, StudyRecord


def load_runs(roots: Sequence[Path], baseline: str | None = None) -> Comparison:
    folders = _find(roots)
    settings = [_settings(folder) for folder in folders]
    keys = dict.fromkeys(key for found in settings for key in found)
    varying = [key for key in keys if len({digest(found.get(key)) for found in settings}) > 1]
    short = _telling_keys(varying, settings)

    runs: dict[tuple[str, int], Placed] = {}
    in_full = {}  # the names that format 1's reports gave, which --baseline still takes
    for folder, found in zip(folders, settings):
        config, ffn = folder.config, found["ffn"]
        several_sources = len({other["source"] for other in settings if other["ffn"] == ffn}) > 1
        source = [f"source={found['source']}"] if several_sources else []
        name = " ".join(
            [ffn, *(_tag(key, found[key], short) for key in short if found.get(key) != MEANT[FORMAT].get(key)), *source]
        )
        in_full[
            " ".join([ffn, *(f"{key}={found.get(key)}" for key in varying if key not in ("ffn", "source")), *source])
        ] = name
        if twin := runs.get((name, config.seed)):
            raise InputError(f"{twin.run_dir} and {folder.path} are the same run with the same seed. Leave one out.")
        runs[name, config.seed] = Placed(name, "confirm", config.seed, config.optim.lr, str(folder.path))
    names = list(dict.fromkeys(name for name, _ in runs))
    record = StudyRecord("Runs", names[0], 0, names, list(runs.values()))
    return Comparison(record, Path(), baseline if baseline in names else in_full.get(baseline or "", baseline))


def _find(roots: Sequence[Path]) -> list[RunFolder]:
    paths: dict[Path, Path] = {}
    for root in roots:
        if not (found := sorted(path for path in root.rglob("run.json") if path.parent.name != REPLACED)):
            raise InputError(f"{root} holds no study and no run folder. Check the path.")
        paths |= {path.parent.resolve(): path.parent for path in found}
    return [RunFolder(path) for path in paths.values()]


def _settings(folder: RunFolder) -> Settings:
    identity, ignored = folder.identity, ("seed", "ffn.name", "ffn.layers", "train.eval_by_context")
    settings = {key: value for key, value in decisive(folder.config).items() if key not in ignored}
    source = digest(identity.variant, identity.revisions)[:6]
    return {
        "ffn": folder.config.ffn.label,
        **settings,
        "data": identity.data,
        "init_from": identity.init_from,
        "source": source,
    }


def _telling_keys(varying: list[str], settings: list[Settings]) -> list[str]:
    """Leaves out a key that others decide, as a preset's size decides its depth, or an FFN its tuned LR."""

    def groups(keys: list[str]) -> int:
        return len({digest([found.get(key) for key in keys]) for found in settings})

    kept: list[str] = []
    for key in sorted(set(varying) - {"ffn", "source"}, key=lambda key: (key == "optim.lr", varying.index(key))):
        deciding = (
            [*kept, "ffn"]
            if key == "optim.lr"
            else [other for other in kept if other.split(".")[0] == key.split(".")[0]]
        )
        if groups([*deciding, key]) > groups(deciding):
            kept.append(key)
    return kept


def _tag(key: str, value: object, keys: list[str]) -> str:
    last = key.removesuffix(".name").split(".")[-1]
    unique = sum(other.endswith(f".{last}") for other in keys) <= 1
    return f"{last if unique else key}={value:g}" if isinstance(value, float) else f"{last if unique else key}={value}"
