"""Published gaps between FFNs, and how far two sets of gaps are apart. docs/results.md names the sources."""

from collections.abc import Collection
from statistics import fmean

Gaps = dict[str, float]  # each FFN's loss in nats, up to a constant

# Decoder-only models. GoLU's are the logs of its ratios of perplexity.
GPTS: dict[str, Gaps] = {
    "golf": {
        "gelu": 0.0,
        "relu": 0.012,
        "silu": -0.005,
        "relu2": -0.022,
        "leaky_relu2": -0.036,
        "square": -0.041,
        "reglu": -0.038,
        "swiglu": -0.044,
    },
    "thin": {
        "swiglu": 0.0,
        "relu": 0.011,
        "relu2": -0.026,
        "signed_square": 0.096,
        "bilinear": 0.038,
        "reglu": 0.009,
        "thin_gate": 0.011,
        "thin_down": 0.037,
    },
    "GoLU": {"gelu": 0.0, "relu": 0.018, "silu": 0.015, "mish": 0.015, "golu": -0.013},
}
# Log-perplexities of T5 after 65,536 steps.
T5_FFNS = "relu", "gelu", "silu", "glu", "bilinear", "reglu", "geglu", "swiglu"
T5S: dict[str, Gaps] = {
    "Shazeer": dict(zip(T5_FFNS, (1.997, 1.983, 1.994, 1.982, 1.960, 1.953, 1.942, 1.944))),
    "Narang": dict(zip(T5_FFNS, (2.182, 2.179, 2.186, 2.174, 2.149, 2.145, 2.130, 2.127))),
}
SOURCES = GPTS | T5S
# In two or more large setups, the first FFN has the lower loss.
SIGNS = ("gelu", "relu"), ("swiglu", "reglu"), ("relu2", "relu"), ("leaky_relu2", "relu2")


def reference(*tables: Gaps) -> str | None:
    """The FFN that gaps are taken to: GELU, or SwiGLU if a table lacks GELU."""
    return next((name for name in ("gelu", "swiglu") if all(name in table for table in tables)), None)


def misses(first: Gaps, second: Gaps) -> dict[str, float]:
    """The distance between the two tables' gaps, for each FFN that they share."""
    if (base := reference(first, second)) is None:
        return {}
    shared = [name for name in first if name in second and name != base]
    return {name: abs(first[name] - first[base] - (second[name] - second[base])) for name in shared}


def only(table: Gaps, names: Collection[str]) -> Gaps:
    return {name: gap for name, gap in table.items() if name in names}


def most_missed(ours: Gaps) -> dict[str, float]:
    """Each FFN's mean miss of the GPTs that have it, largest first."""
    found = [misses(ours, table) for table in GPTS.values()]
    means = {name: fmean(one[name] for one in found if name in one) for name in set().union(*found)}
    return dict(sorted(means.items(), key=lambda item: -item[1]))
