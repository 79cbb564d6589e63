"""Making arms comparable: the same parameters, the tokens of a rung, or the same training FLOPs."""

import math

from mini_transformer.config.checks import changed
from mini_transformer.config.schema import Config
from mini_transformer.fairness.accounting import build_on_meta, measure, sizes_of
from mini_transformer.fairness.widths import fit_parameters
from mini_transformer.run.spec import RunSpec
from mini_transformer.study.arms import ArmConfig
from mini_transformer.study.spec import StudySpec
from mini_transformer.variants.lookup import Variants


def resized(config: Config, variants: Variants, target: int) -> Config:
    """With `target` non-embedding parameters: d_model comes near, and the FFN's width does the rest."""
    step = 2 * config.model.n_heads
    for _ in range(3):
        scale = (target / measure(config, 1, variants).params["non_embedding"]) ** 0.5
        config = changed(config, {"model.d_model": max(round(config.model.d_model * scale / step), 1) * step})
    model = build_on_meta(config, 1, variants)
    params = sizes_of(model).params
    left_for_ffns = target - params["non_embedding"] + params["ffn"]
    specs = list({ffn.module: ffn.spec for ffn in model.ffns if ffn.spec.hidden}.values())
    if not specs or left_for_ffns <= 0:
        return config
    hidden = fit_parameters(specs[0].site, specs[0].name, left_for_ffns // len(specs), config.ffn.multiple_of)
    return changed(config, {"ffn.hidden": hidden})


def rung_steps(spec: StudySpec, runs: dict[ArmConfig, RunSpec], arm: ArmConfig) -> int:
    """Every arm of a rung gets the tokens that its baseline's blocks and head call for."""
    baseline = runs[spec.baseline_of(arm)]
    assert baseline.sizes
    head = baseline.config.model.d_model * baseline.vocab_size
    tokens = spec.config.tokens_per_param * (baseline.sizes.params["non_embedding"] + head)
    whole_steps_for_all = math.lcm(*(run.config.tokens_per_step for run in runs.values()))
    return max(round(tokens / whole_steps_for_all), 1) * whole_steps_for_all // arm.config.tokens_per_step


def equal_flops_steps(spec: StudySpec, runs: dict[ArmConfig, RunSpec], arm: ArmConfig) -> int:
    return max(round(runs[spec.baseline_of(arm)].run_flops / runs[arm].step_flops), 1)
