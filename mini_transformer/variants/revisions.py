"""The declared revision of the built-in maths. A stored run is reused only while its revisions stand.

Raise a number when a change alters losses by more than rounding; tests/model/test_golden.py notices if you forget.
"""

from collections.abc import Iterable

# A variant's name, or "training" for what all share. Whatever is not listed is at its first revision.
REVISIONS: dict[str, int] = {}


def revisions_of(names: Iterable[str]) -> dict[str, int]:
    return {name: REVISIONS[name] for name in (*names, "training") if name in REVISIONS}
