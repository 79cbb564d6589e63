"""Which FFN each arm trains. Its title may name it. A title that could mislead is refused."""

import re
from collections import Counter
from dataclasses import replace
from difflib import get_close_matches

from mini_transformer.config.checks import changed
from mini_transformer.config.schema import Settings
from mini_transformer.errors import InputError
from mini_transformer.storage.code import Code
from mini_transformer.study.arms import ArmConfig
from mini_transformer.variants.lookup import Variants, find_variants, registered_by
from mini_transformer.variants.registry import REGISTRY, ffns_in_use, is_built_in, is_control, of_kind

NAMES_FFN = {"ffn", "ffn.name", "ffn.layers"}


def choose_ffns(arms: list[ArmConfig], shared: Settings, modules: dict[str, Code]) -> list[ArmConfig]:
    """`modules` gets a snapshot of each file of variants, so that the study reads it only once."""
    arms = [_with_its_ffn(arm, shared, modules) for arm in arms]
    arms = _share_out_options(arms, [find_variants(arm.config, modules) for arm in arms])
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


def _share_out_options(arms: list[ArmConfig], variants: list[Variants]) -> list[ArmConfig]:
    """An option that is shared, swept or tuned goes to the variants that take it. The others are run once."""
    taken = {option for arm, its in zip(arms, variants) for option in arm.config.ffn.options if its.takes(option)}
    kept: list[ArmConfig] = []
    for arm, its in zip(arms, variants):
        unwanted = {f"ffn.options.{option}" for option in taken if not its.takes(option)} - set(arm.own)
        options = {key: value for key, value in arm.config.ffn.options.items() if f"ffn.options.{key}" not in unwanted}
        plain = replace(
            arm,
            point=arm.point.without(unwanted),
            tuned_point=arm.tuned_point.without(unwanted),
            config=changed(arm.config, {"ffn.options": options}),
        )
        was_renamed = (plain.name, plain.tuned) != (arm.name, arm.tuned)
        if not was_renamed or (plain.name, plain.tuned) not in [(other.name, other.tuned) for other in kept]:
            kept.append(plain)
    return kept
