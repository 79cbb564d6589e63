"""Where a model's parameters and FLOPs are, and how its parts were treated."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from mini_transformer.config.schema import MATCH_TOLERANCE, Config, FFNConfig
from mini_transformer.console import is_brief, say, say_detail, show_table, warn
from mini_transformer.errors import InputError, Note
from mini_transformer.fairness.build import GPT
from mini_transformer.fairness.init import inner_names
from mini_transformer.fairness.roles import Role
from mini_transformer.fairness.widths import PartSpec, count_parameters, plain_cost
from mini_transformer.isolation import without_memory
from mini_transformer.model.caller import has_own_init
from mini_transformer.plugins.lookup import Variants, find_variants
from mini_transformer.plugins.site import Signature
from mini_transformer.storage.records import Treatment


@dataclass
class Sizes:
    """The fields have the names that they have in result.json."""

    params: dict[str, int]
    flops: dict[str, int]  # of the forward pass, for one token
    ffn_hidden: int | list[int]
    ffn_share: float
    ffn_share_non_embedding: float
    ffn_match_error: float  # against a plain FFN of the same ratio in each layer; in FLOPs with ffn.match=flops


def build_on_meta(config: Config, vocab_size: int, variants: Variants | None = None) -> GPT:
    """A model whose tensors take no memory, so that one of any size can be counted."""
    variants = variants or find_variants(config)
    with without_memory():
        return GPT(config, vocab_size, variants)


def measure(config: Config, vocab_size: int, variants: Variants | None = None) -> Sizes:
    return sizes_of(build_on_meta(config, vocab_size, variants))


def sizes_of(model: GPT) -> Sizes:
    config, shape = model.config, model.config.model
    params = dict.fromkeys(("embedding", "attention", "ffn", "norm"), 0)
    for name, weight in model.named_parameters():
        params[model.roles[name].part] += weight.numel()
    total = sum(params.values())
    idle = sum({ffn.module: ffn.spec.traced.idle for ffn in model.ffns}.values())  # a shared FFN counts once
    params = {"total": total, "non_embedding": total - params["embedding"], "active": total - idle, **params}
    work = {
        # Four projections; then scores and mixing, over the whole context as the usual MFU formula has them.
        "attention": shape.n_layers * (8 * shape.d_model**2 + 4 * shape.context * shape.d_model),
        "ffn": sum(ffn.spec.traced.flops for ffn in model.ffns),
        "embedding": 2 * shape.d_model * model.tokens.num_embeddings,
    }
    for kind, specs in model.own_specs.items():
        flops = sum(part.spec.traced.flops for part in model.parts if part.spec.name == specs[0].name)
        if flops or kind in work:
            work[kind] = flops
    cost = work["ffn"] if config.ffn.match == "flops" else params["ffn"]
    return Sizes(
        params=params,
        flops={"total": sum(work.values()), **work},
        ffn_hidden=model.widths[0] if len(set(model.widths)) == 1 else model.widths,
        ffn_share=params["ffn"] / total,
        ffn_share_non_embedding=params["ffn"] / params["non_embedding"],
        ffn_match_error=cost / sum(plain_cost(config, ratio) for ratio in config.ratios) - 1,
    )


def show_parameters(model: GPT) -> None:
    """What `params` prints. Tensors that differ only in their layer, or in their expert, share a row."""
    rows: Counter[tuple[str, ...]] = Counter()
    for name, weight in model.named_parameters():
        own = model.config.ffn.init == "own" and model.roles[name].part == "ffn"
        shape = " x ".join(map(str, weight.shape))
        rows[re.sub(r"(blocks|experts)\.\d+", r"\1.*", name), shape, *_role_cells(model.roles[name], own)] += 1
    header = "Tensor", "Shape", "Role", "Fan-in", "Initial sd", "Optimiser", "LR multiple", "Count"
    cells = [(*row, str(count)) for row, count in rows.items()]
    if left_out := show_table(header, cells, optional=("Shape", "LR multiple", "Initial sd", "Fan-in", "Count")):
        say(f"A wider terminal also shows: {', '.join(left_out)}.")
    for spec, *_ in model.own_specs.values():
        say(f"In {spec.title}, a tensor is drawn like that only if its constructor gives it a plain random draw.")
    if names := own_init_names(model):
        say(f"After that draw, reset_parameters of {', '.join(names)} sets its own values.")
    show_sizes(model.config.ffn, sizes_of(model))
    for note in treatment_notes(model):
        warn(note)
    say(f"Counted with a vocabulary of {model.tokens.num_embeddings:,}.")


def _role_cells(role: Role, own_values: bool) -> tuple[str, ...]:
    kind = role.use.kind
    if role.use.output:
        kind = f"output {kind}"
    if role.use.parts > 1:
        kind += f" of {role.use.parts} parts"
    start = "its own" if role.std is None or own_values else f"{role.std:.3g}"
    lr = f"{role.lr:.3g}" if role.optimizer else ""
    return kind, str(role.use.fan_in or ""), start, role.optimizer or "", lr


def own_init_names(model: GPT) -> list[str]:
    return list(dict.fromkeys(part.spec.name for part in model.parts if has_own_init(part.module)))


def show_sizes(ffn: FFNConfig, sizes: Sizes) -> None:
    params = sizes.params
    labels = {
        "embedding": "Embedding and head",
        "attention": "Attention",
        "ffn": "FFN",
        "norm": "Norms",
        "total": "Total",
    }
    rows = [
        (label, f"{params[part]:,}", f"{params[part] / params['total']:.2%}", f"{sizes.flops.get(part, 0):,}")
        for part, label in labels.items()
    ]
    rows.append(("Non-embedding", f"{params['non_embedding']:,}", "", ""))
    if params["active"] != params["total"]:
        rows.append(("Active for a token", f"{params['active']:,}", "", ""))
    if not is_brief.get():
        show_table(("Component", "Parameters", "Share", "Forward FLOPs/token"), rows)
    unit, excess = "FLOPs" if ffn.match == "flops" else "parameters", round(sizes.ffn_match_error, 4)
    against = f"{abs(excess):.2%} {'more' if excess > 0 else 'fewer'} {unit} than" if excess else f"the same {unit} as"
    say_detail(
        f"FFN {ffn.label}: width {sizes.ffn_hidden}, {sizes.ffn_share:.2%} of all parameters and "
        f"{sizes.ffn_share_non_embedding:.2%} of non-embedding.\nIt has {against} a plain FFN of ratio {ffn.ratio}."
    )


def treatment(model: GPT, notes: list[Note]) -> Treatment:
    def tensors_of(optimizer: str) -> str:
        in_ffns = {name: role for name, role in model.roles.items() if role.part == "ffn"}
        return inner_names(name for name, role in in_ffns.items() if role.optimizer == optimizer)

    muon, adamw = tensors_of("muon"), tensors_of("adamw")
    return Treatment(muon, adamw, own_init_names(model), notes, model.optimizes_only_matrices)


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
        narrow, wide = (
            count_parameters(spec.site.build_on_meta(spec.name, hidden)) for hidden in (spec.hidden, far_wider)
        )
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
            f"{attention[0].title} takes no `rotate`, so the model has no positions unless it makes its own.",
            "Add that argument to its forward, or set arch.position=learned.",
        )
