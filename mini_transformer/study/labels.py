"""What the arms' settings leave open: which FFN each trains, and whether they all get the local start."""

import re
from collections import Counter
from dataclasses import asdict, replace
from difflib import get_close_matches

from mini_transformer.config.schema import Config, Settings, changed, flatten
from mini_transformer.errors import InputError
from mini_transformer.fairness.build import model_shape
from mini_transformer.fairness.init import can_start_local
from mini_transformer.fairness.widths import site_of
from mini_transformer.plugins.lookup import Variants, find_variants, registered_by
from mini_transformer.plugins.registry import REGISTRY, ffns_in_use, is_built_in, is_control, key_of, of_kind
from mini_transformer.storage.code import Code
from mini_transformer.study.arms import ArmConfig

NAMES_FFN = {"ffn", "ffn.name", "ffn.layers"}


def choose_ffns(arms: list[ArmConfig], shared: Settings, modules: dict[str, Code]) -> list[ArmConfig]:
    """`modules` gets a snapshot of each file of variants, so that the study reads it only once."""
    arms = [_with_its_ffn(arm, shared, modules) for arm in arms]
    for section in "ffn", "optim":
        arms = _share_out_options(section, arms, [find_variants(arm.config, modules) for arm in arms])
    for (name, _), count in Counter((arm.name, arm.tuned) for arm in arms).items():
        if count > 1:
            raise InputError(f"Two arms are named '{name}'. Give each its own name.")
    return arms


def _with_its_ffn(arm: ArmConfig, shared: Settings, modules: dict[str, Code]) -> ArmConfig:
    ffn, stated = arm.config.ffn, set(filter(arm.sets, NAMES_FFN))
    if stated and ffn.layers and "ffn.layers" not in stated:
        raise InputError(f"The arm '{arm.name}' names an FFN, but ffn.layers would replace it. Set ffn.layers by arm.")
    if stated:
        return arm
    registered = registered_by(ffn.modules, modules) if ffn.module else REGISTRY
    name = _from_title(
        arm, of_kind("ffn", [*filter(is_built_in, REGISTRY), *registered]), bool(NAMES_FFN & set(shared))
    )
    return replace(arm, config=changed(arm.config, {"ffn.name": name}))


def _from_title(arm: ArmConfig, known: list[str], chosen_for_all: bool) -> str:
    """An arm called `swiglu` or `swiglu narrow`, which sets only a ratio, is a SwiGLU."""
    first, otherwise = arm.title.split(" ")[0], arm.config.ffn.name
    about_ffn = all(key.startswith("ffn.") or key == "resize" for key in arm.own)
    if first in known and not arm.config.ffn.layers:
        may_be_a_word = is_control(first) and not about_ffn  # as in `linear decay`
        contested = chosen_for_all and (arm.title != first or may_be_a_word)
        if first == otherwise or not (contested or (may_be_a_word and arm.title != first)):
            return first
        hinted = [first]
    else:
        words = re.findall(r"\w+", arm.title.lower())
        words += [part for word in words if word not in known for part in word.split("_")]
        by_case = {name.lower(): name for name in known if not is_control(name) or (about_ffn and [name] == words[:1])}
        hinted = [by_case[near] for word in words for near in get_close_matches(word, by_case, 1, 0.9)]
        hinted += [name for name in known if name.lower() == arm.title.lower()]
        if not hinted or set(hinted) <= set(ffns_in_use(arm.config.ffn)):
            return otherwise
    other = next(name for name in hinted if name != otherwise)
    raise InputError(
        f"The arm '{arm.title}' does not say which FFN it trains: its name suggests {other}, and the study's settings "
        f"give {arm.config.ffn.label}. Add `ffn: {other}` or `ffn: {otherwise}` to it."
    )


def _share_out_options(section: str, arms: list[ArmConfig], variants: list[Variants]) -> list[ArmConfig]:
    """An option that is shared, swept or tuned goes to the parts that take it. The others are run once."""
    prefix, given = f"{section}.options", [getattr(arm.config, section).options for arm in arms]
    taken = {option for options, its in zip(given, variants) for option in options if its.takes(section, option)}
    kept: list[ArmConfig] = []
    for arm, options, its in zip(arms, given, variants):
        unwanted = {f"{prefix}.{option}" for option in taken if not its.takes(section, option)} - set(arm.own)
        wanted = {key: value for key, value in options.items() if f"{prefix}.{key}" not in unwanted}
        plain = replace(
            arm,
            point=arm.point.without(unwanted),
            tuned_point=arm.tuned_point.without(unwanted),
            config=changed(arm.config, {prefix: wanted}),
        )
        was_renamed = (plain.name, plain.tuned) != (arm.name, arm.tuned)
        if not was_renamed or (plain.name, plain.tuned) not in [(other.name, other.tuned) for other in kept]:
            kept.append(plain)
    return kept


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
        ours, first = _non_ffn_settings(arm), _non_ffn_settings(next(other for other in arms if other.cell == arm.cell))
        if differing := [key for key in ours if ours[key] != first[key] and key not in ("arch.init", "arch.attention")]:
            return f"they differ in {differing[0]}, and the local start may suit some better than others"
    return None


def _non_ffn_settings(arm: ArmConfig) -> Settings:
    return flatten({"model": asdict(arm.config.model), "arch": asdict(arm.config.arch)})


def _is_like_ours(config: Config, modules: dict[str, Code]) -> bool:
    if is_built_in(key := key_of("attention", config)):
        return True
    variants = find_variants(config, modules)
    with variants.running():
        return can_start_local(site_of("attention", config, model_shape(config, 1), variants).build_on_meta(key, 0))
