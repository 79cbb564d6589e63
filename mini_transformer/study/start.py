"""Whether a study's arms may all get `arch.init=local`. It was made for one kind of model, and must favour no arm."""

from dataclasses import asdict

from mini_transformer.config.schema import Settings, flatten
from mini_transformer.study.arms import Arm


def why_not_local_start(arms: list[Arm]) -> str | None:
    if any(arm.config.optim.name != "muon" for arm in arms):
        return "that start serves only Muon"
    if any(arm.config.arch.position != "rotary" for arm in arms):
        return "that start needs rotary positions"
    for arm in arms:
        ours, first = _round_the_ffn(arm), _round_the_ffn(next(other for other in arms if other.cell == arm.cell))
        if differing := [key for key in ours if ours[key] != first[key] and key != "arch.init"]:
            return f"they differ in {differing[0]}, and that start may suit some better than others"
    return None


def _round_the_ffn(arm: Arm) -> Settings:
    return flatten({"model": asdict(arm.config.model), "arch": asdict(arm.config.arch)})
