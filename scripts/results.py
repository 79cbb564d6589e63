"""Remakes the tables and figures of docs/results.md from the runs that are stored in docs/results/.

python scripts/results.py [STUDY_FOLDER...]

A study's folder, if given, is first stored in place of the study of that name.
"""

import gzip
import json
import re
import sys
import tempfile
from pathlib import Path

import matplotlib

from mini_transformer.analysis.comparison import Comparison, load_study
from mini_transformer.report import cell_figures, figures, prose, tables
from mini_transformer.report.canvas import STYLE

DOCS = Path(__file__).resolve().parents[1] / "docs"
FIGURES = {
    "headline": cell_figures.ladder_multiplier,
    "shazeer2020": figures.forest,
    "ratios": cell_figures.ladder_multiplier,
    "optimisers": cell_figures.gap_by_cell,
}
LEFT_OUT = ("Parameters", "FLOPs/token", "p", "In time")


def store(folder: Path, docs: Path) -> None:
    """Keeps what a verdict is made from: no weights, and of each log only the first row, for LR sensitivity."""
    study = load_study(folder)
    if study.name not in FIGURES:
        sys.exit(f"The results page has no study named {study.name}. It has {', '.join(FIGURES)}.")
    files = {"study.json": (folder / "study.json").read_text()}
    for trial in study.trials:
        for name in "run.json", "config.yaml", "result.json":
            files[f"{trial.run_dir}/{name}"] = (trial.folder.path / name).read_text()
        files[f"{trial.run_dir}/metrics.jsonl"] = json.dumps(trial.metrics[0]) + "\n"
    (docs / "results" / study.name).mkdir(parents=True, exist_ok=True)
    (docs / "results" / study.name / "runs.json.gz").write_bytes(gzip.compress(json.dumps(files).encode(), mtime=0))


def unpack(archive: Path, folder: Path) -> Comparison:
    for name, text in json.loads(gzip.decompress(archive.read_bytes())).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    study = load_study(folder)
    for trial in study.trials:
        trial.metrics = trial.folder.metrics  # which would otherwise be refused as cut short
    return study


def table(study: Comparison) -> str:
    header, rows = tables.ladder_table(study.ladder) if study.ladder else tables.main_table(study)
    kept = [i for i, name in enumerate(header) if name not in LEFT_OUT]
    return tables.to_markdown(([header[i] for i in kept], [[row[i] for i in kept] for row in rows]), [])


def remake(study: Comparison, docs: Path) -> None:
    folder, page = docs / "results" / study.name, docs / "results.md"
    (folder / "runs.csv").write_text(tables.to_csv(study.runs))
    with matplotlib.rc_context(STYLE):
        if figure := FIGURES[study.name](study):
            figure.savefig(folder / "figure.png", dpi=130)
    place = re.compile(rf"(<!-- {study.name} -->\n).*?(?=<!-- end -->)", re.DOTALL)
    page.write_text(place.sub(lambda found: f"{found[1]}\n{table(study)}\n", page.read_text("utf-8")), "utf-8")
    findings = prose.ladder_findings(study.ladder) if study.ladder else prose.findings(study)
    print(f"{study.name}: {prose.headline(study)}", *findings, *study.cautions, sep="\n  ")


def main(folders: list[str], docs: Path = DOCS) -> None:
    for folder in folders:
        store(Path(folder), docs)
    for archive in sorted(docs.glob("results/*/runs.json.gz")):
        with tempfile.TemporaryDirectory() as scratch:
            remake(unpack(archive, Path(scratch)), docs)


if __name__ == "__main__":
    main(sys.argv[1:])
