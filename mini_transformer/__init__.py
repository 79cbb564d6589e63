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
    "compare": "stats.compare",
    "load_config": "config.compose",
    "load_run": "run.load",
    "load_study": "report.load",
    "register_attention": "plugins.registry",
    "register_ffn": "plugins.registry",
    "register_norm": "plugins.registry",
    "register_optimizer": "plugins.registry",
    "register_score": "plugins.registry",
    "run_custom_study": "stats.compare",
    "run_study": "api",
    "train": "run.train",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
