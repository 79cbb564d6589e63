"""What the design of a study knows of an arm."""

from collections.abc import Sequence
from dataclasses import dataclass

from mini_transformer.errors import Note
from mini_transformer.stats.search import Search


@dataclass
class Arm:
    """One of the things that a study compares."""

    name: str
    baseline: str  # the arm that it is compared with; a baseline names itself
    search: Search = Search()
    below: str | None = None  # the arm whose LR its search starts from: itself one rung down, or in the main cell
    carries_lr: bool = False  # it takes that arm's choice without a search
    lr_factor: float = 1.0  # by which it then multiplies the LR
    timing_error: float = 0.0  # the standard error of the log of its steps, if those were timed
    further_looks: int = 0  # how many earlier studies showed its gap on these seeds, under other looks
    replicated_on: Sequence[int] = ()  # the seeds on which an earlier study repeated its win
    # The rest is what its runs show beyond their results.
    faults: Sequence[Note] = ()  # each withholds every verdict that it takes part in
    size: float | None = None  # over the size that it was to be matched to; None if nothing was to be matched
    parts_size: float = 0.0  # what its norms and attention add to the baseline's parameters
    control_of: str | None = None  # what it does without, if it is a control that ought to lose

    @property
    def is_searched(self) -> bool:
        return not (self.carries_lr or self.search.only_choice)

    @property
    def tuned_as(self) -> str:
        """The arm whose tuning runs say how good this one's LR is. Those of a lower rung do not."""
        return self.below if self.below and self.lr_factor != 1 else self.name
