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
import yaml
from result_figures import figure_of
from result_tables import TABLES, Studies

from mini_transformer.report import prose, tables
from mini_transformer.report.arms import Trial
from mini_transformer.report.canvas import STYLE
from mini_transformer.report.load import Comparison, load_study

DOCS = Path(__file__).resolve().parents[1] / "docs"


def store(folder: Path, docs: Path) -> None:
    study = load_study(folder)
    if study.name not in TABLES:
        sys.exit(f"The results page has no study named {study.name}. It has {', '.join(TABLES)}.")
    files = {"study.json": (folder / "study.json").read_text()}
    for trial in study.trials:
        files |= {f"{trial.run_dir}/{name}": text for name, text in _files_to_keep(trial).items()}
    (docs / "results" / study.name).mkdir(parents=True, exist_ok=True)
    (docs / "results" / study.name / "runs.json.gz").write_bytes(gzip.compress(json.dumps(files).encode(), mtime=0))


def _files_to_keep(trial: Trial) -> dict[str, str]:
    """What a verdict is made from. There are no weights or paths, and of the log only the first row."""
    paths = [trial.folder.path / name for name in ("run.json", "config.yaml", "result.json", "scores.json")]
    files = {path.name: path.read_text() for path in paths if path.exists()}
    config = yaml.safe_load(files["config.yaml"]) | {"run_dir": None}
    config["ffn"]["module"] = config["ffn"]["module"] and Path(config["ffn"]["module"]).name
    config["data"] |= {"cache_dir": None, "path": config["data"]["path"] and Path(config["data"]["path"]).name}
    result = json.loads(files["result.json"]) | {"run_dir": trial.run_dir, "tokens_per_second": trial.speed}
    about = json.loads(files["run.json"])
    if code := about.get("code"):
        code |= {key: {name: name for name in code[key]} for key in ("entries", "places")}
    return files | {
        "run.json": json.dumps(about),
        "config.yaml": yaml.safe_dump(config),
        "result.json": json.dumps(result),
        "metrics.jsonl": json.dumps(trial.metrics[0]) + "\n",
    }


def unpack(archive: Path, folder: Path) -> Comparison:
    for name, text in json.loads(gzip.decompress(archive.read_bytes())).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    study = load_study(folder)
    for trial in study.trials:
        trial.metrics = trial.folder.metrics  # which would otherwise be refused as cut short
        trial.speed = trial.result.tokens_per_second
    return study


def remake(name: str, studies: Studies, docs: Path) -> None:
    study, folder, page = studies[name], docs / "results" / name, docs / "results.md"
    (folder / "runs.csv").write_text(tables.to_csv(study.runs))
    if figure := figure_of(study, studies):
        figure.savefig(folder / "figure.png", dpi=130)
    table = TABLES[name](study, studies)
    place = re.compile(rf"(<!-- {name} -->\n).*?(?=<!-- end -->)", re.DOTALL)
    page.write_text(place.sub(lambda found: f"{found[1]}\n{table}\n", page.read_text("utf-8")), "utf-8")
    findings = prose.ladder_findings(study.ladder) if study.ladder else prose.findings(study)
    print(f"{name}: {prose.headline(study)}", *prose.over_all_cells(study), *findings, *study.cautions, sep="\n  ")


def main(folders: list[str], docs: Path = DOCS) -> None:
    for folder in folders:
        store(Path(folder), docs)
    with tempfile.TemporaryDirectory() as scratch, matplotlib.rc_context(STYLE):
        archives = {path.parent.name: path for path in sorted(docs.glob("results/*/runs.json.gz"))}
        studies = {name: unpack(archive, Path(scratch, name)) for name, archive in archives.items()}
        for name in studies:
            remake(name, studies, docs)


if __name__ == "__main__":
    main(sys.argv[1:])
