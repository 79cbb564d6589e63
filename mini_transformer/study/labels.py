"""Which FFN each arm trains. Its title may say, but never in silence, and never against its settings."""

import re
from collections import Counter
from difflib import get_close_matches

from mini_transformer.config.schema import Settings
from mini_transformer.errors import InputError
from mini_transformer.model.registry import VARIANTS, is_built_in, is_control, names_in_use
from mini_transformer.model.variants import find_variants, registered_by
from mini_transformer.storage.code import Code
from mini_transformer.study.arms import Arm

NAMES_FFN = {"ffn", "ffn.name", "ffn.layers"}


def choose_ffns(arms: list[Arm], shared: Settings) -> list[Arm]:
    """Also fixes each arm's code, reading every file once."""
    modules: dict[str, Code] = {}
    for arm in arms:
        ffn, stated = arm.config.ffn, NAMES_FFN & {*arm.own, *arm.point.settings}
        if not stated:
            registered = registered_by(ffn.module, modules) if ffn.module else VARIANTS
            ffn.name = _from_title(arm, [*filter(is_built_in, VARIANTS), *registered], bool(NAMES_FFN & set(shared)))
        elif ffn.layers and "ffn.layers" not in stated:
            raise InputError(
                f"The arm '{arm.name}' names an FFN, but ffn.layers would replace it. Set ffn.layers by arm."
            )
        arm.variants = find_variants(arm.config, modules)
        if arm.variants.code and arm.variants.code.entry not in arm.variants.code.files:
            raise InputError(
                f"A study's workers cannot be sent ffn={ffn.label}. Put it in a file, and name that as ffn.module."
            )
    arms = _share_out_options(arms)
    if doubled := [name for name, count in Counter(arm.name for arm in arms).items() if count > 1]:
        raise InputError(f"Two arms are named '{doubled[0]}'. Give each its own name.")
    return arms


def _from_title(arm: Arm, known: list[str], chosen_for_all: bool) -> str:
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
        if not hinted or set(hinted) <= set(names_in_use(arm.config.ffn)):
            return otherwise
    other = next(name for name in hinted if name != otherwise)
    raise InputError(
        f"The arm '{arm.title}' does not say which FFN it trains: its name suggests {other}, and the study's settings "
        f"give {arm.config.ffn.label}. Add `ffn: {other}` or `ffn: {otherwise}` to it."
    )


def _share_out_options(arms: list[Arm]) -> list[Arm]:
    """An option that is set for all arms, or swept, goes to the variants that take it. The others are run once."""
    taken = {option for arm in arms for option in arm.config.ffn.options if arm.variants.takes(option)}
    kept: list[Arm] = []
    for arm in arms:
        label = arm.label
        for option in taken:
            if not arm.variants.takes(option) and (key := f"ffn.options.{option}") not in arm.own:
                arm.config.ffn.options.pop(option, None)
                arm.point.tags.pop(key, None)
        if label == arm.label or arm.name not in [other.name for other in kept]:
            kept.append(arm)
    return kept
