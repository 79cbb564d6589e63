"""Going past the values of `study.tune`, when the best of them is at an edge."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from mini_transformer.config.checks import changed
from mini_transformer.config.schema import MATCH_TOLERANCE
from mini_transformer.errors import InputError
from mini_transformer.run.spec import RunSpec
from mini_transformer.study.arms import ArmConfig, Point, tag
from mini_transformer.study.training import Training


def arms_beyond(best: ArmConfig, task: Training, known: list[ArmConfig]) -> Iterator[tuple[ArmConfig, Training]]:
    """`known` are all of one arm's combinations. A new one must build and run, at the same size and cost."""
    settings, tags = best.tuned_point.settings, best.tuned_point.tags
    for key in tags:
        if not re.fullmatch(r"(ffn|ffn\.options|optim)\.\w+", key) or (value := _next_value(key, best, known)) is None:
            continue
        with suppress(InputError):
            run = task.spec.changed({key: value})
            point = Point(settings | {key: value}, tags | {key: tag(key, value, [])})
            if run.sizes and _costs_the_same(run, task.spec):
                yield (
                    replace(best, tuned_point=point, config=changed(best.config, {key: value})),
                    replace(task, spec=run),
                )


def _next_value(key: str, best: ArmConfig, known: list[ArmConfig]) -> float | None:
    """The last step again, as a factor if the values are above 0. Whole numbers stay whole."""
    values, edge = [arm.tuned_point.settings[key] for arm in known], best.tuned_point.settings[key]
    if not all(type(value) in (int, float) for value in values) or len(values := sorted(set(values))) < 2:
        return None
    if edge not in (values[0], values[-1]):
        return None
    inner = values[1] if edge == values[0] else values[-2]
    value = edge * edge / inner if min(edge, inner) > 0 else 2 * edge - inner
    value = round(value) if all(type(value) is int for value in values) else float(f"{value:.3g}")
    has_changed_sign = value < 0 <= values[0] or value == 0 < values[0]
    return None if value in values or has_changed_sign else value


def _costs_the_same(arm: RunSpec, best: RunSpec) -> bool:
    assert arm.sizes and best.sizes
    changes = arm.sizes.params["ffn"] / max(best.sizes.params["ffn"], 1) - 1, arm.run_flops / best.run_flops - 1
    return abs(changes[0]) <= MATCH_TOLERANCE and changes[1] <= MATCH_TOLERANCE
