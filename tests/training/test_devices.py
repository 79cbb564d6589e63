"""What other devices need, shown on a CPU: with the meta device, or with torch's own errors injected."""

import io
import random
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from helpers import ROOT, record, run, stop_at
from mini_transformer import GPT, InputError, load_run
from mini_transformer.model.ffn import DENSE_FFNS
from mini_transformer.storage.folder import RunFolder
from mini_transformer.study import scores
from mini_transformer.training import checkpoint, optim
from mini_transformer.training.device import Hardware, pick_device
from mini_transformer.training.python_state import load_plain
from mini_transformer.training.step import Trainer

OWN = """import random, numpy, torch
from mini_transformer import PlainFFN, register_ffn
@register_ffn("own")
class Own(PlainFFN):
    def activation(self, x):
        return x * ({}) if self.training else x
"""


class NoCPU(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        output = func(*args, **(kwargs or {}))
        tensors = [leaf for leaf in tree_leaves((args, kwargs, output)) if isinstance(leaf, torch.Tensor)]
        assert all(tensor.is_meta for tensor in tensors), f"{func} has a CPU tensor"
        return output


@pytest.fixture
def step_on_meta(monkeypatch):
    """Tensors there have no values, so reading one fails."""
    monkeypatch.setattr(optim, "adamw", lambda *args, **options: None)  # its fused kernel has no meta version
    scaler = torch.amp.GradScaler
    monkeypatch.setattr(torch.amp, "GradScaler", lambda _, enabled: scaler("cpu", enabled=False))

    def step(config):
        meta = Hardware(config)
        meta.device, meta.autocast = torch.device("meta"), torch.enable_grad
        trainer = Trainer(config, meta, np.arange(257), GPT(config, 257))
        inputs = trainer.inputs(1)
        with NoCPU():
            return trainer.update(*inputs)

    return step


@pytest.mark.parametrize(
    "settings",
    [
        f"ffn.layers=[{','.join(DENSE_FFNS)}] model.n_layers={len(DENSE_FFNS)}",
        "optim.skip_spikes=true optim.adaptive_clip=true optim.z_loss=1e-4 train.micro_batch_size=2",
        "arch=gpt2 arch.local_mixing=true arch.macaron=true model.dropout=0.1 optim.weight_decay=0.1",
    ],
)
def test_the_step_has_no_cpu_tensor_and_reads_no_value(make, step_on_meta, settings):
    assert step_on_meta(make(*settings.split())).losses.is_meta


def test_that_check_notices_a_cpu_tensor(make, step_on_meta):
    Path("own.py").write_text(OWN.format("torch.ones(())"))
    with pytest.raises(AssertionError, match="has a CPU tensor"):
        step_on_meta(make("ffn=own", "ffn.module=own.py"))


def test_a_built_in_model_falls_back_when_a_kernel_has_no_deterministic_form(make, monkeypatch, capsys):
    def embedding(*args, real=F.embedding):
        torch.zeros(2).put_(torch.tensor([0]), torch.ones(1))  # it raises the error that MPS's backward pass does
        return real(*args)

    monkeypatch.setattr(F, "embedding", embedding)
    result = run(make("train.steps=2")).result
    assert (result.status, result.deterministic) == ("finished", False)
    assert "cannot be repeated exactly" in capsys.readouterr().out


def test_mps_is_never_recorded_as_deterministic(make):
    hardware = Hardware(make())
    hardware.device = torch.device("mps")
    hardware.set_deterministic(True)
    assert not hardware.deterministic and not torch.are_deterministic_algorithms_enabled()


def test_a_gpu_run_seeds_the_cpus_generator_too(make, monkeypatch):
    hardware, seeds_of_the_gpu = Hardware(make()), []
    hardware.device = torch.device("cuda", 0)
    monkeypatch.setattr(torch.cuda, "manual_seed", seeds_of_the_gpu.append)
    draws = [hardware.seed(7) or torch.rand(()).item() for _ in range(2)]
    assert draws[0] == draws[1] and seeds_of_the_gpu == [7, 7]


def test_draws_from_python_and_numpy_repeat_and_leave_the_callers_generators_alone(make):
    Path("own.py").write_text(OWN.format("1 + 1e-5 * (random.random() + numpy.random.rand())"))
    for name in "ab":
        random.seed(name)
        state = random.getstate()
        run(make("ffn=own", "ffn.module=own.py", "train.steps=3", f"run_dir={name}"))
        assert random.getstate() == state
    assert record("a") == record("b")


def test_tf32_chosen_through_the_new_interface_changes_nothing_and_comes_back(make, request):
    run(make("run_dir=plain", "train.steps=2"))
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = "tf32"
    run(make("run_dir=tf32", "train.steps=2"))
    assert record("plain") == record("tf32") and torch.backends.cuda.matmul.fp32_precision == "tf32"


@pytest.mark.parametrize("name", ["cuda:1", "mps"])
def test_torchruns_processes_do_not_share_a_device(monkeypatch, name):
    for key, value in {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}.items():
        monkeypatch.setenv(key, value)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.mps, "device_count", lambda: 1)
    assert pick_device("auto").type == "cpu"
    with pytest.raises(InputError, match="shared by all the processes"):
        pick_device(name)


