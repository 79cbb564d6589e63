"""Earlier releases read or split some texts differently. A run that one began goes on with the tokens that it had."""

from collections.abc import Iterable
from contextlib import suppress

from mini_transformer.config.checks import changed
from mini_transformer.config.schema import Config
from mini_transformer.console import warn
from mini_transformer.data.cache import EARLIER_READINGS, Corpus, prepare
from mini_transformer.errors import InputError
from mini_transformer.storage.folder import RunFolder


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
