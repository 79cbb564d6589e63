"""Loads a study's folder, or any run folders, as a comparison."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from functools import cached_property
from pathlib import Path

from mini_transformer.config.schema import Settings, digest
from mini_transformer.errors import InputError, Note
from mini_transformer.report.cautions import cautions
from mini_transformer.report.derived import Ladder, compared_pairs, score_rows
from mini_transformer.report.judged import JudgedStudy
from mini_transformer.storage.folder import REPLACED, RunFolder
from mini_transformer.storage.reuse import DEFAULTS, deciding_settings
from mini_transformer.study.records import StudyRecord, StudyRun


class Comparison(JudgedStudy):
    """A judged study, with what is derived from its verdicts."""

    @property
    def cautions(self) -> list[str]:
        """All that a reader should know before trusting the table."""
        return list(map(str, self.notes))

    @cached_property
    def notes(self) -> list[Note]:
        return cautions(self)

    @cached_property
    def scores(self) -> list[dict[str, object]]:
        """The rows of scores.csv."""
        return [asdict(row) for row in score_rows(self)]

    @cached_property
    def pairs(self) -> list[dict[str, object]]:
        """The rows of pairs.csv."""
        return [pair.row for cells in compared_pairs(self).values() for pair in cells if self.record.all_pairs]

    @cached_property
    def checks(self) -> list[dict[str, object]]:
        """The rows of checks.csv."""
        return [pair.check_row for cells in compared_pairs(self).values() for pair in cells if self.record.checks]

    @cached_property
    def ladder(self) -> Ladder | None:
        return Ladder(self) if self.record.ladder else None


def load_study(folder: str | Path, baseline: str | None = None) -> Comparison:
    folder = Path(folder).expanduser()
    if (record := StudyRecord.read(folder)) is None:
        raise InputError(f"{folder} is not a study folder: it has no study.json.")
    return Comparison(record, folder, baseline)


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