def test_a_table_that_a_gpu_run_built_goes_to_the_device_that_scores_it(make, monkeypatch):
    Path("own.py").write_text(OWN.format("vars(self).setdefault('table', torch.ones_like(x[0, 0]))"))
    with monkeypatch.context() as patch:  # the file says that the table was on a GPU
        patch.setattr(torch.serialization, "location_tag", lambda _: "cuda:0")
        stored = load_run(run(make("ffn=own", "ffn.module=own.py", "train.steps=1")).path)
    result = stored.path / "result.json"
    result.write_text(result.read_text().replace('"device": "cpu"', '"device": "cuda"'))
    monkeypatch.setattr(scores, "pick_device", lambda _: torch.device("meta"))
    assert stored.model.blocks[0].ffn.table.is_cpu and scores._model(stored).blocks[0].ffn.table.is_meta


def test_a_users_optimiser_takes_its_state_from_a_cpu_to_another_device(make):
    config = make(f"ffn.module={ROOT / 'docs/examples/lion.py'}", "optim.name=lion", "run_dir=run")
    stop_at(config, 2)
    state = checkpoint.load_latest(RunFolder("run"), {}, "")
    own = optim.OwnOptimizer(model := GPT(config, 257))
    model.tokens.to("meta")
    own.load(state, from_cpu=state["device"] == "cpu")
    tensors = tree_leaves([list(one.state.values()) for one in own.optimizers])
    assert tensors and all(tensor.is_meta for tensor in tensors)


def test_state_is_restored_on_mps_and_what_was_kept_on_the_cpu_stays_there(monkeypatch):
    moved = []
    monkeypatch.setattr(torch.UntypedStorage, "mps", lambda storage: moved.append(storage) or storage)
    torch.save(torch.ones(2), file := io.BytesIO())
    for from_cpu in False, True:
        assert load_plain(file.getvalue(), torch.device("mps", 0), from_cpu).tolist() == [1, 1]
        assert len(moved) == from_cpu


def test_activations_are_quantised_where_linear_is_one_operation(make):
    """It is so on MPS, and in inference mode on any device."""
    model, x = GPT(make("ffn=swiglu"), 257).eval(), torch.arange(16)[None]
    with torch.no_grad():
        plain = model(x)
        with scores.changing_activations(model, lambda x, _: scores.quantised(x, bits=4)):
            quantised = model(x)
            with torch.inference_mode():
                assert torch.equal(model(x), quantised) and not torch.equal(quantised, plain)


WINDOWS = """import sys
sys.modules.update(dict.fromkeys(["termios", "tty", "pty"]))
from pathlib import Path
from mini_transformer import api, cli, run_study
from mini_transformer.study import conduct, output, plan_training
output.run_logged(["echo"], "", Path("log"))
"""


def test_only_a_study_of_a_command_needs_a_unix_terminal():
    error = subprocess.run([sys.executable, "-c", WINDOWS], capture_output=True, text=True).stderr
    assert "InputError: study.command needs a Unix terminal" in error
