"""A study whose runs are another trainer's commands. Nothing here imports torch."""

import glob
import os
import shlex
import shutil
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from mini_transformer.analysis.design import Design, DesignArm
from mini_transformer.analysis.search import Run, Search
from mini_transformer.analysis.verdicts import look_counts
from mini_transformer.config.schema import Settings, digest
from mini_transformer.console import say, show_table, warn
from mini_transformer.errors import InputError
from mini_transformer.reading.direction import is_maximised
from mini_transformer.reading.pattern import compile_pattern
from mini_transformer.storage.files import slug
from mini_transformer.storage.folder import RunFolder
from mini_transformer.storage.records import Score, StudyRecord, StudyRun
from mini_transformer.study import home
from mini_transformer.study.base import BasePlan, Share
from mini_transformer.study.command import CommandJob, WatchedFile, filled_in, split_command
from mini_transformer.study.history import is_finished
from mini_transformer.study.spec import Spec

NO_LR = 0.0  # for a command without {lr}


@dataclass(frozen=True)
class CommandArm:
    words: list[str]
    lrs: list[float]
    files: list[WatchedFile]  # that its command names, or study.files lists


class CommandPlan(BasePlan):
    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        study = self.study
        if not study.pattern:
            raise InputError("study.command needs study.pattern, which finds the result, such as 'val loss (\\S+)'.")
        self.pattern = compile_pattern(study.pattern, "study.pattern")
        higher = is_maximised(study.pattern, study.higher_is_better, "set study.higher_is_better to true or false")
        self.metric = Score(higher_is_better=higher)
        self._watch, self.listed = cache(WatchedFile.of), _listed_files(study.files)
        self.arms = {name: self._arm(name, own) for name, own in spec.commands.items()}
        if study.lrs and all(arm.lrs == [NO_LR] for arm in self.arms.values()):
            raise InputError("study.lrs would have no effect, since no command has {lr}. Add it, or remove study.lrs.")

        self.folder, self.relatives = Path(study.dir or "").expanduser(), []
        if not study.dir:
            default = Path(
                "studies", f"{slug(study.name)}-{digest(study.command, study.pattern, spec.shared.seed)[:8]}"
            )
            self.folder, self.relatives = home.choose_folder(default, list(self.arms)), home.relatives(default)
        arms = [
            DesignArm(name, str(study.baseline), Search({"": arm.lrs}, self.extend)) for name, arm in self.arms.items()
        ]
        looks = look_counts(study.seeds, study.max_seeds)
        self.design = Design(arms, looks, study.margin, spec.shared.seed)
        self.share = Share(study.workers or 1)  # how much of the machine another trainer takes is not known

    def _arm(self, name: str, own: Settings) -> CommandArm:
        words = split_command(own["command"])
        if self.study.launcher != "slurm" and "{" not in words[0] and not shutil.which(words[0]):
            raise InputError(f"Cannot run {words[0]}: there is no such program here, or it is not executable.")
        if not any("{variant}" in word for word in words):
            same = [other for other, its in self.spec.commands.items() if its == own]
            if len(same) > 1:
                self.notes.append(f"{' and '.join(same)} have the same command, since it has no {{variant}}.")
        # A name with {lr} or {seed} in it is taken for an output.
        fixed = [word for word in words if "{lr}" not in word and "{seed}" not in word]
        fixed = filled_in(fixed, Run(name, "", NO_LR, 0))
        named = [part for word in fixed for part in (word, word.partition("=")[2]) if os.path.isfile(part)]
        files = [self._watch(path) for path in dict.fromkeys([*named, *self.listed])]
        return CommandArm(words, self._lrs(own) if any("{lr}" in word for word in words) else [NO_LR], files)

    def _lrs(self, own: Settings) -> list[float]:
        lr = own.get("optim.lr", self.spec.settings.get("optim.lr"))
        if lr is not None and not (isinstance(lr, int | float) and 0 < lr < float("inf")):
            raise InputError(f"optim.lr={lr} must be a number above 0.")
        if self.study.lrs is not None:
            return [float(own["optim.lr"])] if "optim.lr" in own else sorted({float(lr) for lr in self.study.lrs})
        if lr is None:
            raise InputError(
                "The command has {lr}, so give the rates to start from, such as study.lrs=[1e-3,2e-3,4e-3]."
            )
        return [lr / 2, float(lr), lr * 2.0]

    def _prefix(self, arm: CommandArm, run: Run) -> str:
        listed = [file.path for file in arm.files if file.path in self.listed]
        what = digest(filled_in(arm.words, run), self.pattern.pattern, listed)[:8]
        return f"{slug(run.arm)}-lr{run.lr:g}-s{run.seed}-{what}"

    def _is_run(self, folder: RunFolder, run: Run) -> bool:
        """A file that did not exist when the run was made is not held against it, since it may be its output."""
        arm = self.arms[run.arm]
        if not folder.path.name.startswith(self._prefix(arm, run)) or not folder.ended:
            return False
        return folder.about["files"].items() <= {file.path: file.digest for file in arm.files}.items()

    def stored(self, run: Run) -> RunFolder | None:
        prefix = glob.escape(self._prefix(self.arms[run.arm], run))
        for study in dict.fromkeys([self.folder, *self.relatives]):
            for path in sorted((study.absolute() / "runs").glob(f"{prefix}-*")):
                if self._is_run(RunFolder(path), run):
                    return RunFolder(path)
        return None

    def job(self, run: Run) -> CommandJob:
        arm, runs = self.arms[run.arm], self.folder.absolute() / "runs"
        name = f"{self._prefix(arm, run)}-{digest([file.digest for file in arm.files])[:6]}"
        if found := self.stored(run):
            home.borrow_run(found, runs)
            name = found.path.name
        return CommandJob(run, RunFolder(runs / name), filled_in(arm.words, run), self.pattern, arm.files)

    def arm_that_makes(self, run: StudyRun, study_folder: Path, under_any_name: bool = False) -> str | None:
        folder = RunFolder(study_folder / run.run_dir)
        if run.variant in self.arms and self._is_run(folder, Run(run.variant, run.stage, run.lr, run.seed)):
            return run.variant
        return None

    def record(self) -> StudyRecord:
        design = self.design
        return replace(
            self._record_of_design(),
            lr_search={name: digest(arm.lrs, self.extend, design.tuning_seed) for name, arm in self.arms.items()},
            eval_by_context=False,
            commands={name: arm.words for name, arm in self.arms.items()},
        )

    def show(self) -> None:
        rows = [
            (name, shlex.join(arm.words), " ".join(f"{lr:g}" for lr in arm.lrs if lr), str(len(arm.files)))
            for name, arm in self.arms.items()
        ]
        show_table(("Arm", "Command", "LRs", "Files watched"), rows)
        say(self.summary(is_finished(self)))
        for note in dict.fromkeys(self.notes):
            warn(note)


def _listed_files(patterns: list[str]) -> list[str]:
    found = []
    for pattern in map(os.path.expanduser, patterns):
        paths = [pattern] if os.path.exists(pattern) else sorted(glob.glob(pattern, recursive=True))
        for path in map(Path, paths):
            inside = [file for file in sorted(path.rglob("*")) if "__pycache__" not in file.parts]
            found += [str(file) for file in (path, *inside) if file.is_file()]
        if not paths:
            raise InputError(f"study.files lists '{pattern}', which matches no file. Check the path.")
    return found
