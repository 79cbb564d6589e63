"""Compiling, repeatability and replayed steps, as far as a CPU can show them. test_gpu.py has the rest."""

from collections import deque
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from helpers import record, run, scramble, stop_at, tokens
from mini_transformer import GPT, InputError, load_study
from mini_transformer.model.moe import MixtureOfExperts
from mini_transformer.plugins.registry import BUILT_IN_FFNS
from mini_transformer.training import device as hardware
from mini_transformer.training import graph
from mini_transformer.training.capture_check import CaptureCheck, _Recorder, check_capture
from mini_transformer.training.graph import replay_steps, why_no_graph
from mini_transformer.training.step import StepMetrics, Trainer, wrap_for_training

DENSE = [name for name in BUILT_IN_FFNS if name != "moe"]


def trainer(config):
    return Trainer(
        config, hardware.Hardware(config), np.random.default_rng(0).integers(257, size=999), GPT(config, 257)
    )


def traced(step):
    """As a CUDA graph does, this runs the recorded operations on the same tensors, and none of the Python."""
    step()
    operations = make_fx(lambda: tuple(step()))()
    return torch.no_grad()(lambda: StepMetrics(*operations()))


CASES = [f"ffn={name} optim={optim}" for name in DENSE for optim in ("muon", "adamw")]
QUICK = ["ffn=swiglu optim=muon", "ffn=xielu optim=adamw"]
EXTRAS = [
    "model.dropout=0.1 optim.weight_decay=0.1",
    "train.micro_batch_size=3 optim.skip_spikes=true optim.adaptive_clip=true",
]


@pytest.mark.parametrize(
    "settings", [*QUICK, *EXTRAS, *(pytest.param(case, marks=pytest.mark.slow) for case in CASES if case not in QUICK)]
)
def test_a_traced_step_replays_to_the_eager_weights(make, settings):
    config = make(*settings.split(), "train.steps=50", "model.n_layers=1")
    eager, replayed = trainer(config), trainer(config)
    replay_steps(replayed, traced)
    torch.testing.assert_close(replayed.tensors(), eager.tensors(), rtol=0, atol=0)  # capturing has not trained
    figures = [[one.train_step(step) for step in range(1, 51)] for one in (eager, replayed)]
    torch.testing.assert_close(*figures, rtol=0, atol=0)
    torch.testing.assert_close(replayed.tensors(), eager.tensors(), rtol=0, atol=0)


OWN = """import collections, random, types, torch
from mini_transformer import PlainFFN, register_ffn
CALLS, SCHEDULE, RECENT, COUNT = [0], types.SimpleNamespace(step=0), collections.deque(), torch.zeros(())
def counter(step=0):
    def count(*_):
        nonlocal step
        step += 1
    return count
tick = counter()
@register_ffn("own")
class Own(PlainFFN):
    calls = 0
    def activation(self, x):
        {}
        return x
"""


@pytest.mark.parametrize(
    ("line", "said"),
    [
        *((line, "branches") for line in ("x = x if x.sum() > 0 else -x", "x[x < 0].sum()", "x.tolist()")),
        *(
            (line, "state in Python")
            for line in ("self.calls += 1", "CALLS[0] += 1", "random.random()", "self.last = x")
        ),
        *((line, "state in Python") for line in ("SCHEDULE.step += 1", "RECENT.append(1)", "COUNT.add_(1)", "tick()")),
        ("x.requires_grad and x.register_hook(tick)", "state in Python"),
        ("next(vars(self).setdefault('schedule', (step for step in range(999))))", "state in Python"),
        *((f"x = x * {draw}", "on the CPU") for draw in ("torch.rand(())", "torch.randn(x.shape[-1]).to(x)")),
        ("x = x[..., torch.arange(x.shape[-1], device=x.device)] * torch.rand((), device=x.device)", None),
    ],
)
def test_which_variants_can_be_captured(make, line, said):
    Path("own.py").write_text(OWN.format(line))
    check = check_capture(GPT(make("ffn=own", "ffn.module=own.py"), 257))
    assert said in check.blocker if said else check == CaptureCheck(None, random=True)


def test_the_check_advances_no_schedule_and_follows_closures(make):
    Path("own.py").write_text(OWN.format("getattr(self, 'advance', int)()"))
    model = GPT(make("ffn=own", "ffn.module=own.py", "model.n_layers=1"), 257)
    ffn = model.blocks[0].ffn
    ffn.recent = deque()
    type(ffn).advance = lambda self: self.recent.append(1)
    assert "state in Python" in check_capture(model).blocker and not ffn.recent
    ffn.advance = lambda: setattr(ffn, "calls", ffn.calls + 1)
    assert "state in Python" in check_capture(model).blocker and ffn.calls == 0
    ffn.schedule = (step for step in range(9))
    assert "cannot be copied" in check_capture(model).blocker


