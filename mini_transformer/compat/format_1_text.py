"""Format 1 read some folders and files differently. A run that it began goes on with the tokens that it had."""

from collections.abc import Iterable
from contextlib import suppress

from mini_transformer.config.checks import changed
from mini_transformer.config.schema import Config
from mini_transformer.console import warn
from mini_transformer.data.cache import Corpus, prepare
from mini_transformer.errors import InputError
from mini_transformer.storage.folder import RunFolder


def corpus_of_format_1_runs(config: Config, stored: Iterable[RunFolder]) -> Corpus | None:
    """The reading of the text, today's or that format's, which gives the tokens of one of these runs."""
    fingerprints = set()
    for folder in stored:
        with suppress(InputError):
            if folder.config.data.read_as_format_1:
                fingerprints.add(folder.identity.data)
    if not fingerprints:
        return None
    for as_format_1 in False, True:
        try:
            corpus = prepare(changed(config, {"data.read_as_format_1": as_format_1}))
        except InputError:
            continue
        if corpus.meta["fingerprint"] in fingerprints:
            if as_format_1:
                warn(
                    "This text is now read differently, but stored runs go on with the tokens that they had. "
                    "To start afresh on the new reading, add data.read_as_format_1=false."
                )
            return corpus
    return None
