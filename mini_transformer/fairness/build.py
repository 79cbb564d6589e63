"""`GPT(config, vocab_size)`: the model that a config describes, with its FFNs matched and its weights drawn."""

from dataclasses import replace
from functools import partial

from torch import Tensor, nn

from mini_transformer.config.schema import Config, checked
from mini_transformer.errors import InputError
from mini_transformer.fairness.init import Part, build_part, can_start_local, initialise, start_local
from mini_transformer.fairness.roles import declared_roles, tensor_roles
from mini_transformer.fairness.trace import Use
from mini_transformer.fairness.widths import PartSpec, add_hidden_dropout, block_specs, own_part_specs, site_of
from mini_transformer.model.gpt import Transformer
from mini_transformer.model.shape import ModelShape
from mini_transformer.plugins.lookup import Variants, find_variants
from mini_transformer.plugins.registry import key_of, kind_and_name, takes_only_matrices


class GPT(Transformer):
    """A Transformer that knows its config, how each FFN was sized, and the role of each tensor."""

    def __init__(
        self,
        config: Config,
        vocab_size: int | None = None,
        variants: Variants | None = None,
        widths: list[int] | None = None,
    ) -> None:
        config = checked(config)
        vocab_size = vocab_size or config.tokenizer.vocab_size
        if not vocab_size:
            raise InputError(f"With tokenizer={config.tokenizer.kind}, give the size: GPT(config, vocab_size).")
        variants = variants or find_variants(config)
        with variants.running():
            shape = model_shape(config, vocab_size)
            specs, own_specs = block_specs(config, shape, variants, widths), own_part_specs(config, shape, variants)
            built: dict[nn.Module, PartSpec] = {}

            def make(kind: str, layer: int) -> nn.Module:
                if kind not in own_specs:
                    return site_of(kind, config, shape, variants, layer).build(key_of(kind, config), 0)
                spec = own_specs[kind][layer]
                module = build_part(spec, f"{kind} {len(built)}", config.seed)
                built[module] = spec
                return module

            super().__init__(shape, partial(make, "norm"), partial(make, "attention"), _build_ffns(config, specs))
            self.config, self.variants, self.specs, self.own_specs = config, variants, specs, own_specs
            self._own_paths = {path: built[module] for path, module in self.named_modules() if module in built}
            self.widths = [spec.hidden for spec in specs]
            self._assign_roles()
            if config.arch.init == "local" and not can_start_local(self.blocks[0].attention):
                raise InputError(
                    f"arch.init=local needs the query, key and value of `Attention`, and arch.attention="
                    f"{config.arch.attention} lacks them. Subclass that, or set arch.init=fan_in."
                )
            if not self.tokens.weight.is_meta:
                initialise(self, self.roles, self.parts, config.seed, config.ffn.init)
                if config.arch.init == "local":
                    start_local(self, config.seed)
            for name, role in self.roles.items():
                if role.optimizer is None:  # or its gradient would count towards the norm that is clipped
                    self.get_parameter(name).requires_grad_(False)

    @property
    def optimizes_only_matrices(self) -> bool:
        """Whether the optimiser is a user's that leaves all but the blocks' matrices to AdamW."""
        return takes_only_matrices(self.variants.classes[key_of("optimizer", self.config)])

    def _assign_roles(self) -> None:
        config, base_width = self.config, self.config.arch.base_width
        uses = at_base = self._traced_uses(self.specs, self.own_specs)
        if base_width and base_width != config.model.d_model:
            heads = max(heads for heads in range(1, config.model.n_heads + 1) if base_width % heads == 0)
            base_config = replace(config, model=replace(config.model, d_model=base_width, n_heads=heads))
            base = base_config, model_shape(base_config, self.shape.vocab_size), self.variants
            at_base = self._traced_uses(block_specs(*base), own_part_specs(*base))
        declared, self.unmatched_patterns = declared_roles({part.path: part.module for part in self.parts})
        self.roles = tensor_roles(self, config, uses, at_base, declared, self.optimizes_only_matrices)

    def _traced_uses(self, specs: list[PartSpec], own_specs: dict[str, list[PartSpec]]) -> dict[str, Use]:
        """Returns each tensor's use, by its name in the model. The specs may be those of another width."""
        uses: dict[str, Use] = {}
        for path, module, spec in self.parts:
            traced = own_specs.get(kind_and_name(spec.name)[0], specs)[spec.site.layer].traced
            uses |= {f"{path}.{name}": traced.uses.get(name, Use("unknown")) for name, _ in module.named_parameters()}
        return uses

    @property
    def ffns(self) -> list[Part]:
        """Every FFN in the order in which they run. A shared one appears once for each place that it has."""
        return [
            Part(path, self.get_submodule(path), spec)
            for spec in self.specs
            for path in _ffn_paths(spec.site.layer, self.shape.macaron)
        ]

    @property
    def parts(self) -> list[Part]:
        """The FFNs, and then each norm and attention that is the user's."""
        return [*self.ffns, *(Part(path, self.get_submodule(path), spec) for path, spec in self._own_paths.items())]

    @property
    def own_modules(self) -> dict[str, nn.Module]:
        """Returns the modules that may run the user's code, by their names in the model."""
        return {part.path: part.module for part in self.parts} if self.variants.code else {}

    def tensors(self) -> dict[str, Tensor]:
        """What a saved model holds: `state_dict`, with a shared tensor under its first name only."""
        first: dict[int, tuple[str, Tensor]] = {}
        for name, tensor in self.state_dict(keep_vars=True).items():
            first.setdefault(id(tensor), (name, tensor.detach()))
        return dict(first.values())


def model_shape(config: Config, vocab_size: int) -> ModelShape:
    """A key of `model` or `arch` is passed on if the shape has a field of its name."""
    model, arch = config.model, config.arch
    return ModelShape(
        **{key: value for key, value in (vars(model) | vars(arch)).items() if key in ModelShape.__annotations__},
        vocab_size=vocab_size,
        ffn_dropout=config.ffn_dropout,
        ffn_gain=config.ffn.gain,
        logit_scale=(arch.base_width or model.d_model) / model.d_model,
    )


def _ffn_paths(layer: int, macaron: bool) -> list[str]:
    if macaron:
        return [f"blocks.{layer}.first.ffn", f"blocks.{layer}.ffn"]
    return [f"blocks.{layer}.ffn"]


def _build_ffns(config: Config, specs: list[PartSpec]) -> list[list[nn.Module]]:
    """Each block's FFNs."""

    def build(spec: PartSpec, path: str) -> nn.Module:
        ffn = build_part(spec, path, config.seed)
        if config.ffn.hidden_dropout:
            add_hidden_dropout(ffn, spec, config.ffn.hidden_dropout)
        return ffn

    paths = [_ffn_paths(layer, config.arch.macaron) for layer in range(len(specs))]
    if config.ffn.shared:
        return [[build(specs[0], paths[0][0])] * config.ffns_per_layer] * len(specs)
    return [[build(spec, path) for path in block_paths] for spec, block_paths in zip(specs, paths)]