STATEFUL = """import torch
from mini_transformer import PlainFFN, register_ffn
@register_ffn("own")
class Own(PlainFFN):
    def __init__(self, d_model, hidden, bias):
        super().__init__(d_model, hidden, bias)
        self.register_buffer("count", torch.zeros(()), persistent=False)
        self.scale = None
    def activation(self, x):
        if self.scale is None and self.training:  # set once, from the weights of the first step
            self.scale = 10 * self.up.weight.detach().std()
            self.register_buffer("later", torch.zeros(()), persistent=False)
        return x.relu() * (1 + self.count / 10) * (1 if self.scale is None else self.scale + self.later / 10)
    def after_step(self):
        self.count += 1
        self.later += 1
"""


def test_under_a_graph_a_variants_state_is_saved_and_resumed_as_without_one(make, monkeypatch):
    Path("own.py").write_text(STATEFUL)
    monkeypatch.setattr(graph, "why_no_graph", lambda _, check: check.blocker)
    monkeypatch.setattr(graph, "cuda_graph", traced)
    common = "ffn=own", "ffn.module=own.py", "model.n_layers=1", "train.steps=8"
    stop_at(config := make(*common, "train.cuda_graph=true", "run_dir=graph"), 4)
    assert run(config).result.cuda_graph
    assert record("graph") == record(run(make(*common)).path)


BLOCKS = [
    f"ffn.layers=[{','.join(DENSE)}] model.n_layers={len(DENSE)}",
    "arch=gpt2 model.dropout=0.1 arch.parallel=true optim.z_loss=1e-4",
    "arch.norm_position=post arch.macaron=true arch.local_mixing=true ffn.gain=2 precision=bf16",
    "ffn=moe arch.norm_position=sandwich",
]


@pytest.mark.parametrize("settings", BLOCKS)
def test_every_built_in_block_compiles_as_one_graph(make, monkeypatch, settings):
    """Run it on the lowest torch too, whose compiler understands less."""
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager", fullgraph=True))
    monkeypatch.setattr(hardware.Hardware, "_should_compile", lambda self: True)
    monkeypatch.setattr(MixtureOfExperts, "forward", lambda self, x, tokens: self._masked(x))  # as on a GPU
    one = trainer(make("model.n_layers=1", *settings.split(), "compile=true"))
    with one.hardware.activate():
        wrap_for_training(one.model, compiled=True, recompute=False)
        assert one.train_step(1).losses.isfinite().all()


@pytest.mark.slow
def test_a_worker_still_compiles_its_twentieth_variant(make, monkeypatch):
    graphs = []
    backend = lambda graph, _: graphs.append(graph) or graph.forward  # noqa: E731
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    for hidden in range(8, 28):
        run(make("compile=true", "model.n_layers=1", f"ffn.hidden={hidden}", "train.steps=1"))
    assert len(graphs) == 20 * 2  # the block, and the loss


@pytest.mark.slow
def test_more_than_eight_layers_that_differ_are_all_compiled(make, monkeypatch):
    widths, real = set(), torch.compile

    def note_widths(graph, inputs):
        widths.update(tensor.shape[0] for tensor in inputs if tensor.shape[1:] == (4,))
        return graph.forward

    monkeypatch.setattr(torch, "compile", lambda part, **options: real(part, backend=note_widths, **options))
    monkeypatch.setattr(hardware.Hardware, "_should_compile", lambda self: True)
    shape = "model.d_model=4", "model.n_heads=1", "model.n_layers=10", f"ffn.ratio={list(range(4, 14))}"
    assert run(make(*shape, "train.steps=1", "train.diagnostics=false")).result.compiled
    assert widths >= set(range(16, 56, 4))


def test_a_run_says_why_it_has_no_graph(make, capsys):
    assert [name for name in BUILT_IN_FFNS if check_capture(GPT(make(f"ffn={name}"), 257)).blocker] == ["moe"]
    assert not run(make("ffn=moe", "train.cuda_graph=true", "train.steps=2")).result.cuda_graph
    assert "without a CUDA graph: ffn=moe branches" in capsys.readouterr().out
    assert "micro-batch" in why_no_graph(trainer(make("model.dropout=0.1", "train.micro_batch_size=1")), CaptureCheck())


