"""Every comparison that a study made: the rows of pairs.csv, and of checks.csv."""

from dataclasses import dataclass

from mini_transformer.analysis.judged import JudgedStudy
from mini_transformer.analysis.verdicts import Difference, change_in_gap


@dataclass
class Pair:
    variant: str  # this and the next are labels, without the cell
    against: str
    cell: str
    gap: Difference
    change: tuple[float, float, float] | None = None  # in a check, its gap minus the main cell's, with the interval

    @property
    def differs_from_main(self) -> bool:
        return self.change is not None and not self.change[1] <= 0 <= self.change[2]

    @property
    def row(self) -> dict[str, object]:
        figures = {key: getattr(self.gap, key) for key in ("diff", "low", "high", "verdict", "pairs", "reason")}
        return {"variant": self.variant, "against": self.against, "cell": self.cell, **figures}

    @property
    def check_row(self) -> dict[str, object]:
        return self.row | dict(zip(("change", "change_low", "change_high"), self.change or (None,) * 3))


def compared_pairs(study: JudgedStudy) -> dict[tuple[str, str], list[Pair]]:
    """By their two labels, each in all of its cells."""
    found: dict[tuple[str, str], list[Pair]] = {}
    for (name, other), gap in study.gaps.items():
        arm, against = study.record.place(name), study.record.place(other)
        found.setdefault((arm.label, against.label), []).append(Pair(arm.label, against.label, arm.cell, gap))
    for main, *checks in found.values():
        for check in checks if main.cell == study.main_cell else []:
            check.change = change_in_gap(check.gap, main.gap, len(checks))
    return found
