"""Optimisers of the kinds that are published. The reference is a plain loop that uses each as its authors say."""

from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from helpers import record, run, stop_at, tokens
from mini_transformer import GPT, InputError, load_run, register_ffn, register_optimizer
from mini_transformer.config.compose import parse
from mini_transformer.data.batches import training_batch
from mini_transformer.data.cache import prepare
from mini_transformer.report.methods import methods
from mini_transformer.study.spec import load_study_spec
from mini_transformer.training.optim import Optimizer

PLAIN = "optim.schedule=constant", "optim.warmup=0", "optim.clip=0", "arch=gpt2", "train.steps=6", "model.n_layers=1"


class Signs(torch.optim.Optimizer):
    """It keeps a count in `state` under a name, and waits for some steps. `lr` is not its second argument."""

    def __init__(self, parameters, size=1.0, lr=1.0, wait=0):
        super().__init__(parameters, {"lr": lr, "size": size, "wait": wait})

    def step(self):
        self.state["count"] = count = self.state.get("count", 0) + 1
        for group in self.param_groups:
            for weight in group["params"]:
                mean = self.state[weight].setdefault("mean", torch.zeros_like(weight)).lerp_(weight.grad, 0.1)
                weight.data -= mean.sign() * group["lr"] * group["size"] * (count > group["wait"]) / count**0.1


class Lookahead(torch.optim.Optimizer):
    def __init__(self, inner):
        self.inner, self.calls = inner, 0
        self.param_groups, self.fast_state, self.state = inner.param_groups, inner.state, defaultdict(dict)

    def step(self):
        self.inner.step()
        self.calls += 1
        for weight in self.param_groups[0]["params"] if self.calls % 2 else []:
            weight.data = self.state[weight].setdefault("slow", weight.data.clone()).lerp_(weight.data, 0.5).clone()


class Several:
    def __init__(self, parameters, lr):
        self.parts = [Signs([weight], lr=lr) for weight in parameters]
        self.param_groups = [part.param_groups[0] for part in self.parts]

    def step(self):
        for part in self.parts:
            part.step()


