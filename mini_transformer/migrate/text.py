"""Earlier formats read or split some texts differently. A run that one began goes on with the tokens that it had."""

import itertools
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from mini_transformer.config.checks import changed
from mini_transformer.config.schema import Config
from mini_transformer.console import warn
from mini_transformer.data.cache import EARLIER_READINGS, Corpus, prepare
from mini_transformer.errors import InputError
from mini_transformer.storage.files import slug
from mini_transformer.storage.folder import RunFolder
from mini_transformer.storage.identity import decisive, study_name


def corpus_of_stored_runs(config: Config, stored: Iterable[RunFolder]) -> Corpus | None:
    """The reading of the text, today's or an earlier one, which gives the tokens of one of these runs."""
    unset = [key for key in EARLIER_READINGS if getattr(config.data, key) is None]
    if config.data.read_as_format_1 is False:  # today's reading was asked for
        unset = []
    fingerprints, readings = set(), dict[tuple[str, ...], None]()
    for folder in stored:
        with suppress(InputError):
            if earlier := tuple(key for key in unset if getattr(folder.config.data, key)):
                fingerprints.add(folder.identity.data)
                readings |= {(): None, earlier: None}
    for keys in readings:
        try:
            corpus = prepare(changed(config, {f"data.{key}": True for key in keys}))
        except InputError:
            continue
        if corpus.meta["fingerprint"] in fingerprints:
            if keys:
                warn(
                    "This text is now read differently, but stored runs go on with the tokens that they had. "
                    f"To start afresh on the new reading, add data.{keys[0]}=false."
                )
            return corpus
    return None


def unfinished_runs(config: Config, namesakes: list[RunFolder]) -> list[RunFolder]:
    """Those that `config` may go on from, before its text has been read."""
    found = []
    for folder in namesakes:
        with suppress(InputError):
            inherited = {key: decisive(folder.config)[key] for key in ("precision", "train.eval_by_context")}
            if config.run_dir or (not folder.ended and decisive(folder.config) == decisive(config) | inherited):
                found.append(folder)
    return found


def runs_of_studies(given: str | None, name: str, shared: Config) -> list[RunFolder]:
    """A run of each stored study that this one may be, before its text has been read."""
    folders = [Path(given).expanduser()] if given else Path("studies").glob(f"{slug(name)}-*")
    runs = []
    for folder in folders:
        for path in itertools.islice(folder.glob("runs/*/config.yaml"), 1):
            run = RunFolder(path.parent)
            with suppress(InputError):
                if given or folder.name == study_name(name, shared, run.identity.data):
                    runs.append(run)
    return runs
