"""Loads a study's folder as a comparison."""

from dataclasses import asdict
from functools import cached_property
from pathlib import Path

from mini_transformer.errors import InputError, Note
from mini_transformer.report.cautions import cautions
from mini_transformer.report.derived import Ladder, compared_pairs, score_rows
from mini_transformer.report.judged import JudgedStudy
from mini_transformer.study.records import StudyRecord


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
