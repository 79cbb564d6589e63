"""Whether a study's arms may all get `arch.init=local`. It was made for one kind of model, and must favour no arm."""

from dataclasses import asdict

from mini_transformer.config.schema import Config, Settings, flatten
from mini_transformer.fairness.build import model_shape
from mini_transformer.fairness.local_start import can_start_local
from mini_transformer.fairness.widths import site_of
from mini_transformer.storage.code import Code
from mini_transformer.study.arms import ArmConfig
from mini_transformer.variants.lookup import find_variants
from mini_transformer.variants.registry import is_built_in, key_of


def why_not_local_start(arms: list[ArmConfig], modules: dict[str, Code]) -> str | None:
    if any(arm.config.optim.name != "muon" for arm in arms):
        return "the local start serves only Muon"
    if any(arm.config.arch.position != "rotary" for arm in arms):
        return "the local start needs rotary positions"
    if other := next((arm for arm in arms if not _is_like_ours(arm.config, modules)), None):
        return (
            f"the local start needs a subclass of Attention, and arch.attention={other.config.arch.attention} is none"
        )
    for arm in arms:
        ours, first = _round_the_ffn(arm), _round_the_ffn(next(other for other in arms if other.cell == arm.cell))
        if differing := [key for key in ours if ours[key] != first[key] and key not in ("arch.init", "arch.attention")]:
            return f"they differ in {differing[0]}, and the local start may suit some better than others"
    return None


def _round_the_ffn(arm: ArmConfig) -> Settings:
    return flatten({"model": asdict(arm.config.model), "arch": asdict(arm.config.arch)})


def _is_like_ours(config: Config, modules: dict[str, Code]) -> bool:
    if is_built_in(key := key_of("attention", config)):
        return True
    variants = find_variants(config, modules)
    with variants.running():
        return can_start_local(site_of("attention", config, model_shape(config, 1), variants).build_on_meta(key, 0))
