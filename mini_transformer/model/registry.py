"""Finding an FFN variant by name, the user's own included, and telling when its source has changed."""

import ast
import inspect
import linecache
import sys
import textwrap
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from torch import nn

from mini_transformer.config.schema import Config, FFNConfig, digest
from mini_transformer.errors import InputError, first_line, unknown

Variant = TypeVar("Variant", bound=type[nn.Module])
VARIANTS: dict[str, type[nn.Module]] = {}


def register_ffn(name: str) -> Callable[[Variant], Variant]:
    """Class decorator that makes `ffn=NAME` build `cls(d_model, hidden, bias)`."""
    if not isinstance(name, str):
        raise InputError('register_ffn needs a name: write @register_ffn("my_ffn").')

    def register(cls: Variant) -> Variant:
        if is_built_in(name):
            raise InputError(f"'{name}' is a built-in FFN. Register {cls.__name__} under another name.")
        VARIANTS[name] = cls
        return cls

    return register


def is_built_in(name: str) -> bool:
    return name in VARIANTS and VARIANTS[name].__module__.startswith("mini_transformer.")


@lru_cache(maxsize=1)
def _run_file(path: Path, source: bytes) -> None:
    name = f"ffn_module_{digest(str(path))}"
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    linecache.checkcache(str(path))
    exec(compile(source, path, "exec"), vars(module))


def load_module(module: str) -> None:
    """Run the module, named or given as a .py file, that registers the user's variants."""
    try:
        if module.endswith(".py"):
            path = Path(module).expanduser().resolve()
            _run_file(path, path.read_bytes())
        else:
            if "" not in sys.path:
                sys.path.append("")  # the console script, unlike `python`, does not look in the working folder
            import_module(module)
    except Exception as error:
        raise InputError(f"Cannot load ffn.module={module}: {type(error).__name__}: {first_line(error)}.") from error


def names_in_use(config: FFNConfig) -> list[str]:
    return [config.name, config.expert] if config.name == "moe" else [config.name]


def variant(config: FFNConfig) -> type[nn.Module]:
    if config.module and not all(map(is_built_in, names_in_use(config))):
        load_module(config.module)
    for name in names_in_use(config):
        if name not in VARIANTS:
            raise InputError(f"{unknown('ffn', name, VARIANTS)} For a variant of your own, set ffn.module.")
    if config.name == "moe" and config.expert in ("moe", "none"):
        raise InputError(f"ffn.expert={config.expert} cannot be an expert. Choose another variant, such as swiglu.")
    return VARIANTS[config.name]


def build_ffn(config: Config, hidden: int) -> nn.Module:
    cls = variant(config.ffn)
    more = {"config": config.ffn} if "config" in inspect.signature(cls.__init__).parameters else {}
    try:
        return cls(config.model.d_model, hidden, config.ffn_bias, **more)
    except Exception as error:
        raise InputError(
            f"Cannot build ffn={config.ffn.name} as {cls.__name__}(d_model={config.model.d_model}, hidden={hidden}, "
            f"bias={config.ffn_bias}): {first_line(error)}. If it takes only some widths, set ffn.multiple_of."
        ) from error


def source_digest(config: FFNConfig) -> str:
    """Changes with the variant's code and what that uses of its own module, but not with comments or layout."""
    variant(config)
    return digest([list(_source(VARIANTS[name], set())) for name in names_in_use(config)])


def _source(item: Any, seen: set[int]) -> Iterator[str]:
    item = getattr(item, "__func__", getattr(item, "fget", item))  # static methods and properties
    if isinstance(item, int | float | str | tuple | list):
        yield repr(item)
    elif id(item) in seen:
        return
    elif inspect.isclass(item):
        seen.add(id(item))
        for cls in item.__mro__:
            if not cls.__module__.startswith(("torch.", "builtins")):
                for name, member in vars(cls).items():
                    if callable(member) or not name.startswith("__"):
                        yield from _source(member, seen)
    elif inspect.isfunction(item):
        seen.add(id(item))
        text = repr((item.__code__.co_code, item.__code__.co_names, item.__code__.co_consts))  # typed at a prompt
        with suppress(OSError, SyntaxError):
            text = ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(item))))
        yield text
        scope = inspect.getclosurevars(item)
        for _, used in sorted({**scope.globals, **scope.nonlocals}.items()):
            if getattr(used, "__module__", item.__module__) == item.__module__:
                yield from _source(used, seen)
    elif callable(item):
        yield getattr(item, "__name__", None) or repr(item)
