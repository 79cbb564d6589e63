"""Asking the Hugging Face Hub, and saying why it did not answer."""

import re
from pathlib import Path

from mini_transformer.console import warn
from mini_transformer.errors import InputError, first_line


def why_not(error: BaseException) -> str:
    """The client wraps the Hub's answer in errors of its own."""
    cause: BaseException | None = error
    while cause:
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if status in (401, 403):
            return (
                f"the Hub refused access ({status}). Check the id. If it is private or gated, "
                "accept its terms and run `hf auth login`"
            )
        if status == 404:
            return "the Hub has no such id, revision or file (404)"
        cause = cause.__cause__
    return f"the Hub is out of reach ({first_line(error)})"


def dataset_commit(name: str, revision: str | None, note: Path) -> str:
    """`note` holds the commit whose tokens are cached, if there is one, for when the Hub does not answer."""
    from huggingface_hub import HfApi

    if revision and re.fullmatch("[0-9a-f]{40}", revision):
        return revision
    try:
        return str(HfApi().dataset_info(name, revision=revision, timeout=10).sha)
    except Exception as error:
        if not note.exists():
            raise InputError(
                f"Cannot read the dataset {name}: {why_not(error)}. A Hub dataset needs the network once: "
                "run `prepare` with the same data.cache_dir where there is one, or use data.path."
            ) from None
        warn(f"{name} stays at the revision last prepared, since {why_not(error)}.")
        return note.read_text()
