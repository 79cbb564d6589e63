"""Scores by name, built in or a user's, and measuring them on a run."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

from mini_transformer.data.tokenizer import bits_per_byte
from mini_transformer.errors import InputError, unknown
from mini_transformer.reading.pattern import is_maximised
from mini_transformer.run.load import Run
from mini_transformer.scores.compression import int4, int8, sparsity
from mini_transformer.storage.code import Code
from mini_transformer.storage.records import Result, Score
from mini_transformer.variants.imports import located
from mini_transformer.variants.lookup import Variants
from mini_transformer.variants.registry import REGISTRY, Scorer, of_kind
from mini_transformer.variants.seeding import seeded
from mini_transformer.variants.snapshot import snapshot_scorer


def _loss(run: Run) -> float:
    if run.on_other_text or not run.result or run.result.val_loss is None:
        return run.evaluate(split=run.held_out)
    return _stored(run.result, "loss")


def _bits_per_byte(run: Run) -> float:
    if run.on_other_text or not run.result or run.result.val_loss is None:
        return bits_per_byte(_loss(run), run.tokenizer, run.rows[run.held_out][1])
    return _stored(run.result, "bpb")


def _stored(result: Result, what: str) -> float:
    return result[f"val_{what}" if result.test_loss is None else f"test_{what}"]


def _count(kind: str, run: Run) -> int:
    if not run.result or kind not in run.result.events:
        raise InputError("it needs a run that has ended, and that had train.diagnostics on")
    return run.result.events[kind]


COUNTS = {
    "spikes": Scorer(partial(_count, "spike")),
    "plateaus": Scorer(partial(_count, "plateau")),
    "diverged": Scorer(lambda run: run.result and run.result.status == "diverged"),
}
BUILT_IN = {
    "loss": Scorer(_loss),
    "perplexity": Scorer(lambda run: math.exp(_loss(run))),
    "bits_per_byte": Scorer(_bits_per_byte),
    "tokens_per_second": Scorer(lambda run: run.result and run.result.tokens_per_second, higher_is_better=True),
    "int8": Scorer(int8),
    "int4": Scorer(int4),
    "sparsity": Scorer(sparsity, higher_is_better=True),
}


@dataclass(frozen=True)
class FoundScore:
    """It can be sent to another process."""

    score: Score
    code: Code | None = None

    def measure(self, run: Run) -> float | None:
        """On a run of its own, since a score may change the model. It may read anything, so no value is cached."""
        name = self.score.name
        scorer = _load(self.code, name) if self.code else (BUILT_IN | COUNTS)[name]
        try:
            with seeded(run.config.seed, "score"):
                returned = scorer.function(run)
        except (Exception, SystemExit) as error:
            cause = str(error).rstrip(".") if isinstance(error, InputError) else located(error)
            raise InputError(f"The score {name} failed: {cause}.") from error
        return _as_number(name, returned)


def _load(code: Code, name: str) -> Scorer:
    return Scorer(*Variants([key := f"score:{name}"], code).classes[key])


def _as_number(name: str, returned: object) -> float | None:
    try:
        value = math.nan if returned is None else float(returned)  # type: ignore[arg-type]
    except (TypeError, ValueError, RuntimeError):
        raise InputError(f"The score {name} must return one number, and gave a {type(returned).__name__}.") from None
    return value if math.isfinite(value) else None


def find_score(name: str, modules: Iterable[Code], is_metric: bool = False) -> FoundScore:
    """Built in, or else from one of `modules`, or else registered by the running program."""
    if name in BUILT_IN:
        return FoundScore(Score(name, bool(BUILT_IN[name].higher_is_better)))
    modules = list(modules)
    code = next((code for code in modules if name in of_kind("score", code.names)), None)
    if code is None and name not in of_kind("score", REGISTRY):
        if name in COUNTS:
            return FoundScore(Score(name, is_count=True))
        registered = of_kind("score", [*REGISTRY, *(key for code in modules for key in code.names)])
        choices = dict.fromkeys([*BUILT_IN, *COUNTS, *registered])
        raise InputError(f"{unknown('score', name, choices)} For one of your own, name the file that registers it.")
    code = code or snapshot_scorer(name)
    higher = _load(code, name).higher_is_better
    if is_metric:
        higher = is_maximised(name, higher, "give register_score higher_is_better=True or False")
    return FoundScore(Score(name, bool(higher)), code)