def test_a_step_that_waits_for_the_gpu_trains_without_a_graph_as_if_none_had_been_tried(make, monkeypatch, capsys):
    def cuda_graph(step):
        step()
        with graph._waiting_forbidden():
            raise RuntimeError("called a synchronizing CUDA operation")  # torch's own error

    monkeypatch.setattr(torch.cuda, "get_sync_debug_mode", lambda: 0)
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", lambda mode: None)
    monkeypatch.setattr(graph, "why_no_graph", lambda *_: None)
    monkeypatch.setattr(graph, "cuda_graph", cuda_graph)
    tried, plain = (run(make(f"train.cuda_graph={mode}", f"run_dir={mode}")) for mode in ("true", "false"))
    assert "waits for the GPU" in capsys.readouterr().out and not tried.result.cuda_graph
    assert record(tried.path) == record(plain.path)


@pytest.mark.real_workers
def test_arms_are_timed_alike_if_only_one_can_have_a_graph(study, monkeypatch, capsys):
    monkeypatch.setattr(graph, "why_no_graph", lambda _, check: check.blocker)
    monkeypatch.setattr(graph, "cuda_graph", lambda step: step)
    monkeypatch.setattr("mini_transformer.study.sizing.ROUNDS", 1)
    monkeypatch.setattr("mini_transformer.study.sizing.MOST_SECONDS", 0)
    settings = "study.variants=[gelu,moe]", "train.cuda_graph=true", "study.equal_time=true", "study.seeds=1"
    found = study(*settings)
    assert "Timing both moe and gelu with train.cuda_graph=false." in capsys.readouterr().out
    assert not any("speeds" in caution for caution in found.cautions)
    result = next(found.folder.glob("runs/gelu*/result.json"))  # as a worker on a GPU would have written it
    result.write_text(result.read_text().replace('"cuda_graph": false', '"cuda_graph": true'))
    assert any("only gelu ran as a CUDA graph" in caution for caution in load_study(found.folder).cautions)


def test_a_variant_without_a_deterministic_kernel_trains_and_says_so(make, capsys):
    Path("own.py").write_text(OWN.format("torch.zeros(2).put_(torch.tensor([0]), torch.ones(1))"))
    assert not run(make("ffn=own", "ffn.module=own.py")).result.deterministic
    assert "cannot be repeated exactly: put_" in capsys.readouterr().out
    assert run(make()).result.deterministic and not torch.are_deterministic_algorithms_enabled()


def test_auto_falls_back_on_any_failure_to_compile(make, monkeypatch, capsys):
    def no_headers(*_):
        raise OSError("Python.h: No such file or directory\nand much more")

    real = torch.compile
    monkeypatch.setattr(torch, "compile", lambda part, **options: real(part, backend=no_headers, **options))
    monkeypatch.setattr(hardware.Hardware, "_should_compile", lambda self: self.config.compile != "false")
    with pytest.raises(InputError, match="compile=false"):
        run(make("compile=true"))
    auto, eager = (run(make(f"compile={mode}", f"run_dir={mode}")).result for mode in ("auto", "false"))
    assert not auto.compiled and auto.test_loss == eager.test_loss
    assert capsys.readouterr().out.count("Running eagerly, since compiling failed") == 1


@pytest.mark.parametrize(
    ("capability", "built", "usable"),
    [
        ((7, 0), "sm_75 sm_80 sm_120 compute_120", False),
        ((8, 9), "sm_80 sm_90a", True),
        ((12, 0), "sm_90", False),
        ((12, 0), "compute_90", True),
    ],
)
def test_a_gpu_without_kernels_is_noticed(monkeypatch, capsys, capability, built, usable):
    answers = {"is_available": True, "device_count": 1, "get_device_name": "V100"}
    for name, answer in (answers | {"get_device_capability": capability, "get_arch_list": built.split()}).items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    assert hardware.pick_device("auto").type == ("cuda" if usable else "cpu")
    if not usable:
        with pytest.raises(InputError, match="no kernels for the V100"):
            hardware.pick_device("cuda")


@pytest.mark.parametrize("settings", ["ffn.top_k=2", "ffn.top_k=1 ffn.expert=polynorm"])
def test_experts_without_host_reads_give_the_same_loss_and_gradients(make, settings):
    found, batch = [], tokens(4, 17)
    for may_mask in False, True:
        model = scramble(GPT(make("ffn=moe", *settings.split()), 257)).double()
        for block in model.blocks:
            if may_mask:
                block.ffn.forward = lambda x, tokens, ffn=block.ffn: ffn._masked(x)  # the path that a GPU takes
        with _Recorder() as recorder:
            losses, penalty = model(batch[:, :-1], batch[:, 1:])
            (losses.mean() + penalty).sum().backward()
        assert recorder.reads_values != may_mask
        found.append([losses, *(weight.grad for weight in model.parameters())])
    torch.testing.assert_close(*found)