class ScheduleFree(torch.optim.Optimizer):
    """Schedule-free SGD (Defazio et al., 2024). It trains at y, between z and their average x."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr, "k": 0, "training": False})

    def _switch(self, training, weight_of_z):
        (group,) = self.param_groups
        assert group["training"] != training
        group["training"] = training
        for weight, state in self.state.items():
            weight.data.lerp_(state["z"], weight_of_z)

    def train(self):
        self._switch(True, 0.1)

    def eval(self):
        self._switch(False, 1 - 1 / 0.9)

    def step(self):
        (group,) = self.param_groups
        assert group["training"]
        group["k"] += 1
        for y in group["params"]:
            z, share = self.state[y].setdefault("z", y.data.clone()), 1 / group["k"]
            y.data.lerp_(z, share).add_(y.grad, alpha=group["lr"] * (0.9 * (1 - share) - 1))
            z.sub_(y.grad, alpha=group["lr"])


class Rows(torch.optim.SGD):
    def step(self):
        for weight in self.param_groups[0]["params"]:
            rows, _ = weight.shape
            weight.data = weight.data - self.param_groups[0]["lr"] * F.normalize(weight.grad.view(rows, -1))


BUILDERS = {
    "late": lambda parameters, lr: Signs(parameters, lr=lr, wait=4),
    "wraps_ours": lambda parameters, lr: Lookahead(Signs(parameters, lr=lr)),
    "wraps_torchs": lambda parameters, lr: Lookahead(Lookahead(torch.optim.Adam(parameters, lr))),
    "several": Several,
    "schedule_free": ScheduleFree,
}


@pytest.fixture(autouse=True)
def registered():
    for name, builder in (BUILDERS | {"signs": Signs, "rows": Rows, "torch_muon": torch.optim.Muon}).items():
        register_optimizer(name)(builder)
    register_optimizer("only_rows", only="matrices")(Rows)


def plain_loop(config, steps):
    model, text = GPT(config, 257), prepare(config).tokens("train")
    optimizer = BUILDERS[config.optim.name](list(model.parameters()), config.optim.lr)
    getattr(optimizer, "train", int)()
    for step in range(1, steps + 1):
        batch = torch.from_numpy(training_batch(text, config, step))
        model.zero_grad()
        model(batch[:, :-1], batch[:, 1:])[0].mean().backward()
        optimizer.step()
    getattr(optimizer, "eval", int)()
    return model


@pytest.mark.parametrize("name", BUILDERS)
def test_a_stopped_run_gives_the_weights_of_a_plain_loop(make, name, capsys):
    config = make(*PLAIN, f"optim.name={name}", "optim.lr=0.03125", "train.eval_every=2", "run_dir=r")
    stop_at(config, 3)
    torch.testing.assert_close(load_run("r").model.tensors(), plain_loop(config, 3).tensors(), atol=0, rtol=0)
    stored, expected = load_run(run(config).path), plain_loop(config, 6)
    assert "Resuming from step 3" in capsys.readouterr().out
    torch.testing.assert_close(stored.model.tensors(), expected.tensors(), atol=0, rtol=0)
    losses = [stored.evaluate(expected, split) for split in ("val", "test")]
    assert [stored.result.val_loss, stored.result.test_loss] == pytest.approx(losses, abs=1e-6)


def test_an_inner_optimiser_that_is_out_of_reach_is_not_lost_in_silence(make, capsys):
    @register_optimizer("hidden")
    class Hidden:
        def __init__(self, parameters, lr):
            self.kept = SimpleNamespace(inner=Signs(parameters, lr=lr))
            self.param_groups = self.kept.inner.param_groups

        def step(self):
            self.kept.inner.step()

    stop_at(config := make(*PLAIN, "optim.name=hidden", "run_dir=r"), 3)
    assert "cannot be saved" in " ".join(capsys.readouterr().out.split())
    assert record(run(config).path) == record(run(make(*PLAIN, "optim.name=hidden")).path)


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        (
            "optim.name=signs optim.options.size=0.002 optim.lr=1 optim.weight_decay=0.1",
            "own step size.*weight_decay=0",
        ),
        ("optim.name=schedule_free optim.weight_decay=0.1", "copy of the weights.*weight_decay=0"),
        ("optim.name=rows", 'cannot take a step.*only="matrices"'),
        ("optim.name=torch_muon", 'Cannot build.*only="matrices"'),
        ("optim.name=signs optim.options.waits=1", "Did you mean 'wait'"),
        ("optim.options.wait=1", "optim.name=muon has no options"),
    ],
)
def test_refusals(make, settings, said):
    with pytest.raises(InputError, match=said):
        run(make(*settings.split()))


class Fused(nn.Module):
    """A SwiGLU whose gate and up are one matrix. Both of its weights lie as (in, out)."""

    def __init__(self, d_model, hidden):
        super().__init__()
        self.both, self.down = (
            nn.Parameter(torch.randn(d_model, 2 * hidden)),
            nn.Parameter(torch.randn(hidden, d_model)),
        )

    def forward(self, x):
        gate, up = (x @ self.both).chunk(2, -1)
        return (F.silu(gate) * up) @ self.down


def test_only_matrices_takes_muons_place(make):
    register_ffn("fused")(Fused)
    models = [GPT(make("ffn=fused", f"optim.name={name}"), 257) for name in ("only_rows", "muon")]
    start, text = {name: weight.clone() for name, weight in models[0].tensors().items()}, tokens(4, 17)
    for model in models:
        model(text[:, :-1], text[:, 1:])[0].mean().backward()
        Optimizer(model, model.config.optim, torch.float32).step(torch.tensor(0.01), torch.tensor(0.0))
    for name, weight in models[0].named_parameters():
        expected = models[1].get_parameter(name)  # AdamW's
        if models[1].roles[name].optimizer == "muon":
            expected = start[name] - 0.01 * F.normalize(weight.grad, dim=0 if ".ffn." in name else 1)
        torch.testing.assert_close(weight, expected)


def test_options_go_to_the_arms_that_take_them_and_into_the_methods(study):
    Path("s.yaml").write_text("variants: {signs: {optim.name: signs}, rows: {optim.name: only_rows}, gelu: }")
    arms = load_study_spec(parse(["study=s.yaml", "study.tune.optim.options.wait=[0,2]"])).arms
    assert [arm.config.optim.options for arm in arms] == [{"wait": 0}, {"wait": 2}, {}, {}]
    text = methods(study("study=s.yaml", "optim.options.size=0.5", "train.steps=1", "study.seeds=1"))
    assert "the optimiser signs at size=0.5" in text and "only_rows got only the blocks' matrices" in text
