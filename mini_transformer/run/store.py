"""Whether a stored run is the one that a spec asks for, and where that run belongs."""

import itertools
from contextlib import suppress
from pathlib import Path

from mini_transformer.config.checks import changed
from mini_transformer.config.schema import Config
from mini_transformer.errors import InputError
from mini_transformer.fairness.build import GPT
from mini_transformer.migrate.runs import can_be_reused, in_todays_terms
from mini_transformer.run.fingerprint import own_fingerprint
from mini_transformer.run.spec import RunSpec
from mini_transformer.storage import identity
from mini_transformer.storage.fingerprint import Fingerprint, first_difference
from mini_transformer.storage.folder import RunFolder
from mini_transformer.training import checkpoint
from mini_transformer.training.python_state import PythonState
from mini_transformer.variants.lookup import Variants
from mini_transformer.variants.reads import changed_file


def differences(folder: RunFolder, spec: RunSpec) -> list[str]:
    """In words, how a stored run differs from the spec's. Empty if it is that run."""
    stored = in_todays_terms(folder, spec.config, spec.identity, spec.variants)
    if found := identity.differences(*stored, spec.config, spec.identity):
        return found
    if not spec.variants.code:
        return []
    if file := changed_file(folder.reads, spec.variants.code):
        return [f"its variant read {file}, which has changed"]
    if folder.status != "finished":
        return []
    mismatch = spec.once(folder.about["id"], lambda: fingerprint_mismatch(folder, spec.variants))
    return [mismatch] if mismatch else []


def fingerprint_mismatch(folder: RunFolder, variants: Variants, among: str = "") -> str | None:
    """With the run's final weights, which may bring out what the initial ones did not."""
    if not (stored := folder.final_fingerprint) or not (folder.path / "model.safetensors").exists():
        return None
    assert folder.result
    now = final_fingerprint(folder, variants, folder.result.data["vocab_size"], folder.widths)
    what = first_difference(stored, now or {}, among)
    return what and f"with its final weights, today's code does not reproduce {what}"


def final_fingerprint(
    folder: RunFolder, variants: Variants, vocab_size: int, widths: list[int] | None
) -> Fingerprint | None:
    def build(variants: Variants) -> GPT:
        return with_final_weights(GPT(folder.config, vocab_size, variants, widths), folder)

    if variants.code:
        checkpoint.load(folder.path / "model.safetensors", {}, partly=True)  # a damaged file is not the code's fault
    return own_fingerprint(variants, build)


def with_final_weights(model: GPT, folder: RunFolder) -> GPT:
    state = checkpoint.load(folder.path / "model.safetensors", model.tensors())
    PythonState(model).load((state or {}).get("python", ""))
    return model


def namesakes(config: Config, parent: Path) -> list[RunFolder]:
    """The stored runs that `config` may mean. Their names alone cannot tell, since formats name them differently."""
    if config.run_dir:
        return [folder for folder in [RunFolder(config.run_dir)] if folder.is_claimed and not config.overwrite]
    return [RunFolder(path.parent) for path in sorted(parent.glob(f"{identity.run_prefix(config)}-*/config.yaml"))]


def find_run(spec: RunSpec, parent: Path) -> RunFolder | None:
    for folder in namesakes(spec.config, parent):
        with suppress(InputError):  # a neighbour that is damaged, or of a later format
            if can_be_reused(folder) and not differences(folder, spec):
                return folder
    return None


def new_folder(spec: RunSpec, parent: Path) -> RunFolder:
    """A run of the same settings and source that computed something else keeps its folder, and this gets a number."""
    names = itertools.chain([spec.key], (f"{spec.key}-{number}" for number in itertools.count(2)))
    folders = (RunFolder(parent / name) for name in names)
    return next(folder for folder in folders if not folder.is_claimed or not differences(folder, spec))


def claim(folder: RunFolder, spec: RunSpec) -> None:
    """Makes this the folder of the spec's run, or refuses. The caller holds the lock."""
    if folder.make_room(spec.config.overwrite):
        folder.begin(spec.identity, spec.variants.code)
    elif found := differences(folder, spec):
        raise InputError(
            f"{folder.path} holds a different run: {'; '.join(found)}. "
            "Choose another run_dir, or add overwrite=true to replace it."
        )
    if not folder.ended:
        config = changed(spec.config, {"ffn.init": spec.config.ffn.init or "standard"})
        folder.prepare_to_train(config, spec.variants.code)
