"""`GPT(config, vocab_size)`: the model that a config describes, with its FFNs matched and its weights drawn."""

from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from mini_transformer.config.checks import checked
from mini_transformer.config.schema import Config
from mini_transformer.errors import InputError
from mini_transformer.fairness.declared import declared_roles
from mini_transformer.fairness.hidden_units import add_hidden_dropout
from mini_transformer.fairness.init import BuiltFFN, build_ffn, initialise
from mini_transformer.fairness.local_start import start_local
from mini_transformer.fairness.roles import tensor_roles
from mini_transformer.fairness.widths import BlockSpec, block_specs
from mini_transformer.model.gpt import Transformer
from mini_transformer.model.shape import ModelShape
from mini_transformer.variants.lookup import Variants, find_variants
from mini_transformer.variants.patches import applied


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
            specs = block_specs(config, vocab_size, variants, widths)
            super().__init__(model_shape(config, vocab_size), _build_ffns(config, specs))
            self.config, self.variants, self.specs = config, variants, specs
            self.widths = [spec.hidden for spec in specs]
            self._assign_roles()
            if not self.tokens.weight.is_meta:
                initialise(self, self.roles, self.ffns, config.seed, config.ffn.init)
                if config.arch.init == "local":
                    start_local(self, config.seed)

    def _assign_roles(self) -> None:
        config, base_specs = self.config, self.specs
        if config.arch.base_width not in (None, config.model.d_model):
            at_base_width = replace(config, model=replace(config.model, d_model=config.arch.base_width))
            base_specs = block_specs(at_base_width, self.shape.vocab_size, self.variants)
        declared, self.unmatched_patterns = declared_roles({ffn.path: ffn.module for ffn in self.ffns})
        self.roles = tensor_roles(self, config.arch, config.optim.name, self.specs, base_specs, declared)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self.variants.patches:
            return super().__call__(*args, **kwargs)
        with applied(self.variants.patches):
            return super().__call__(*args, **kwargs)

    @property
    def ffns(self) -> list[BuiltFFN]:
        """Every FFN in the order in which they run. A shared one appears once for each place that it has."""
        return [
            BuiltFFN(path, self.get_submodule(path), spec)
            for spec in self.specs
            for path in _ffn_paths(spec.site.layer, self.shape.macaron)
        ]

    @property
    def own_modules(self) -> dict[str, nn.Module]:
        """By their names in the model, those that may run the user's code."""
        return {ffn.path: ffn.module for ffn in self.ffns} if self.variants.code else {}

    def tensors(self) -> dict[str, Tensor]:
        """What a saved model holds: `state_dict`, with a shared tensor under its first name only."""
        first: dict[int, tuple[str, Tensor]] = {}
        for name, tensor in self.state_dict(keep_vars=True).items():
            first.setdefault(id(tensor), (name, tensor.detach()))
        return dict(first.values())


def model_shape(config: Config, vocab_size: int) -> ModelShape:
    model, arch = config.model, config.arch
    return ModelShape(
        vocab_size=vocab_size,
        context=model.context,
        d_model=model.d_model,
        n_layers=model.n_layers,
        n_heads=model.n_heads,
        norm=arch.norm,
        norm_position=arch.norm_position,
        position=arch.position,
        qk_norm=arch.qk_norm,
        bias=arch.bias,
        tie_embeddings=arch.tie_embeddings,
        parallel=arch.parallel,
        macaron=arch.macaron,
        local_mixing=arch.local_mixing,
        dropout=model.dropout,
        ffn_dropout=config.ffn_dropout,
        logit_scale=(arch.base_width or model.d_model) / model.d_model,
    )


def _ffn_paths(layer: int, macaron: bool) -> list[str]:
    if macaron:
        return [f"blocks.{layer}.first.ffn", f"blocks.{layer}.ffn"]
    return [f"blocks.{layer}.ffn"]


def _build_ffns(config: Config, specs: list[BlockSpec]) -> list[list[nn.Module]]:
    """Each block's FFNs."""

    def build(spec: BlockSpec, path: str) -> nn.Module:
        ffn = build_ffn(spec, path, config.seed)
        if config.ffn.hidden_dropout:
            add_hidden_dropout(ffn, spec, config.ffn.hidden_dropout)
        return ffn

    paths = [_ffn_paths(layer, config.arch.macaron) for layer in range(len(specs))]
    if config.ffn.shared:
        return [[build(specs[0], paths[0][0])] * config.ffns_per_layer] * len(specs)
    return [[build(spec, path) for path in block_paths] for spec, block_paths in zip(specs, paths)]
