"""How many digits a result is shown with."""

import math
from collections.abc import Iterable


def digits(means: Iterable[float | None], intervals: Iterable[tuple[float | None, float | None]]) -> str:
    """A format spec: four decimals, or more if an interval needs them. Tiny and huge results get an exponent."""
    largest = max((abs(mean) for mean in means if mean), default=1.0)
    if not 0.01 <= largest < 1e9:
        return ".4e"
    widths = [high - low for low, high in intervals if low is not None and high is not None]
    narrowest = min((width for width in widths if 1e-12 * largest < width < 1), default=1.0)
    return f".{max(4, math.ceil(-math.log10(narrowest)) + 1)}f"
