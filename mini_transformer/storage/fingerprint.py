"""A fingerprint: a few numbers that say what some code computed. Two are compared within rounding."""

# By what was measured: the norm of its values, then their products with two fixed vectors.
Fingerprint = dict[str, list[float]]

TOLERANCE = 1e-4  # of the norm
# Rounding can move a unit across a kink, as ReLU has, and a gradient that should be 0 is all rounding.
GRADIENT_TOLERANCE, GRADIENT_FLOOR = 1e-2, 1e-5


def first_difference(stored: Fingerprint, now: Fingerprint, among: str = "") -> str | None:
    """What does not agree, such as "the output in training". `among` is how the names to compare begin."""
    for what in stored | now:
        if not what.startswith(among):
            continue
        if what not in stored or what not in now:
            return what
        allowed = TOLERANCE * stored[what][0]
        if what.startswith("the gradient"):
            allowed = GRADIENT_TOLERANCE * stored[what][0] + GRADIENT_FLOOR
        if any(abs(old - new) > allowed for old, new in zip(stored[what], now[what])):
            return what
    return None
