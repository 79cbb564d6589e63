"""Is this feed-forward design really better? The public names, each imported when first used."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

_HOMES = {
    "Attention": "model.attention",
    "GPT": "fairness.build",
    "GatedFFN": "model.ffn",
    "InputError": "errors",
    "PlainFFN": "model.ffn",
    "compare": "analysis.compare",
    "load_config": "config.compose",
    "load_run": "run.load",
    "load_study": "analysis.comparison",
    "register_attention": "variants.registry",
    "register_ffn": "variants.registry",
    "register_norm": "variants.registry",
    "register_optimizer": "variants.registry",
    "register_score": "variants.registry",
    "run_custom_study": "analysis.custom_study",
    "run_study": "api",
    "train": "run.train",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
