"""A snapshot of a user's code, as a `Code`, and getting its classes back from one."""

import ast
import dis
import hashlib
import io
import os
import pickle
import sys
import uuid
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, NamedTuple

import cloudpickle
import torch
from torch import Tensor

from mini_transformer.compat.format_2_values import module_values
from mini_transformer.config.schema import digest
from mini_transformer.console import warn
from mini_transformer.errors import InputError, VariantError, first_line
from mini_transformer.storage.code import Code
from mini_transformer.variants.imports import IMPORTER, Sources, import_name, is_users, located
from mini_transformer.variants.registry import VARIANTS, Classes
from mini_transformer.variants.scores import SCORERS, Scorer, split_source
from mini_transformer.variants.seeding import seeded

PICKLE = f"classes.{sys.implementation.cache_tag}.pickle"  # bytecode runs only on the Python that made it
# The snapshots that classes were registered from. Pickling such a class again would give it another digest.
RESTORED: dict[frozenset, Code] = {}


class Loaded(NamedTuple):
    classes: Classes
    scorers: dict[str, Scorer]
    imported: list[ModuleType]


def sources_of(module: str) -> Code:
    """The files that ffn.module names, with those that they are seen to import. Runs nothing."""
    path = Path(module).expanduser().absolute()
    sources = Sources(path.parent if module.endswith(".py") else Path.cwd())
    try:
        if module.endswith(".py"):
            entry: str | None = path.stem.replace(".", "_") + ".py"
            sources.add_file(str(entry), path, path.parent)
        else:
            entry = sources.add_module(module, installed_too=True)
    except (OSError, SyntaxError, ValueError) as error:
        raise VariantError(f"Cannot load ffn.module={module}: {located(error)}.") from None
    if entry is None:
        raise InputError(f"Cannot load ffn.module={module}: there is no such module. Give a name, or a .py file.")
    return Code("", str(path) if module.endswith(".py") else module, entry, sources.places, {}, sources.files)


def snapshot_module(module: str) -> Code:
    code = sources_of(module)
    sources = Sources(Path(code.places[code.entry]).parent)
    sources.files, sources.places = dict(code.files), dict(code.places)
    loaded = load_code(code)
    sources.add_imported(loaded.imported)
    if sources.files != code.files:
        code.files, code.places = sources.files, sources.places
        loaded = load_code(code)
    code.names = list(loaded.classes)
    without_scores, parts = split_source(code.files[code.entry])  # so that adding a score trains nothing
    code.digest = digest(_normalised_sources(code) | {"": without_scores})
    for name, scorer in loaded.scorers.items():
        own_part = parts.get(getattr(scorer.function, "__name__", ""), list(parts.values()))
        code.score_digests[name] = digest(code.digest, own_part)
    code.format_2_digest = digest(_normalised_sources(code), module_values(code))
    return code


def _normalised_sources(code: Code) -> dict[str, str]:
    """Each source file whole, without its comments and layout. The entry may be renamed."""
    return {"" if key == code.entry else key: ast.unparse(ast.parse(code.files[key])) for key in code.places}


def load_code(code: Code) -> Loaded:
    """Runs it afresh, so that no run sees what another left in a module."""
    IMPORTER.serve(code.files, code.places)
    if code.module:
        return _import_module(code)
    unpickled = pickle.loads(code.files[code.entry])
    if code.score_digests:
        return Loaded({}, {name: Scorer(*scorer) for name, scorer in unpickled.items()}, [])
    return Loaded(unpickled, {}, [])


def register_again(code: Code) -> None:
    """What a program had registered when the snapshot was taken."""
    if PICKLE not in code.files:
        raise InputError(f"This code is the bytecode of another Python ({code.entry}). Use that one, or name a file.")
    loaded = load_code(code)
    VARIANTS.update(loaded.classes)
    SCORERS.update(loaded.scorers)
    RESTORED[frozenset(loaded.classes.items())] = code


