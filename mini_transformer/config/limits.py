"""Input that is refused before a library is given it, because reading it would not end."""

import itertools
import math
from pathlib import Path

import yaml

from mini_transformer.errors import InputError

MAX_DEPTH, MAX_YAML_VALUES = 30, 100_000
YAML_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)  # ten times as fast, where PyYAML was built with it


def require_shallow(key: str, text: str) -> None:
    changes = ((character in "[{(") - (character in ")}]") for character in text)
    if max(itertools.accumulate(changes), default=0) > MAX_DEPTH:
        raise InputError(f"The value of {key} is nested more than {MAX_DEPTH} deep. Flatten it.")


def require_small_yaml(path: Path) -> None:
    """Counts its values as if every alias were written out. Other faults are left to whoever reads it."""
    sizes: dict[str | None, float] = {}  # by anchor
    open_nodes: list[tuple[str | None, float]] = []  # each with the count at which it began
    count = 0.0
    try:
        for event in yaml.parse(path.read_bytes()):
            if isinstance(event, yaml.CollectionStartEvent):
                open_nodes.append((event.anchor, count))
                sizes[event.anchor] = math.inf  # it may not contain itself
            elif isinstance(event, yaml.CollectionEndEvent):
                anchor, began = open_nodes.pop()
                sizes[anchor] = count - began
            count += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
            if len(open_nodes) > MAX_DEPTH:
                raise InputError(f"{path} is nested more than {MAX_DEPTH} deep. Flatten it.")
            if count > MAX_YAML_VALUES:
                raise InputError(f"With its aliases, {path} is past the limit of {MAX_YAML_VALUES:,} values.")
    except (OSError, yaml.YAMLError):
        return
