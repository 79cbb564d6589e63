"""Reads settings as people write them: YAML, paths that stay text, and `${...}`."""

import itertools
import math
import os
import re
from dataclasses import asdict
from pathlib import Path
from typing import Any, cast

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from mini_transformer.config.schema import Config, Settings, flatten, from_settings, schema_defaults, unflatten
from mini_transformer.errors import InputError, first_line
from mini_transformer.formats import REMOVED_KEYS, read_json, upgrade

MAX_DEPTH, MAX_YAML_VALUES = 30, 100_000
YAML_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)  # ten times as fast, where PyYAML was built with it
# Hydra's grammar would trip over the spaces, accents, commas and brackets in these, so they are taken as typed.
TEXT_KEYS = (
    *("data.path", "data.val_path", "data.test_path", "data.hub", "data.subset", "data.revision", "data.column"),
    "data.cache_dir",
    *("tokenizer.name", "ffn.module", "run_dir", "init_from", "wandb.project", "wandb.group"),
    *("experiment", "study", "study.dir", "study.name", "study.baseline", "study.command", "study.pattern"),
    "study.cwd",
)
TEXT_TAG = "tag:yaml.org,2002:str"
# These say what one command may do, so a run's folder neither stores nor grants them.
COMMAND_KEYS = {"run_dir": None, "overwrite": False, "reuse": "same_code", "trust_code": False}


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


def read_yaml(path: Path) -> dict[str, Any]:
    require_small_yaml(path)
    try:
        node = yaml.compose(path.read_bytes())
        _keep_names_as_typed(node)
        tree = OmegaConf.to_container(OmegaConf.create(yaml.serialize(node) if node else ""))
    except (OSError, AssertionError, RecursionError, yaml.YAMLError, OmegaConfBaseException) as error:
        raise InputError(f"Cannot read {path}: {' '.join(str(error).split())}") from None
    if not isinstance(tree, dict):
        raise InputError(f"{path} must hold `key: value` lines.")
    return cast(dict[str, Any], tree)


def _keep_names_as_typed(node: yaml.Node | None) -> None:
    """YAML would read an arm called `on` as True, and an argument `1.10` as 1.1."""
    if isinstance(node, yaml.SequenceNode):
        for item in node.value:
            _keep_names_as_typed(item)
    elif isinstance(node, yaml.MappingNode):
        for key, value in node.value:
            _quote(key)
            if key.value in ("name", "baseline", "variants") and not value.tag.endswith("null"):
                _quote(value)
            if key.value == "command" and isinstance(value, yaml.SequenceNode):
                value.value = list(map(_as_argument, value.value))
            if key.value in ("variants", "command") and isinstance(value, yaml.SequenceNode):
                for item in value.value:
                    _quote(item)
            _keep_names_as_typed(value)


def _quote(node: yaml.Node) -> None:
    if isinstance(node, yaml.ScalarNode) and not node.tag.endswith("merge"):
        node.tag, node.style = TEXT_TAG, '"'


def _as_argument(node: yaml.Node) -> yaml.Node:
    """Reads one argument of a command as text. YAML would take a bare `{seed}` for a mapping."""
    if isinstance(node, yaml.ScalarNode):
        return node
    if isinstance(node, yaml.MappingNode) and [value.value for _, value in node.value] == [""]:
        return yaml.ScalarNode(TEXT_TAG, f"{{{node.value[0][0].value}}}")
    raise yaml.YAMLError(f"an argument on line {node.start_mark.line + 1} is not text. Put it in quotes.")


def listed_words(text: str) -> list[str]:
    """The items of `[a, "b,c"]`, as they were typed."""
    inner = text.strip().removeprefix("[").removesuffix("]").strip()
    return ["".join(item) for item in re.findall(r"""(?!$)\s*(?:"([^"]*)"|'([^']*)'|([^,]*?))\s*(?:,|$)""", inner)]


def literal(value: Any) -> Any:
    """A value in which OmegaConf will find no `${...}` to expand."""
    if isinstance(value, dict):
        return {key: literal(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [literal(inner) for inner in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def as_text(value: Any) -> Any:
    """A path or a name. In it `${...}` is text, unless it names a key or calls a resolver."""
    if not isinstance(value, str):
        return literal(value)
    names = re.findall(r"\$\{([^}]*)", value)
    expands = names and all(name in schema_defaults(Config) or ":" in name for name in names)
    return value if expands and not os.path.exists(value) else literal(value)


def file_settings(tree: dict[str, Any]) -> Settings:
    settings = {key: value for key, value in flatten(tree).items() if key not in REMOVED_KEYS}
    return {key: as_text(value) if key in TEXT_KEYS else value for key, value in settings.items()}


def stored_settings(folder: Path) -> Settings:
    """Reads the settings of the run in `folder`. They are data, so nothing in them is expanded."""
    format, path = read_json(folder / "run.json")["format"], folder / "config.yaml"
    require_small_yaml(path)
    try:
        if not isinstance(tree := yaml.load(path.read_bytes(), YAML_LOADER), dict):
            raise InputError(f"{path} is empty, or holds no settings. Restore it, or redo the run.")
        return literal(upgrade(flatten(tree), format, path) | COMMAND_KEYS)
    except (OSError, KeyError, yaml.YAMLError) as error:
        raise InputError(f"Cannot read {path}: {first_line(error)}. Restore it, or redo the run.") from None


def to_yaml(config: Config) -> str:
    return yaml.safe_dump(asdict(config), sort_keys=False, allow_unicode=True)


def expanded(settings: Settings, defaults: Settings) -> Settings:
    """Replaces each `${...}` by its value."""
    if not (keys := [key for key, value in settings.items() if "${" in str(value)]):
        return settings
    try:
        tree = OmegaConf.create(unflatten(defaults | settings))
        values = OmegaConf.to_container(OmegaConf.create([f"${{{key}}}" for key in keys], tree), resolve=True)
    except OmegaConfBaseException as error:
        raise InputError(f"Cannot expand {' or '.join(keys)}: {first_line(error)}.") from None
    return settings | dict(zip(keys, cast(list, values)))


def to_config(settings: Settings) -> Config:
    """Expands and checks the settings."""
    settings = expanded(settings, schema_defaults(Config))
    if re.fullmatch(r"\[.*]", str(module := settings.get("ffn.module"))) and isinstance(module, str):
        settings = settings | {"ffn.module": listed_words(module)}
    if settings.get("tokenizer.name") and settings.get("tokenizer.kind") == "bpe":
        settings = settings | {"tokenizer.kind": "pretrained", "tokenizer.vocab_size": None}
    return from_settings(settings)
