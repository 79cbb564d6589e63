"""The classes that a config's FFNs are built from, and the code that they stand for."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from mini_transformer.compat.format_1_digest import format_1_digest
from mini_transformer.compat.format_2_values import require_same_values
from mini_transformer.config.schema import Config, FFNConfig
from mini_transformer.console import warn
from mini_transformer.errors import InputError, VariantCrashed, first_line, out_of_memory, unknown
from mini_transformer.storage.code import CODE_FOLDER, Code, came_with
from mini_transformer.storage.folder import RunFolder
from mini_transformer.variants.imports import FOLDER, IMPORTER, located, users_frames
from mini_transformer.variants.registry import VARIANTS, Classes, is_built_in, names_in_use
from mini_transformer.variants.signature import Signature
from mini_transformer.variants.snapshot import PICKLE, load_code, snapshot_classes, snapshot_module, sources_of


@dataclass
class Variants:
    classes: Classes
    code: Code | None = None  # None: all are built in

    def takes(self, option: str) -> bool:
        return any(Signature(builder).takes_option(option) for builder in self.classes.values())

    def require_options(self, config: FFNConfig) -> None:
        unknown_options = [option for option in config.options if not self.takes(option)]
        if not unknown_options:
            return
        known = [name for builder in self.classes.values() for name in Signature(builder).options]
        if not known:
            raise InputError(f"Unknown option ffn.options.{unknown_options[0]}: ffn={config.label} has no options.")
        raise unknown(f"option of ffn={config.label}:", unknown_options[0], known)

    @contextmanager
    def report_user_errors(self) -> Iterator[None]:
        """Turns an error in the user's code into a message with its file and line."""
        if self.code and self.code.places and IMPORTER.files != self.code.files:
            IMPORTER.serve(self.code.files, self.code.places)  # for what it imports as it runs
        try:
            yield
        except (Exception, SystemExit) as error:
            if self.code is None or isinstance(error, InputError) or out_of_memory(error):
                raise
            if traceback.extract_tb(error.__traceback__)[-1].name == "_engine_run_backward":  # which keeps no line
                where = self.code.module or "this program"
                raise VariantCrashed(f"The backward pass of the FFN in {where} failed: {first_line(error)}.") from error
            if not users_frames(error):
                raise
            raise VariantCrashed(f"ffn={', '.join(self.classes)} failed at {located(error)}.") from error


def find_variants(config: Config, modules: dict[str, Code] | None = None) -> Variants:
    """`modules` holds the snapshots taken so far, so that a study reads each file once."""
    ffn, modules = config.ffn, {} if modules is None else modules
    names = names_in_use(ffn)
    own = [name for name in names if not is_built_in(name)]
    if not own:
        return Variants({name: VARIANTS[name] for name in names})
    if ffn.module and Path(ffn.module, "run.json").is_file():  # as experiment=RUN/config.yaml sets it
        return stored_variants(RunFolder(ffn.module), config.trust_code, names)
    if ffn.module and set(own) & set(registered_by(ffn.module, modules)):
        return variants_from_code(names, modules[ffn.module])
    for name in own:
        if name not in VARIANTS or (ffn.module and VARIANTS[name].__module__.startswith(FOLDER)):
            choices = [*filter(is_built_in, VARIANTS), *registered_by(ffn.module, modules)] if ffn.module else VARIANTS
            raise InputError(f"{unknown('ffn', name, choices)} For a variant of your own, set ffn.module.")
    return Variants({name: VARIANTS[name] for name in names}, snapshot_classes({name: VARIANTS[name] for name in own}))


def registered_by(module: str, modules: dict[str, Code]) -> list[str]:
    if Path(module, "run.json").is_file():
        return names_in_use(RunFolder(module).config.ffn)
    if module not in modules:
        modules[module] = snapshot_module(module)
    return modules[module].names


def variants_from_code(names: list[str], code: Code | None) -> Variants:
    classes = {name: VARIANTS[name] for name in names if is_built_in(name)}
    if code:
        loaded = load_code(code)
        # An installed package that the module imports registers its variants only the first time.
        classes |= {name: VARIANTS[name] for name in code.names if name in VARIANTS} | loaded.classes
        require_same_values(code)
    if missing := [name for name in names if name not in classes]:
        raise InputError(f"ffn={missing[0]} is not registered by {code.module if code else 'any module'}.")
    return Variants({name: classes[name] for name in names}, code)


def stored_variants(run: RunFolder, trust_code: bool, names: list[str] | None = None) -> Variants:
    """The code that a stored run was trained with. Unless it is the user's own, it runs only with `trust_code`."""
    config, code = run.config, run.code
    names = names or names_in_use(config.ffn)
    if all(map(is_built_in, names)):
        return variants_from_code(names, None)
    if code and (code.module or PICKLE in code.files):
        if not trust_code:
            code.require_own(run.path, run.path / CODE_FOLDER)
        return variants_from_code(names, code)
    return _variants_as_they_are_now(run, trust_code, names)


def _variants_as_they_are_now(run: RunFolder, trust_code: bool, names: list[str]) -> Variants:
    """For a run that has no copy of its code that this Python can load."""
    config = run.config
    if config.ffn.module and not trust_code:
        named = sources_of(config.ffn.module)
        file = Path(config.ffn.module if config.ffn.module.endswith(".py") else named.places[named.entry])
        if came_with(run.path, file):
            named.require_own(run.path, file)
    if config.ffn.module:
        variants = variants_from_code(names, snapshot_module(config.ffn.module))
    else:
        variants = find_variants(config)
    if run.identity.variant != format_1_digest(variants.classes):
        warn(
            f"{run.path} has no copy of ffn={config.ffn.label} that can be loaded, and the code seems to have changed "
            "since it was trained. If so, these weights do not belong to it."
        )
    return variants
