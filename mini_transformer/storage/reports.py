"""Which files in a report's folder are the report's own, so that no file of the user's is replaced."""

import hashlib
import itertools
from pathlib import Path

from mini_transformer.errors import InputError
from mini_transformer.migrate.records import FORMAT, has_unlisted_report, read_json
from mini_transformer.storage.files import to_json, write_atomic, writing

MANIFEST = ".report.json"
TABLES = ("report.html", "table.md", "table.tex", "results.csv", "runs.csv", "ladder.csv", "ladder.md", "ladder.tex")
FIGURE_NAMES = (
    *("forest", "loss_tokens", "loss_flops", "loss_time", "loss_lr", "paired_curves", "parameter_share", "loss_share"),
    *(
        "probes",
        "gap_by_cell",
        "ladder_loss",
        "ladder_multiplier",
        "checks",
        "activations",
        "gap_by_token",
        "loss_option",
    ),
)
REPORT_FILES = (
    *TABLES,
    *(f"{name}.{kind}" for name in ("scores", "pairs", "checks", "learned") for kind in ("csv", "md", "tex")),
    *(f"figures/{name}.{kind}" for name in FIGURE_NAMES for kind in ("png", "pdf")),
)


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def written(folder: Path) -> dict[str, list[str]]:
    """The report's files that are there, with the checksums that they may have."""
    present = [name for name in REPORT_FILES if (folder / name).is_file()]
    if (folder / MANIFEST).exists():
        return {name: sums for name, sums in read_json(folder / MANIFEST)["files"].items() if name in present}
    return {name: [] for name in present} if has_unlisted_report(folder) else {}


def _write_manifest(folder: Path, files: dict[str, list[str]]) -> None:
    write_atomic(folder / MANIFEST, to_json({"format": FORMAT, "files": files}, 1))


def claim_report(folder: Path, key: str) -> None:
    """`key` is how the user chose the folder."""
    own = written(folder)
    if foreign := [name for name in REPORT_FILES if name not in own and (folder / name).exists()]:
        raise InputError(
            f"{folder / foreign[0]} is not from a report, and would be replaced. Move it, or choose another {key}."
        )
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    _write_manifest(folder, own)


def new_earlier_folder(folder: Path) -> Path:
    aside = next(path for number in itertools.count(1) if not (path := folder / "earlier" / str(number)).exists())
    with writing(aside):
        aside.mkdir(parents=True)
    return aside


def replace_report(folder: Path, files: dict[str, bytes]) -> Path | None:
    """Returns where it has kept the files that may have been edited since they were written, if there are any."""
    own, sums = written(folder), {name: [_checksum(content)] for name, content in files.items()}
    edited = [name for name in own if _checksum((folder / name).read_bytes()) not in own[name] + sums.get(name, [])]
    aside = new_earlier_folder(folder) if edited else None
    with writing(folder):
        if aside:
            for name in edited:
                (folder / name).rename(aside / Path(name).name)
        # Either checksum will do, should this be cut short.
        _write_manifest(folder, {name: own.get(name, []) + sums.get(name, []) for name in own | sums})
        if any(name.startswith("figures/") for name in files):
            (folder / "figures").mkdir(exist_ok=True)
        for name in own.keys() - files.keys():
            (folder / name).unlink(missing_ok=True)
    for name, content in files.items():
        write_atomic(folder / name, content)
    _write_manifest(folder, sums)
    return aside
