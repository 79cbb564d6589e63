"""The classes that a config's parts are built from, and the code that they stand for."""

import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from mini_transformer.config.schema import PART_KEYS, Config
from mini_transformer.console import warn
from mini_transformer.errors import InputError, VariantCrashed, first_line, out_of_memory, unknown
from mini_transformer.plugins.imports import FOLDER, IMPORTER, located, users_frames
from mini_transformer.plugins.registry import REGISTRY, Classes, is_built_in, keys_in_use, kind_and_name, of_kind, title
from mini_transformer.plugins.site import EarlierCall, Signature
from mini_transformer.plugins.snapshot import PICKLE, load_code, merged, snapshot_classes, snapshot_module, sources_of
from mini_transformer.storage.code import CODE_FOLDER, Code, is_untrusted_path
from mini_transformer.storage.folder import RunFolder

HALF_PRECISION = re.compile(r"(?i:float16|bf16|fp16|dtype)|Half")  # as errors name it


@dataclass
class Variants:
    """It can be sent to another process, where its code runs when it is first needed."""

    names: list[str]  # keys of the registry
    code: Code | None = None  # None: all are built in
    live: Classes = field(default_factory=dict)  # the running program's own classes, which `code` is a copy of

    earlier_call: EarlierCall = None

    def __reduce__(self) -> tuple:
        return Variants, (self.names, self.code)

    def __deepcopy__(self, memo: object) -> "Variants":
        return self

    def fresh(self) -> "Variants":
        """Runs the module again, so that nothing is left in it from earlier passes."""
        return replace(self)

    @cached_property
    def classes(self) -> Classes:
        # An installed package that the module imports registers its variants only the first time.
        known = [*filter(is_built_in, self.names), *(self.code.names if self.code else [])]
        classes = load_code(self.code) if self.code and not self.live else self.live
        classes = {name: REGISTRY[name] for name in known if name in REGISTRY} | classes
        if missing := [name for name in self.names if name not in classes]:
            raise InputError(f"{title(missing[0])} is not registered by {self.origin}.")
        return {name: classes[name] for name in self.names}

    @property
    def ffns(self) -> Classes:
        return {name: self.classes[name] for name in of_kind("ffn", self.names)}

    @property
    def title(self) -> str:
        """Names the user's own parts, for a message."""
        return ", ".join(title(key) for key in self.names if not is_built_in(key))

    @property
    def origin(self) -> str:
        return " or ".join(self.code.modules if self.code else []) or "this program"

    def _signatures(self, section: str) -> list[Signature]:
        """Those of the builders that get the options of `ffn` or of `optim`. A built-in optimiser has none."""
        kind = "ffn" if section == "ffn" else "optimizer"
        return [Signature(one, kind) for key, one in self.classes.items() if one and kind_and_name(key)[0] == kind]

    def takes(self, section: str, option: str) -> bool:
        return any(signature.takes_option(option) for signature in self._signatures(section))

    def require_options(self, config: Config) -> None:
        for section, part in ("ffn", f"ffn={config.ffn.label}"), ("optim", f"optim.name={config.optim.name}"):
            for option in getattr(config, section).options:
                if self.takes(section, option):
                    continue
                if known := [name for signature in self._signatures(section) for name in signature.options]:
                    raise unknown(f"option of {part}:", option, known)
                raise InputError(f"Unknown option {section}.options.{option}: {part} has no options.")

    @contextmanager
    def running(self) -> Iterator[None]:
        """Turns an error in the user's code into a message with its file and line."""
        if self.code and self.code.places and IMPORTER.files != self.code.files:
            IMPORTER.serve(self.code.files, self.code.places)  # for what it imports as it runs
        try:
            _ = self.classes
            yield
        except (Exception, SystemExit) as error:
            if self.code is None or isinstance(error, InputError) or out_of_memory(error):
                raise
            if traceback.extract_tb(error.__traceback__)[-1].name == "_engine_run_backward":  # which keeps no line
                failure = f"The backward pass of the code in {self.origin} failed: {first_line(error)}."
            elif users_frames(error):
                failure = f"{self.title} failed at {located(error)}."
            else:
                raise
            if HALF_PRECISION.search(str(error)):
                failure += " If it cannot take 16-bit tensors, cast them, or set precision=fp32."
            raise VariantCrashed(failure) from error


def find_variants(config: Config, modules: dict[str, Code] | None = None) -> Variants:
    """`modules` holds the snapshots taken so far, so that a study reads each file once."""
    ffn, modules = config.ffn, {} if modules is None else modules
    names = keys_in_use(config)
    own = [name for name in names if not is_built_in(name)]
    if not own:
        return Variants(names)
    if ffn.modules and _is_a_run(ffn.modules[0]):  # as experiment=RUN/config.yaml sets it
        return stored_variants(RunFolder(ffn.modules[0]), config.trust_code, names)
    in_files = registered_by(ffn.modules, modules)
    from_files = bool(set(own) & set(in_files))
    for key in own:
        is_live = key in REGISTRY and not (ffn.module and REGISTRY[key].__module__.startswith(FOLDER))
        if key not in in_files and (from_files or not is_live):
            kind, name = kind_and_name(key)
            choices = of_kind(kind, [*filter(is_built_in, REGISTRY), *in_files] if ffn.module else REGISTRY)
            refusal = unknown(PART_KEYS.get(kind, kind), name, choices)
            raise InputError(f"{refusal} For a variant of your own, set ffn.module.")
    if from_files:
        needed = {_home_of(key, ffn.modules, modules) for key in own}
        return Variants(names, merged([modules[module] for module in dict.fromkeys(ffn.modules) if module in needed]))
    live = {name: REGISTRY[name] for name in own}
    return Variants(names, snapshot_classes(live), live)


def _is_a_run(module: str) -> bool:
    return Path(module, "run.json").is_file()


def _home_of(key: str, listed: list[str], modules: dict[str, Code]) -> str:
    """The one that registers it. Another of them may do so too, by importing that one."""
    homes = sorted((module for module in listed if key in modules[module].names), key=lambda m: len(modules[m].files))
    for other in homes[1:]:
        if not set(modules[homes[0]].places.values()) <= set(modules[other].places.values()):
            raise InputError(f"{homes[0]} and {other} both register {title(key)}. Rename one, or leave a file out.")
    return homes[0]


def registered_by(listed: list[str], modules: dict[str, Code]) -> list[str]:
    keys = []
    for module in listed:
        if not _is_a_run(module) and module not in modules:
            modules[module] = snapshot_module(module)
        keys += keys_in_use(RunFolder(module).config) if _is_a_run(module) else modules[module].names
    return keys


def stored_variants(run: RunFolder, trust_code: bool, names: list[str] | None = None) -> Variants:
    """The code that a stored run was trained with. Unless it is the user's own, it runs only with `trust_code`."""
    config, code = run.config, run.code
    names = names or keys_in_use(config)
    if all(map(is_built_in, names)):
        return Variants(names)
    if code and (code.modules or PICKLE in code.files):
        if not trust_code:
            code.require_own(run.path, run.path / CODE_FOLDER)
        return Variants(names, code)
    # Without a copy that this Python can load, the code is taken as it is now.
    if not config.ffn.module:
        return find_variants(config)
    module = config.ffn.modules[0]
    if not trust_code:
        named = sources_of(module)
        file = Path(module if module.endswith(".py") else named.places[min(named.entries)])
        if is_untrusted_path(run.path, file):
            named.require_own(run.path, file)
    warn(f"{run.path} has no copy of its code that can be loaded, so its weights are run with {module} as it is now.")
    return Variants(names, snapshot_module(module))
