"""Makes a comparison of runs that no study made: the jobs of a sweep, or any run folders."""

import math
import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from mini_transformer.config.app import EndedSweep
from mini_transformer.config.compose import quoted
from mini_transformer.config.schema import Settings, digest
from mini_transformer.errors import InputError
from mini_transformer.report.load import Comparison
from mini_transformer.stats.compare import MAX_ARMS
from mini_transformer.storage.folder import REPLACED, RunFolder
from mini_transformer.storage.reuse import DEFAULTS, deciding_settings
from mini_transformer.study.records import Place, StudyRecord, StudyRun


class Entry(NamedTuple):
    """A run, with the settings that tell it from the others. They do not include its seed."""

    values: Settings
    seed: int
    folder: RunFolder


def record_sweep(sweep: EndedSweep) -> StudyRecord | None:
    """Writes study.json into the sweep's folder. Returns None if no job has a result."""
    if (earlier := StudyRecord.read(sweep.folder)) and not earlier.swept:
        raise InputError(f"{sweep.folder} holds a study, so the sweep has no report. Choose another hydra.sweep.dir.")
    entries, failed = [], []
    for job in sweep.jobs:
        values = {"ffn" if key == "ffn.name" else key: value for key, value in job.values.items() if key != "seed"}
        if job.run_dir:
            folder = RunFolder(job.run_dir)
            entries.append(Entry(values, folder.config.seed, folder))
        else:
            failed.append((values, job.values.get("seed", "")))
    if not entries:
        return None
    notes, arms = [], [entry.values for entry in entries]
    for values, seed in failed:
        if values in arms and seed.isdecimal():  # a lost seed counts against its arm
            entries.append(Entry(values, int(seed), RunFolder(sweep.folder)))
        else:
            notes.append(f"The job {' '.join(map('='.join, values.items()))} failed, and is left out.")
    across = _keys_of_cells(entries)
    record = _record("Sweep", entries, across)
    record.as_study = _as_study(entries, across, sweep.shared)
    for run in record.runs:
        run.run_dir = Path(os.path.relpath(Path(run.run_dir).resolve(), sweep.folder.resolve())).as_posix()
    record.notes = list(dict.fromkeys(notes))
    record.write(sweep.folder)
    return record


def load_runs(roots: Sequence[Path], baseline: str | None = None) -> Comparison:
    folders, notes = _without_failed_arms(_find(roots))
    settings = list(map(_settings, folders))
    keys = dict.fromkeys(key for found in settings for key in found)
    varying = [key for key in keys if len({digest(found.get(key)) for found in settings}) > 1]
    telling = _telling_keys(varying, settings)

    entries: dict[str, Entry] = {}
    for folder, found in zip(folders, settings):
        values = {key: found.get(key) for key in ("ffn", *telling)}
        if len({other["source"] for other in settings if other["ffn"] == found["ffn"]}) > 1:
            values["source"] = found["source"]
        entry = Entry(values, folder.config.seed, folder)
        if (twin := entries.setdefault(digest(values, entry.seed), entry)) is not entry:
            raise InputError(
                f"{twin.folder.path} and {folder.path} are the same run with the same seed. Leave one out."
            )
    runs = list(entries.values())
    arms = {(_tokens(entry), digest(entry.values)) for entry in runs}
    has_a_comparison = len({tokens for tokens, _ in arms}) < len(arms)  # or else the report refuses them
    across = _keys_of_cells(runs) if has_a_comparison else []
    record = _record("Runs", runs, across)
    record.notes = notes
    can_be_typed = {"ffn", *(key for key in telling if key not in ("data", "init_from"))}  # those two are hashes
    if can_be_typed >= set(varying) and not any(one.about.get("code") or one.config.ffn.layers for one in folders):
        record.as_study = _as_study(runs, across, [f"experiment={folders[0].path / 'config.yaml'}"])
    return Comparison(record, Path(), baseline)


