"""Which files in a report's folder are the report's own, so that no file of the user's is replaced."""

import hashlib
import itertools
from pathlib import Path

from mini_transformer.errors import InputError
from mini_transformer.formats import FORMAT, read_json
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
    has_our_page = (
        "report.html" in present and b"mini-transformer report</title>" in (folder / "report.html").read_bytes()
    )
    return {name: [] for name in present} if has_our_page or (folder / "study.json").exists() else {}


def move_report_aside(folder: Path) -> Path:
    """Moves the report to a new folder under earlier/, and returns that."""
    aside = next(path for number in itertools.count(1) if not (path := folder / "earlier" / str(number)).exists())
    with writing(aside):
        aside.mkdir(parents=True)
        for name in written(folder):
            (aside / name).parent.mkdir(exist_ok=True)
            (folder / name).rename(aside / name)
    return aside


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


def replace_report(folder: Path, files: dict[str, bytes]) -> Path | None:
    """Writes a report. If anything of the last one would be lost, returns where that has been moved."""
    own = written(folder)

    def would_be_lost(name: str) -> bool:
        content = (folder / name).read_bytes()
        if name in files and name.endswith((".html", ".pdf", ".png")):  # these hold dates, and draw the tables' figures
            return _checksum(content) not in own[name]  # it was edited
        return content != files.get(name)

    aside = move_report_aside(folder) if any(map(would_be_lost, own)) else None
    _write_manifest(folder, {name: [_checksum(content)] for name, content in files.items()})
    for name, content in files.items():
        with writing(folder):
            (folder / name).parent.mkdir(exist_ok=True)
        write_atomic(folder / name, content)
    return aside
