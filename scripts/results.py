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
from result_figures import FIGURES
from result_tables import TABLES, Studies

from mini_transformer.report import tables
from mini_transformer.report.arms import Trial
from mini_transformer.report.canvas import STYLE
from mini_transformer.report.load import Comparison, load_study

DOCS = Path(__file__).resolve().parents[1] / "docs"
STUDIES = "public_ffns", "one_hour", "larger", "headline", "ratios", "optimisers", "stability"


def store(folder: Path, docs: Path) -> None:
    study = load_study(folder)
    if study.name not in STUDIES:
        sys.exit(f"The results page has no study named {study.name}. It has {', '.join(STUDIES)}.")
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


def remake(studies: Studies, docs: Path) -> None:
    for name, study in studies.items():
        (docs / "results" / name / "runs.csv").write_text(tables.to_csv(study.runs))
    for name, draw in FIGURES.items():
        if figure := draw(studies):
            figure.savefig(docs / "results" / name / "figure.png", dpi=130)

    def with_table(place: re.Match[str]) -> str:
        return f"<!-- {place[1]} -->\n\n{tables.to_markdown(TABLES[place[1]](studies), [])}\n<!-- end -->"

    page = docs / "results.md"
    page.write_text(re.sub(r"(?s)<!-- (\w+) -->.*?<!-- end -->", with_table, page.read_text("utf-8")), "utf-8")


def main(folders: list[str], docs: Path = DOCS) -> None:
    for folder in folders:
        store(Path(folder), docs)
    with tempfile.TemporaryDirectory() as scratch, matplotlib.rc_context(STYLE):
        remake({name: unpack(docs / "results" / name / "runs.json.gz", Path(scratch, name)) for name in STUDIES}, docs)


if __name__ == "__main__":
    main(sys.argv[1:])
