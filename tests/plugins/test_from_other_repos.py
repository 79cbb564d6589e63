"""Habits of FFNs that were written for another trainer."""

from pathlib import Path

import pytest
import torch
from torch import nn

from helpers import run
from mini_transformer import GPT, InputError, PlainFFN, load_run, register_ffn

HALF = """import torch
from torch import nn
from mini_transformer import register_ffn
@register_ffn("half")
class Half(nn.Module):
    def __init__(self, d_model, hidden):
        super().__init__()
        self.up, self.down = (nn.Linear(*size, dtype=torch.bfloat16) for size in [(d_model, hidden), (hidden, d_model)])
        self.slope = nn.Parameter(torch.tensor([1.5], dtype=torch.bfloat16))
    def forward(self, x):
        return self.down(torch.sigmoid(self.slope * self.up(x)))
"""


def test_weights_in_half_precision_learn_and_a_damaged_file_is_not_blamed_on_the_code(make):
    Path("half.py").write_text(HALF)
    config = make("ffn=half", "ffn.module=half.py", "optim.lr=0.001", "train.steps=4")
    folder = run(config)
    assert 0 < abs(load_run(folder.path).model.blocks[0].ffn.slope.item() - 1.5) < 2**-7  # less than bf16 can hold
    weights = folder.path / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:5000])
    with pytest.raises(InputError, match="model.safetensors is damaged"):
        _ = load_run(folder.path).model


@pytest.mark.parametrize("kept", ["term", "in a dict", "detached", "used"])
def test_a_stored_loss_that_nothing_collects_is_refused(make, kept):
    @register_ffn("stores")
    class Stores(PlainFFN):
        def activation(self, x):
            term = x.square().mean() if kept != "used" else self.up.weight.square().mean()
            self.aux = {"in a dict": {"balance": term}, "detached": term.detach()}.get(kept, term)
            return x.relu() * (1 + term if kept == "used" else 1)

    config = make("ffn=stores", "train.steps=1")
    if kept in ("detached", "used"):
        assert run(config).status == "finished"
    else:
        with pytest.raises(InputError, match=r"(?s)stores `aux`.*def penalty"):
            run(config)


def test_a_second_argument_that_is_the_outputs_width_is_refused(make):
    @register_ffn("block")
    class Block(nn.Sequential):
        def __init__(self, size, size_out=None):
            super().__init__(nn.Linear(size, 4 * size), nn.ReLU(), nn.Linear(4 * size, size_out or size))

    with pytest.raises(InputError, match=r"return Block\(\.\.\.\)"), torch.device("meta"):
        GPT(make("ffn=block"), 257)