def _tokens(entry: Entry) -> str | None:
    """A digest of what the run was evaluated on, if it got that far."""
    if (result := entry.folder.result) is None or not entry.folder.ended:
        return None
    return digest(result.data["tokenizer"], result.data["eval_fingerprint"])


def _keys_of_cells(entries: list[Entry]) -> list[str]:
    """Losses on different tokens cannot be compared, so the keys that go with the tokens make cells."""
    known = [(tokens, entry.values) for entry in entries if (tokens := _tokens(entry))]
    cells = len({tokens for tokens, _ in known})
    keys = [key for key in entries[0].values if key != "ffn" and cells > 1]
    return [key for key in keys if len({digest(tokens, values.get(key)) for tokens, values in known}) == cells]


def _record(title: str, entries: list[Entry], across: list[str]) -> StudyRecord:
    """`across` are the keys that make cells."""
    runs: dict[tuple[str, int], StudyRun] = {}
    places, swept, first_runs = {}, {}, dict[str, RunFolder]()
    for values, seed, folder in entries:
        first = first_runs.setdefault(digest(values), folder)
        config = folder.config if folder.is_claimed else first.config  # a job that failed has no folder
        keys = [key for key in values if key != "ffn" and values[key] != DEFAULTS.get(key)]
        tags = {key: _tag(key, values[key], list(values)) for key in keys}
        label = " ".join([values.get("ffn", config.ffn.label), *(tags[key] for key in keys if key not in across)])
        cell = " ".join(tags[key] for key in keys if key in across)
        name = f"{label} {cell}".strip()
        places[name], swept[name] = Place(label, cell), values
        runs[name, seed] = StudyRun(name, "confirm", seed, config.optim.lr, str(folder.path))
    fullest = Counter(place.cell for place in places.values()).most_common(1)[0][0]
    baseline = next(place.label for place in places.values() if place.cell == fullest)
    seeds = max(Counter(name for name, _ in runs).values())
    return StudyRecord(title, baseline, seeds, list(places), list(runs.values()), places, swept=swept)


def _tag(key: str, value: object, keys: list[str]) -> str:
    last = key.removesuffix(".name").split(".")[-1]
    unique = sum(other.endswith(f".{last}") for other in keys) <= 1
    text = f"{value:g}" if isinstance(value, float) else str(value)
    return f"{last if unique else key}={text}"


def _as_study(entries: list[Entry], across: list[str], shared: list[str]) -> list[str]:
    """Returns the arguments of a study of these settings. There are none if it would have one arm, or too many."""
    axes = {key: list(dict.fromkeys(_as_typed(entry.values[key]) for entry in entries)) for key in entries[0].values}
    counts = {key: len(values) for key, values in axes.items() if key != "optim.lr"}
    if not any(counts[key] > 1 for key in counts if key not in across) or math.prod(counts.values()) > MAX_ARMS:
        return []
    names = {"ffn": "variants", "optim.lr": "lrs"} | {key: f"across.{key}" for key in across}
    return [*shared, *(f"study.{names.get(key, f'grid.{key}')}=[{','.join(values)}]" for key, values in axes.items())]


def _as_typed(value: object) -> str:
    text = "null" if value is None else f"{value:g}" if isinstance(value, float) else str(value)
    return text if re.fullmatch(r"[\w./+-]+|\[.*]", text, re.ASCII) else quoted(text)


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
        found = sorted(path.parent for path in root.rglob("run.json") if path.parent.name != REPLACED)
        for folder in sorted(path.parent for path in root.rglob("study.json")):
            if (record := StudyRecord.read(folder)) and record.swept:  # a sweep only points to its runs
                found += [folder / run.run_dir for run in record.runs if (folder / run.run_dir / "run.json").exists()]
        if not found:
            raise InputError(f"{root} holds no study, no sweep and no run folder. Check the path.")
        paths |= {path.resolve(): path for path in found}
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
