"""From YAML and dotted keys to a checked dataclass, through OmegaConf."""

import os
import re
from copy import deepcopy
from dataclasses import asdict, fields, is_dataclass
from functools import cache, reduce
from pathlib import Path
from typing import Any, TypeVar, cast

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from mini_transformer.config.checks import changed
from mini_transformer.config.limits import require_small_yaml
from mini_transformer.config.schema import Config, Settings, flatten
from mini_transformer.errors import InputError, first_line, unknown

T = TypeVar("T")
GROUPS = ("model", "arch", "data", "tokenizer", "optim", "experiment")
# Hydra's grammar would trip over the spaces, accents, commas and brackets in these, so they are taken as typed.
TEXT_KEYS = (
    *("data.path", "data.val_path", "data.test_path", "data.hub", "data.subset", "data.column", "data.cache_dir"),
    *("tokenizer.name", "ffn.module", "run_dir", "init_from", "wandb.project", "wandb.group"),
    *("experiment", "study", "study.dir", "study.name", "study.baseline", "study.command", "study.pattern"),
)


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
    """YAML would read an arm called `on` as True, and one called `1.10` as 1.1."""
    if isinstance(node, yaml.SequenceNode):
        for item in node.value:
            _keep_names_as_typed(item)
    elif isinstance(node, yaml.MappingNode):
        for key, value in node.value:
            _quote(key)
            if key.value in ("name", "baseline"):
                _quote(value)
            _keep_names_as_typed(value)


def _quote(node: yaml.Node) -> None:
    if isinstance(node, yaml.ScalarNode) and node.tag.endswith(("bool", "int", "float", "timestamp")):
        node.tag, node.style = "tag:yaml.org,2002:str", '"'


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
    return {key: as_text(value) if key in TEXT_KEYS else value for key, value in flatten(tree).items()}


def unflatten(settings: Settings) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for key, value in settings.items():
        *sections, last = key.split(".")
        reduce(lambda branch, section: branch.setdefault(section, {}), sections, tree)[last] = deepcopy(value)
    return tree


def to_yaml(config: Config) -> str:
    return yaml.safe_dump(asdict(config), sort_keys=False, allow_unicode=True)


@cache
def schema_defaults(schema: type) -> Settings:
    """Every key of a schema, with "???" where it has no default."""
    defaults = cast(Settings, OmegaConf.to_container(OmegaConf.structured(schema)))
    for section in fields(schema):
        if isinstance(section.type, type) and is_dataclass(section.type):
            defaults |= {f"{section.name}.{key}": value for key, value in schema_defaults(section.type).items()}
            del defaults[section.name]
    return defaults


def require_key(key: str, schema: type, prefix: str = "") -> None:
    keys = schema_defaults(schema)
    if key in keys or key.startswith("ffn.options."):
        return
    choices = [prefix + known for known in keys]
    if schema is Config:
        choices += [*GROUPS, "ffn"]
    raise unknown("key", prefix + key, choices)


@cache
def _blank(schema: type) -> DictConfig:
    """To be copied, which is ten times as fast as making another."""
    node = OmegaConf.structured(schema)
    for section in fields(schema):
        if is_dataclass(section.type):
            node[section.name] = OmegaConf.structured(section.type)
    return node


def structure(schema: type[T], values: Settings, prefix: str = "") -> T:
    """Check values against a fresh schema, which catches the keys that Hydra's `+` would let through."""
    keys, node = schema_defaults(cast(Any, schema)), deepcopy(_blank(cast(Any, schema)))
    for key, value in values.items():
        require_key(key, schema, prefix)
        option = key.startswith("ffn.options.")
        if isinstance(value, float) and value.is_integer() and not option:
            value = int(value)  # train.steps=1e3
        if not option and (type(value), value) == (type(keys[key]), keys[key]):
            continue  # the default, and updating is slow
        try:
            OmegaConf.update(node, key, value, merge=False)
        except OmegaConfBaseException as error:
            raise InputError(f"{prefix}{key}={value} is not valid: {first_line(error)}.") from None
    try:
        return cast(T, OmegaConf.to_object(node))
    except MissingMandatoryValue as error:
        raise InputError(f"This config needs a value for {error.full_key}. Add {error.full_key}=...") from None
    except OmegaConfBaseException as error:
        raise InputError(f"{prefix}{error.full_key} is not valid: {first_line(error)}.") from None


def to_config(values: Settings) -> Config:
    """The checked, frozen config with these values."""
    config = structure(Config, values)
    implied: Settings = {"compile": config.compile.lower(), "train.cuda_graph": config.train.cuda_graph.lower()}
    if config.tokenizer.name and config.tokenizer.kind == "bpe":
        implied |= {"tokenizer.kind": "pretrained", "tokenizer.vocab_size": None}
    return changed(config, implied)
