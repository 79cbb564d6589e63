"""How a variant was treated, and where that was not as its author or the matching intended."""

from collections.abc import Iterator
from contextlib import suppress

from mini_transformer.config.schema import MATCH_TOLERANCE
from mini_transformer.errors import InputError, Note
from mini_transformer.fairness import trial
from mini_transformer.fairness.accounting import own_init_names, sizes_of
from mini_transformer.fairness.build import GPT
from mini_transformer.fairness.init import inner_names
from mini_transformer.fairness.widths import PartSpec
from mini_transformer.storage.records import Treatment
from mini_transformer.variants.site import Signature


def treatment(model: GPT, notes: list[Note]) -> Treatment:
    def tensors_of(optimizer: str) -> str:
        in_ffns = {name: role for name, role in model.roles.items() if role.part == "ffn"}
        return inner_names(name for name, role in in_ffns.items() if role.optimizer == optimizer)

    return Treatment(tensors_of("muon"), tensors_of("adamw"), own_init_names(model), notes)


def treatment_notes(model: GPT) -> list[Note]:
    """The warnings that `params`, a study's plan, the run and the report all give."""
    return list(dict.fromkeys([*_about_width(model), *_about_tensors(model), *_about_positions(model)]))


def _about_width(model: GPT) -> Iterator[Note]:
    ffn = model.config.ffn
    for spec in {spec.name: spec for spec in model.specs if spec.hidden and not spec.site.all_built_in}.values():
        if multiple := Signature(spec.site.classes[spec.name]).multiple:
            yield Note(
                "multiple", f"{spec.title} takes `{multiple}` for a width, so it was matched in whole steps of that."
            )
        elif _ignores_hidden(spec):
            fact = f"{spec.title} ignores `hidden`, so its size cannot be matched, and the width shown means nothing."
            yield Note("ignores_width", fact)
    error = sizes_of(model).ffn_match_error
    if ffn.match != "none" and not ffn.hidden and all(model.widths) and abs(error) > MATCH_TOLERANCE:
        excess = f"{error:+.1%} {'FLOPs' if ffn.match == 'flops' else 'parameters'}"
        yield Note(
            "not_matched", f"ffn={ffn.label} is not matched: it has {excess} against a plain FFN of ratio {ffn.ratio}."
        )


def _ignores_hidden(spec: PartSpec) -> bool:
    far_wider = spec.hidden + max(1024, spec.site.config.multiple_of or 0)  # past any rounding of its own
    with suppress(InputError):
        narrow, wide = (trial.count(spec.site.build_on_meta(spec.name, hidden)) for hidden in (spec.hidden, far_wider))
        return narrow == wide
    return False


def _about_tensors(model: GPT) -> Iterator[Note]:
    if unknown := inner_names(name for name, role in model.roles.items() if role.use.kind == "unknown"):
        fact = f"The role of {unknown} cannot be told from the forward pass, so it keeps its own values and gets AdamW."
        yield Note("unknown_role", fact)
    if free := inner_names(f"{part.path}.{name}" for part in model.parts for name in part.spec.traced.free):
        yield Note("no_flops", f"No FLOPs are counted for {free}, which is used outside any known matrix product.")
    for pattern in model.unmatched_patterns:
        yield Note(
            "pattern", f"The pattern '{pattern}' of tensor_roles matches no tensor.", "`params` lists their names."
        )


def _about_positions(model: GPT) -> Iterator[Note]:
    attention, call = model.own_specs.get("attention"), model.blocks[0].call_attention
    if attention and call and not call.takes_rotate and model.positions is None:
        yield Note(
            "no_positions",
            f"{attention.title} takes no `rotate`, so the model has no positions unless it makes its own.",
            "Add that argument to its forward, or set arch.position=learned.",
        )
