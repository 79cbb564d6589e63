import ast
import re
import runpy
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from helpers import ROOT
from mini_transformer.config.schema import Config
from mini_transformer.config.typed import schema_defaults
from mini_transformer.study.spec import StudyConfig

PACKAGE = ROOT / "mini_transformer"
LAYERS = [
    *(
        ["__init__", "errors", "console"],
        ["config", "reading"],
        ["storage"],
        ["model", "data", "diagnostics", "analysis"],
    ),
    *(["training"], ["study", "sample", "export"], ["report"], ["api"], ["cli"], ["__main__"]),
]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            yield from [node.module] if isinstance(node, ast.ImportFrom) else (name.name for name in node.names)


def test_imports_run_one_way():
    level = {name: i for i, names in enumerate(LAYERS) for name in names}
    for path in PACKAGE.rglob("*.py"):
        own = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for module in imports(path):
            package, part, *_ = [*module.split("."), "__init__"]
            assert package != "mini_transformer" or part == own or level[part] < level[own], f"{path}: {module}"


@pytest.mark.parametrize(
    ("library", "homes"),
    [
        ("datasets", {"sources.py"}),
        ("hydra", {"compose.py", "spelling.py", "app.py"}),
        ("wandb", {"tracking.py"}),
        ("transformers", set()),
    ],
)
def test_a_library_has_one_home(library, homes):
    assert {p.name for p in PACKAGE.rglob("*.py") if library in {m.split(".")[0] for m in imports(p)}} == homes


@pytest.mark.parametrize("part", ["storage", "analysis"])
def test_stored_runs_are_read_and_judged_without_torch_or_hydra(part):
    modules = ", ".join(f"mini_transformer.{part}.{path.stem}" for path in (PACKAGE / part).glob("[a-z]*.py"))
    code = f"import sys, {modules}; print(sorted({{'torch', 'hydra'}} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


def test_the_docs_name_every_key_and_link_to_real_files():
    pages = {path: path.read_text() for path in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]}
    keys = [*schema_defaults(Config), *(f"study.{key}" for key in schema_defaults(StudyConfig))]
    assert [key for key in keys if not any(f"`{key}`" in text for text in pages.values())] == []
    for path, text in pages.items():
        assert [link for link in re.findall(r"]\(([^):#]+)[)#]", text) if not (path.parent / link).exists()] == []


def test_the_wheel_holds_the_configs_and_the_page():
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", Path.cwd()], cwd=ROOT, check=True)
    zipfile.ZipFile(next(Path().glob("*.whl"))).extractall()
    assert Path("mini_transformer/report/page.html").exists()
    code = "from mini_transformer.config.compose import *; load_config(['model=small']); print(CONFIGS)"
    assert Path(subprocess.check_output([sys.executable, "-c", code], text=True).strip()).is_relative_to(Path.cwd())


def test_the_benchmark_runs(tiny, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["benchmark.py", *tiny, "model.n_layers=1", "--rounds=1", "--no-compile"])
    runpy.run_path(str(ROOT / "scripts" / "benchmark.py"), run_name="__main__")
    out = capsys.readouterr().out
    assert "transformers, fp32, eager" in out and "ours, fp32, eager" in out and "swiglu" in out
