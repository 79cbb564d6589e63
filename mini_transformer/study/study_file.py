"""Writes study.yaml, with copies of the user's code and presets, so that a study's folder is enough to repeat it."""

import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml

from mini_transformer.config.checks import GROUPS
from mini_transformer.config.compose import is_file, kept_from_file, presets, read_experiment
from mini_transformer.config.schema import Settings, digest
from mini_transformer.config.typed import COMMAND_KEYS
from mini_transformer.formats import FORMAT
from mini_transformer.storage.code import Code
from mini_transformer.storage.files import to_json, write_atomic, writing
from mini_transformer.study.plan import Plan
from mini_transformer.study.spec import StudyConfig, StudySpec
from mini_transformer.study.stored import COPIES, HEADER, STUDY_FILE, Stored, has_study_file, sealed

OF_THIS_MACHINE = ("dir", "workers", "launcher", "slurm", "dry_run", "report")


def write_study_file(plan: Plan) -> None:
    """A study.yaml that the user wrote is left as it is."""
    path, record, spec = plan.folder / STUDY_FILE, plan.record(), plan.spec
    if path.exists() and not has_study_file(plan.folder):
        return
    stored = Stored(
        text=plan.texts,
        timed_steps=record.timed_steps,
        timing_errors=record.timing_errors,
        arms=record.arms,
        replicate_from=record.replicate_from or 0,
        presets=_copy_presets(spec.config_dir, plan.folder),
    )
    stored.modules = {module: _copy(code, plan.folder) for module, code in spec.modules.items()}
    stored.pickles = sorted({_copy(code, plan.folder) for code in plan.codes if not code.modules})

    defaults = asdict(StudyConfig())
    tree = {key: value for key, value in asdict(plan.study).items() if value not in (defaults[key], [])}
    tree = {key: value for key, value in tree.items() if key not in OF_THIS_MACHINE}
    tree |= {"name": plan.study.name, "overrides": _overrides(spec)}
    if not record.commands:
        tree = _with_absolute_paths(tree)
    tree["stored"] = {key: value for key, value in asdict(stored).items() if value}
    write_atomic(path, HEADER + yaml.safe_dump(tree, sort_keys=False, allow_unicode=True))
    sealed(path, stored).mark_as_own()


def _overrides(spec: StudySpec) -> Settings:
    settings = {key: value for key, value in spec.settings.items() if key not in COMMAND_KEYS}
    if is_file(settings.get("experiment")):
        file = read_experiment(settings.pop("experiment"))
        settings = kept_from_file(file, settings, spec.config_dir) | settings
    return settings


def _with_absolute_paths(value: Any, key: str = "") -> Any:
    if isinstance(value, dict):
        return {name: _with_absolute_paths(inner, str(name)) for name, inner in value.items()}
    if isinstance(value, list):
        return [_with_absolute_paths(inner, key) for inner in value]
    names_a_file = key.endswith(("data.path", "val_path", "test_path", "init_from")) or key == "path"
    return os.path.abspath(os.path.expanduser(value)) if names_a_file and isinstance(value, str) else value


def _copy(code: Code, study_folder: Path) -> str:
    name = code.trust_hash[:12]
    code.write(study_folder / COPIES / name)
    write_atomic(study_folder / COPIES / name / "code.json", to_json({"format": FORMAT, "code": code.manifest}, 1))
    return name


def _copy_presets(config_dir: str | None, study_folder: Path) -> str | None:
    if not config_dir:
        return None
    paths = [path for group in (*GROUPS, "ffn") for path in presets(group, config_dir).values()]
    files = {f"{path.parent.name}/{path.name}": path.read_bytes() for path in paths if path.is_relative_to(config_dir)}
    name = f"presets-{digest({key: content.hex() for key, content in files.items()})[:12]}"
    for key, content in files.items():
        with writing(path := study_folder / COPIES / name / key):
            path.parent.mkdir(parents=True, exist_ok=True)
        write_atomic(path, content)
    return name if files else None