def _import_module(code: Code) -> Loaded:
    assert code.module
    if code.module.endswith(".py"):
        folder = os.path.dirname(code.places[code.entry])
        if folder not in sys.path:
            sys.path.append(folder)
    modules, variants, scorers = set(sys.modules), dict(VARIANTS), dict(SCORERS)
    try:
        with torch.device("cpu"), seeded(0, "ffn.module"):
            import_module(import_name(code))
    except (Exception, SystemExit) as error:
        raise VariantError(f"Cannot load ffn.module={code.module}: {located(error)}.") from error
    imported = [sys.modules[new] for new in set(sys.modules) - modules if isinstance(sys.modules[new], ModuleType)]
    classes = {key: cls for key, cls in VARIANTS.items() if variants.get(key) is not cls}
    return Loaded(classes, {key: new for key, new in SCORERS.items() if scorers.get(key) is not new}, imported)


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        reduced = super().reducer_override(obj)
        if isinstance(obj, type) and getattr(reduced, "__getitem__", None) and "skeleton" in reduced[0].__name__:
            # Without the id by which cloudpickle would load the copy over the live class.
            return reduced[0], (*reduced[1][:-2], None, reduced[1][-1]), *reduced[2:]
        return reduced


class _Fingerprinter(_Pickler):
    """Leaves out which cell or file the code was typed in, and notes what its functions import when they run."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.texts: list[str] = []
        self.file_names: set[str] = set()
        self.imports: set[str] = set()

    def persistent_id(self, obj: Any) -> int | None:
        if isinstance(obj, CodeType):
            self.file_names.add(obj.co_filename)
            self.imports |= {step.argval for step in dis.get_instructions(obj) if step.opname == "IMPORT_NAME"}
        if isinstance(obj, Tensor):  # torch would pickle its address too
            values = obj.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes()
            obj = f"{obj.dtype} {obj.shape} {obj.requires_grad} {hashlib.sha256(values).hexdigest()}"
        if not isinstance(obj, str):
            return None
        self.texts.append(obj)  # by value: pickle would also record which strings are one object
        return 0


def snapshot_classes(classes: Classes) -> Code:
    """Classes that the running program registered, as they are in memory, with all of the user's that they refer to."""
    if restored := RESTORED.get(frozenset(classes.items())):
        return restored
    try:
        return _pickled(classes, {cls.__module__ for cls in classes.values()})
    except pickle.PicklingError as error:
        warn(f"ffn={', '.join(classes)} cannot be copied ({error}), so its runs are never reused.")
        return Code(uuid.uuid4().hex[:16], None, PICKLE, {}, {}, {})


def snapshot_scorer(name: str) -> Code:
    """The same for a score."""
    try:
        code = _pickled({name: tuple(SCORERS[name])}, {SCORERS[name].function.__module__})
    except pickle.PicklingError as error:
        raise InputError(
            f"The score {name} cannot be copied ({error}). Put it in a file that ffn.module names."
        ) from None
    code.score_digests = {name: code.digest}
    return code


def _pickled(named: dict, homes: set[str]) -> Code:
    """`homes` are the modules that define them."""
    files = {
        name: vars(module).get("__file__")
        for name, module in list(sys.modules.items())
        if isinstance(module, ModuleType)
    }
    own = [sys.modules[name] for name, file in files.items() if file and (name in homes or is_users(file))]
    pickled, marked = io.BytesIO(), io.BytesIO()
    seen = _Fingerprinter(marked)
    with ExitStack() as stack:
        for module in own:
            if module.__name__ in sys.modules and module.__name__ not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        try:
            _Pickler(pickled).dump(named)
            seen.dump(named)
        except Exception as error:
            raise pickle.PicklingError(first_line(error)) from None
    sources = Sources(None)
    for name in sorted(seen.imports):
        sources.add_module(name)
    code = Code("", None, PICKLE, sources.places, {}, sources.files | {PICKLE: pickled.getvalue()})
    texts = [text for text in seen.texts if text not in seen.file_names]
    code.digest = digest(_normalised_sources(code), marked.getvalue().hex(), texts)
    return code
