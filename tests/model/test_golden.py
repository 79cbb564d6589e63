"""The built-ins give the losses that they gave when they were released."""

import json
from pathlib import Path

import pytest

from helpers import ROOT
from mini_transformer import load_config, train
from mini_transformer.plugins.registry import BUILT_IN_FFNS

GOLDEN = json.loads(Path(__file__).with_name("golden_losses.json").read_text())
SETTINGS = [
    *("model.d_model=16", "model.n_layers=2", "model.n_heads=2", "model.context=8", "tokenizer=char", "device=cpu"),
    *("precision=fp32", "train.steps=10", "train.batch_size=4", "train.eval_tokens=64"),
    f"data.path={ROOT / 'tests' / 'stored' / 'format-1' / 'text.txt'}",
]
RECIPES = "arch=modern optim=muon", "arch=gpt2 optim=adamw optim.weight_decay=0.1"


@pytest.mark.parametrize("name", list(BUILT_IN_FFNS))
def test_the_loss_is_as_released(name):
    losses = [train(load_config([*SETTINGS, f"ffn={name}", *r.split()]), plots=False).test_loss for r in RECIPES]
    assert losses == pytest.approx(GOLDEN[name], abs=5e-5)
