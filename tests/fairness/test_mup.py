import numpy as np
import pytest
import torch

from helpers import WRITTEN, record, run, tokens
from mini_transformer import GPT
from mini_transformer.training.optim import Optimizer


def sizes_after_training(config):
    """Mean |activation| of each branch's output, of the stream and of the logits, after ten steps."""
    model, x, sizes = GPT(config, 257), tokens(8, 17), {}
    optimizer = Optimizer(model, config.optim, torch.float32)
    for _ in range(10):
        model.zero_grad()
        model(x[:, :-1], x[:, 1:])[0].mean().backward()
        optimizer.step(torch.tensor(0.003), torch.tensor(0.0))
    for name, part in ("attention", model.blocks[1].attention), ("ffn", model.blocks[1].ffn), ("logits", model):
        part.register_forward_hook(lambda _, given, made, name=name: sizes.update({name: made.abs().mean().item()}))
    model(x[:, :-1])
    return np.array(list(sizes.values()))


def growth(make, *settings):
    narrow, wide = (
        sizes_after_training(make(*settings, f"model.d_model={width}", f"model.n_heads={width // 16}"))
        for width in (32, 256)
    )
    return wide / narrow


@pytest.mark.parametrize(
    "settings",
    [
        "optim=adamw",
        "optim=muon ffn=right",
        *(
            pytest.param(more, marks=pytest.mark.slow)
            for more in ("optim=adamw arch=gpt2", "arch.local_mixing=true", "arch.init=local")
        ),
    ],
)
def test_the_coordinate_check_is_flat_with_mup_and_not_without(make, settings):
    with_mup, without = (growth(make, WRITTEN, *settings.split(), f"arch.base_width={base}") for base in (32, "null"))
    assert with_mup.max() < 1.3 and with_mup.min() > 0.45 and without.max() > 2


@pytest.mark.parametrize("optim", ["muon", "adamw"])
def test_at_the_base_width_it_changes_nothing(make, optim):
    plain, mup = (run(make(f"optim={optim}", "ffn=swiglu", f"arch.base_width={base}")) for base in ("null", 32))
    assert plain.path != mup.path and record(plain.path) == record(mup.path)
