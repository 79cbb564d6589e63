import ast
import re
import runpy
import subprocess
import sys
import zipfile
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

from helpers import ROOT
from mini_transformer.config.schema import Config, schema_defaults
from mini_transformer.study.spec import StudyConfig

PACKAGE = ROOT / "mini_transformer"
LAYERS = [  # a part imports only from those above it
    ["errors"],
    ["source", "console", "formats"],
    ["__init__", "model", "config"],
    ["isolation", "storage"],
    ["plugins", "data"],
    ["fairness"],
    ["monitor"],
    ["training"],
    ["run"],
    ["stats"],  # the ablation layer starts here
    ["study"],
    ["report"],
    ["tools", "api"],
    ["cli"],
    ["__main__"],
]


def imports(path):
    """All that the file imports, inside functions and for type checking too. `from a import b` gives a and a.b."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (node.module, *(f"{node.module}.{alias.name}" for alias in node.names))


def import_graph(package):
    def name(path):
        return ".".join(path.relative_to(package.parent).with_suffix("").parts).removesuffix(".__init__")

    files = {name(path): path for path in package.rglob("*.py")}
    return {module: set(imports(path)) & set(files) - {module} for module, path in files.items()}


def test_no_files_import_one_another_in_a_cycle():
    assert "mini_transformer.cli" in TopologicalSorter(import_graph(PACKAGE)).static_order()


def test_imports_run_one_way():
    level = {name: i for i, names in enumerate(LAYERS) for name in names}
    for module, imported in import_graph(PACKAGE).items():
        own = [*module.split("."), "__init__"][1]
        for part in {[*name.split("."), "__init__"][1] for name in imported} - {own}:
            assert level[part] < level[own], f"{module} imports {part}"


def test_no_import_hides_in_a_string():
    """The graph above would miss one. The package's own names are the exception, and they import nothing."""
    hidden = [
        path.name for path in PACKAGE.rglob("*.py") if re.search(r'import_module\(f?"(mini_|\{)', path.read_text())
    ]
    assert hidden == ["__init__.py"]


def test_train_loads_nothing_of_the_ablation_layer(tiny):
    code = f"import sys, mini_transformer.cli as cli; assert cli.main({['train', *tiny, 'train.steps=1']}) == 0; "
    code += "print(*(name for name in sys.modules if name.startswith('mini_transformer.')))"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()[-1].split()
    parts = {name.split(".")[1] for name in loaded}
    assert "training" in parts and not parts & {"stats", "study", "report", "tools", "api"}


def test_only_one_file_knows_how_the_formats_differ():
    """The others write today's number, refuse a later one, and read records that have been upgraded."""
    mention = re.compile(r"(?i)format[ _]?[1-4]\b|format.?]? *[<>=]=? *\d")
    assert {path.name for path in PACKAGE.rglob("*.py") if mention.search(path.read_text())} == {"formats.py"}
    taken = {
        name for path in PACKAGE.rglob("*.py") for name in imports(path) if name.startswith("mini_transformer.formats.")
    }
    allowed = {
        "FORMAT",
        "read_json",
        "upgrade",
        "damaged",
        "require_known_format",
        "REMOVED_KEYS",
        "REMOVED_STUDY_KEYS",
    }
    assert {name.rpartition(".")[2] for name in taken} <= allowed


def test_the_model_loads_nothing_else_of_the_package():
    code = """
import sys, mini_transformer.model.gpt
print(*(name for name in sys.modules if name.startswith("mini_transformer.")))
"""
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {name.split(".")[1] for name in loaded} - {"errors", "source"} == {"model"}


@pytest.mark.parametrize(
    ("library", "homes"),
    [
        ("datasets", {"sources.py"}),
        ("hydra", {"compose.py", "app.py"}),
        ("wandb", {"tracking.py"}),
        ("transformers", set()),
    ],
)
def test_a_library_has_one_home(library, homes):
    assert {p.name for p in PACKAGE.rglob("*.py") if library in {m.split(".")[0] for m in imports(p)}} == homes


@pytest.mark.parametrize("part", ["storage", "stats"])
def test_stored_runs_are_read_and_judged_without_torch_or_hydra(part):
    modules = ", ".join(f"mini_transformer.{part}.{path.stem}" for path in (PACKAGE / part).glob("[a-z]*.py"))
    code = f"import sys, {modules}; print(sorted({{'torch', 'hydra'}} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


def test_the_docs_name_every_key_and_link_to_real_files():
    pages = {path: path.read_text() for path in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]}
    keys = [*schema_defaults(Config), *(f"study.{key}" for key in schema_defaults(StudyConfig))]
    assert [key for key in keys if not any(f"`{key}`" in text for text in pages.values())] == []
    for path, text in (pages | {ROOT / "CHANGELOG.md": (ROOT / "CHANGELOG.md").read_text()}).items():
        for file, anchor in re.findall(r"]\(([^):#]*)#?([^):]*)\)", text):
            target = path.parent / file if file else path
            assert target.exists() and (not anchor or anchor in anchors(target)), f"{path.name}: {file}#{anchor}"


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_code_that_a_page_quotes_is_in_its_example_file():
    quoted = [
        found
        for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
        for found in re.findall(r"(?s)examples/(\w+\.py)\)[^`]*?\n\n```python\n(.*?)```", page.read_text())
    ]
    assert len(quoted) > 4
    for name, code in quoted:
        assert set(code.splitlines()) <= set((ROOT / "docs" / "examples" / name).read_text().splitlines()), name


def test_the_wheel_holds_the_configs_and_the_page():
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", Path.cwd()], cwd=ROOT, check=True)
    zipfile.ZipFile(next(Path().glob("*.whl"))).extractall()
    assert Path("mini_transformer/report/page.html").exists()
    code = "from mini_transformer.config.compose import *; load_config(['model=small']); print(CONFIGS)"
    assert Path(subprocess.check_output([sys.executable, "-c", code], text=True).strip()).is_relative_to(Path.cwd())


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ("--rounds=1 --no-compile", "(?s)transformers, fp32, eager.*ours, fp32, eager.*swiglu"),
        ("--to-loss train.steps=4", r"transformers, LR \S+ +\d\.\d+ +4 .*\ndefault recipe +\d\.\d+"),
        pytest.param(
            "--commands a b --only=params,compare --rounds=1", r"compare, 300 logs +\d", marks=pytest.mark.slow
        ),
    ],
)
def test_the_benchmark_runs(tiny, monkeypatch, capsys, options, said):
    monkeypatch.setattr(sys, "argv", ["benchmark.py", *tiny, "model.n_layers=1", *options.split()])
    monkeypatch.syspath_prepend(ROOT / "scripts")
    runpy.run_path(str(ROOT / "scripts" / "benchmark.py"), run_name="__main__")
    assert re.search(said, capsys.readouterr().out)
