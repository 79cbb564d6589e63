"""Format 1 chose each tensor's optimiser by its shape alone. A run that it began must end as it began."""

from dataclasses import replace

from mini_transformer.fairness.build import GPT
from mini_transformer.fairness.roles import Role


def format_1_roles(model: GPT) -> dict[str, Role]:
    roles = dict(model.roles)
    for name, weight in model.named_parameters():
        if roles[name].part == "ffn" and weight.requires_grad:
            muon = model.config.optim.name == "muon" and weight.ndim == 2 and min(weight.shape) > 1
            use = replace(roles[name].use, shape=tuple(weight.shape), parts=1)  # type: ignore[arg-type]
            roles[name] = Role(use, "ffn", None, "muon" if muon else "adamw", decays=weight.ndim >= 2)
    return roles
