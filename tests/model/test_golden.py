"""A stored run of a built-in is reused for as long as its declared revision stands, so the maths must stand too."""

import json
from pathlib import Path

import pytest

from helpers import ROOT
from mini_transformer import load_config, train
from mini_transformer.variants.registry import VARIANTS
from mini_transformer.variants.revisions import REVISIONS

GOLDEN = json.loads(Path(__file__).with_name("golden_losses.json").read_text())
SETTINGS = [
    *("model.d_model=16", "model.n_layers=2", "model.n_heads=2", "model.context=8", "tokenizer=char", "device=cpu"),
    *("precision=fp32", "train.steps=10", "train.batch_size=4", "train.eval_tokens=64"),
    f"data.path={ROOT / 'tests' / 'stored' / 'format-1' / 'text.txt'}",
]
RECIPES = "arch=modern optim=muon", "arch=gpt2 optim=adamw optim.weight_decay=0.1"


@pytest.mark.parametrize("name", list(VARIANTS))
def test_the_loss_is_that_of_the_declared_revision(name):
    """If a change to the maths is meant, raise the revision in variants/revisions.py, and record both here."""
    losses = [train(load_config([*SETTINGS, f"ffn={name}", *r.split()]), plots=False).test_loss for r in RECIPES]
    assert REVISIONS.get(name, 1) + REVISIONS.get("training", 1) - 1 == GOLDEN[name]["revision"]
    assert losses == pytest.approx(GOLDEN[name]["losses"], abs=5e-5)
