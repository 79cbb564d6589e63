import nbformat
import pytest
from nbclient import NotebookClient

from helpers import ROOT

ONLY_THE_FIGURES_SHOWN = """
from mini_transformer.report import figures as f
f.FIGURES = f.forest, f.paired_curves, f.ladder_loss, f.ladder_multiplier
"""


def run(name, parameters=""):
    """In a real kernel. Returns what the cells printed or gave, and how many pictures they showed."""
    notebook = nbformat.read(ROOT / "notebooks" / f"{name}.ipynb", as_version=4)
    for cell in notebook.cells:
        if "parameters" in cell.metadata.get("tags", []):
            cell.source = parameters
    NotebookClient(notebook, timeout=600).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    text = "".join(output.get("text") or output.data["text/plain"] for output in outputs)
    return text, sum("image/png" in output.get("data", {}) for output in outputs)


def test_the_tour():
    text, pictures = run("ffn_tour")
    assert "FFN changed at positions [3]\nAttention changed at positions [3, 4, 5, 6, 7]" in text
    assert pictures == 2


@pytest.mark.slow
def test_from_a_class_in_a_cell_to_a_verdict_and_a_multiplier(tiny):
    settings = [*tiny, "study.seeds=2", "study.max_seeds=3", "study.lrs=0.02", "study.workers=2", "train.steps=4"]
    ladder = ["study.ladder=[16,32]", "study.tokens_per_param=0.04"]
    text, pictures = run("study", f"SETTINGS, LADDER = {settings}, {ladder}\n{ONLY_THE_FIGURES_SHOWN}")
    assert "'variant': 'mishglu'" in text and "'verdict': " in text
    assert "mishglu is worth" in text
    assert pictures == 4
