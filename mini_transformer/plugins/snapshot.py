"""A snapshot of a user's code, as a `Code`, and getting its classes back from one."""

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
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import torch
from torch import Tensor

from mini_transformer.config.schema import digest
from mini_transformer.console import warn
from mini_transformer.errors import InputError, VariantError, first_line
from mini_transformer.isolation import seeded
from mini_transformer.plugins.imports import (
    IMPORTER,
    Sources,
    import_name,
    is_torchs_or_pythons,
    is_users,
    located,
    patches_refused,
)
from mini_transformer.plugins.registry import REGISTERED, REGISTRY, Classes, title
from mini_transformer.source import hash_sources
from mini_transformer.storage.code import Code

PICKLE = f"classes.{sys.implementation.cache_tag}.pickle"  # bytecode runs only on the Python that made it
# The snapshots that classes were registered from. Pickling such a class again would give it another digest.
RESTORED: dict[frozenset, Code] = {}


def sources_of(module: str) -> Code:
    """The files that ffn.module names, with those that they are seen to import. Runs nothing."""
    path = Path(module).expanduser().absolute()
    sources = Sources(path.parent if module.endswith(".py") else Path.cwd())
    try:
        if module.endswith(".py"):
            entry: str | None = path.stem.replace(".", "_") + ".py"
            sources.add_file(str(entry), path, path.parent)
        else:
            entry = sources.add_module(module, is_entry=True)
    except (OSError, SyntaxError, ValueError) as error:
        raise VariantError(f"Cannot load ffn.module={module}: {located(error)}.") from None
    if entry is None:
        raise InputError(f"Cannot load ffn.module={module}: there is no such module. Give a name, or a .py file.")
    entries: dict[str, str | None] = {entry: str(path) if module.endswith(".py") else module}
    return Code("", entries, sources.places, sources.files, packages=sorted(sources.packages))


def snapshot_module(module: str) -> Code:
    code = sources_of(module)
    IMPORTER.serve(code.files, code.places)  # which unloads what another snapshot had imported
    imported_before = set(sys.modules)
    classes = load_code(code)
    (entry,) = code.entries
    sources = Sources(Path(code.places[entry]).parent if module.endswith(".py") else Path.cwd())
    sources.files, sources.places = dict(code.files), dict(code.places)
    new = set(sys.modules) - imported_before
    sources.add_imported(sys.modules[name] for name in new if isinstance(sys.modules[name], ModuleType))
    code.packages = sorted({*code.packages, *sources.packages})
    if sources.files != code.files:
        code.files, code.places = sources.files, sources.places
        classes = load_code(code)
    code.names = list(classes)
    return code


def merged(codes: list[Code]) -> Code:
    """Several of ffn.module's files as one snapshot."""
    whole = Code("", {}, {}, {})
    for code in codes:
        if clash := next((key for key in code.files if whole.files.get(key, code.files[key]) != code.files[key]), None):
            raise InputError(f"{whole.places[clash]} and {code.places[clash]} have the same name. Rename one.")
        whole.entries |= code.entries
        whole.places |= code.places
        whole.files |= code.files
        whole.names += code.names
        whole.packages += code.packages
    return codes[0] if len(codes) == 1 else whole


def load_code(code: Code) -> Classes:
    """Runs the code afresh, so that no run sees what another left in a module. Returns what it registers."""
    IMPORTER.serve(code.files, code.places)
    if not code.modules:
        unpickled = pickle.loads(code.files[PICKLE])
        return dict(zip(code.names or unpickled, unpickled.values()))
    REGISTERED.clear()
    for entry, module in code.entries.items():
        with patches_refused(str(module)):
            _import(entry, str(module), code)
    return {key: REGISTRY[key] for key in REGISTERED}


def _import(entry: str, module: str, code: Code) -> None:
    if module.endswith(".py") and (folder := os.path.dirname(code.places[entry])) not in sys.path:
        sys.path.append(folder)
    try:
        with torch.device("cpu"), seeded(0, "ffn.module"):
            import_module(import_name(entry, module))
    except (Exception, SystemExit) as error:
        raise VariantError(f"Cannot load ffn.module={module}: {located(error)}.") from error


def register_again(code: Code) -> None:
    """What a program had registered when the snapshot was taken."""
    if PICKLE not in code.files:
        raise InputError(
            f"This code is the bytecode of another Python ({min(code.entries)}). Use that one, or name a file."
        )
    classes = load_code(code)
    REGISTRY.update(classes)
    RESTORED[frozenset(classes.items())] = code


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, FunctionType) and hasattr(obj, "hooked"):  # torch wraps `step` once an optimiser is built
            obj = obj.__wrapped__  # type: ignore[attr-defined]
        reduced = super().reducer_override(obj)
        if isinstance(obj, type) and getattr(reduced, "__getitem__", None) and "skeleton" in reduced[0].__name__:
            # Without the id by which cloudpickle would load the copy over the live class.
            return reduced[0], (*reduced[1][:-2], None, reduced[1][-1]), *reduced[2:]
        return reduced


class _DigestPickler(_Pickler):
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
        warn(f"{', '.join(map(title, classes))} cannot be copied ({error}), so its runs are never reused.")
        return Code(uuid.uuid4().hex[:16], {PICKLE: None}, {}, {})


def snapshot_scorer(name: str) -> Code:
    """The same for a score."""
    scorer = REGISTRY[key := f"score:{name}"]
    try:
        return _pickled({key: tuple(scorer)}, {scorer[0].__module__})
    except pickle.PicklingError as error:
        raise InputError(
            f"The score {name} cannot be copied ({error}). Put it in a file that ffn.module names."
        ) from None


def _pickled(named: dict, homes: set[str]) -> Code:
    """`homes` are the modules that define them."""
    own = []
    for name, module in list(sys.modules.items()):
        file = vars(module).get("__file__") if isinstance(module, ModuleType) else None
        if file and (is_users(file) or (name in homes and not is_torchs_or_pythons(file))):
            own.append(module)
    pickled, marked = io.BytesIO(), io.BytesIO()
    seen = _DigestPickler(marked)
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
    sources = Sources(Path.cwd())
    for name in sorted(seen.imports):
        sources.add_module(name)
    files_and_pickle = sources.files | {PICKLE: pickled.getvalue()}
    code = Code("", {PICKLE: None}, sources.places, files_and_pickle, list(named), sorted(sources.packages))
    texts = [text for text in seen.texts if text not in seen.file_names]
    code.digest = digest(hash_sources(sources.files), marked.getvalue().hex(), texts)
    return code
