"""Writes docs/keys.md from the schema: python scripts/key_table.py"""

import json
from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

from mini_transformer.config.compose import load_config
from mini_transformer.study.spec import StudyConfig

DOCS = Path(__file__).resolve().parents[1] / "docs"
HEAD = """# All keys

`python scripts/key_table.py` writes this page from the schema. A default of `null` means that the key is unset.
The last column names the pages that explain the key.

| Key | Type | Default | Explained in |
|---|---|---|---|
"""
TYPES = {int: "whole number", float: "number", bool: "true or false", str: "text", list: "list", dict: "mapping"}


def keys(section: Any, prefix: str = "") -> Iterator[tuple[str, Any, object]]:
    """Each key with its annotation and its value."""
    for field in fields(section):
        value = getattr(section, field.name)
        if is_dataclass(value):
            yield from keys(value, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, field.type, value


def type_in_words(annotation: Any) -> str:
    if get_origin(annotation) is Literal:
        return ", ".join(f"`{choice}`" for choice in get_args(annotation))
    if get_origin(annotation) is Annotated or type(None) in get_args(annotation):
        return type_in_words(get_args(annotation)[0])
    return TYPES.get(get_origin(annotation) or annotation, "several forms")


def page() -> str:
    texts = {path.name: path.read_text("utf-8") for path in sorted(DOCS.glob("*.md")) if path.name != "keys.md"}
    rows = []
    for key, annotation, value in [*keys(load_config()), *keys(StudyConfig(), "study.")]:
        links = [f"[{name.removesuffix('.md')}]({name})" for name, text in texts.items() if f"`{key}`" in text]
        default = value if isinstance(value, str) else json.dumps(value)
        rows.append(f"| `{key}` | {type_in_words(annotation)} | `{default}` | {', '.join(links)} |\n")
    return HEAD + "".join(rows)


if __name__ == "__main__":
    (DOCS / "keys.md").write_text(page(), "utf-8")
