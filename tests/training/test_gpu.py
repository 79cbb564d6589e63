"""`pytest -m gpu`"""

from pathlib import Path

import pytest
import torch

from helpers import WRITTEN, record, run, shared
from mini_transformer import InputError, load_config, load_run, run_study
from mini_transformer.fairness.build import GPT
from mini_transformer.plugins.registry import BUILT_IN_FFNS
from mini_transformer.training.device import Hardware
from mini_transformer.training.step import Trainer

pytestmark = pytest.mark.gpu


def losses(folder):
    return [row["loss"] for row in folder.metrics] + [folder.result.val_loss]


@pytest.mark.parametrize("name", list(BUILT_IN_FFNS))
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 5e-3), ("bf16", 0.05), ("fp16", 0.05)])
def test_tracks_the_cpu(make, name, precision, tolerance):
    gpu = run(make(f"ffn={name}", "device=cuda", f"precision={precision}", "run_dir=gpu"))
    assert losses(gpu) == pytest.approx(losses(run(make(f"ffn={name}"))), abs=tolerance)
    assert gpu.result.peak_memory_bytes > 0 and load_run("gpu").model.tokens.weight.is_cpu


@pytest.mark.parametrize("micro_batch", [4, 2], ids=["whole", "accumulation"])
def test_compiled_tracks_eager(make, micro_batch):
    settings = "device=cuda", "precision=auto", f"train.micro_batch_size={micro_batch}"
    compiled, eager = (run(make(*settings, f"compile={mode}", f"run_dir={mode}")) for mode in ("true", "false"))
    assert losses(compiled) == pytest.approx(losses(eager), abs=0.05)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_step_does_not_synchronise(make, precision):
    config = make("device=cuda", f"precision={precision}", "optim.skip_spikes=true", "optim.adaptive_clip=true")
    trainer = Trainer(config, Hardware(config), torch.arange(257).numpy(), GPT(config, 257))
    trainer.train_step(1)
    torch.cuda.set_sync_debug_mode("error")
    try:
        figures = trainer.train_step(2)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(figure.isfinite().all() for figure in figures)


@pytest.mark.parametrize(
    "settings",
    [
        *(f"ffn={name}" for name in BUILT_IN_FFNS),
        *("optim=adamw arch=gpt2", "precision=fp16", "model.dropout=0.1", "train.micro_batch_size=3", "compile=true"),
        "optim.skip_spikes=true optim.adaptive_clip=true train.steps=60",
        *("arch.local_mixing=true", "train.activation_checkpointing=true", "precision=fp32"),
        *(f"ffn={name} {WRITTEN}" for name in ("conv", "hf_llama", "twice", "memory", "factored", "by_token", "idle")),
    ],
)
def test_replayed_runs_equal_eager_ones(make, settings):
    common = "device=cuda", "precision=auto", *settings.split()
    graph, eager = (run(make(*common, f"train.cuda_graph={mode}", f"run_dir={mode}")) for mode in ("auto", "false"))
    assert graph.result.cuda_graph and record(graph.path) == record(eager.path)


OWN = """import types, torch
from mini_transformer import PlainFFN, register_ffn
@register_ffn("own")
class Own(PlainFFN):
    def __init__(self, d_model, hidden, bias):
        super().__init__(d_model, hidden, bias)
        self.schedule, self.tables = types.SimpleNamespace(step=0), dict()
        self.register_buffer("mean", torch.zeros(()))
    def activation(self, x):
        {}
        return x.relu()
"""


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("x = x * torch.tensor([1.5], device=x.device)", "waits for the GPU"),
        ("x = x * torch.linspace(1, 2, x.shape[-1]).to(x)", "waits for the GPU"),
        ("x = x * (1 + self.training * torch.rand(()))", "random numbers on the CPU"),
        ("vars(self.schedule)['step'] += self.training; x = x * (1 + (self.schedule.step > 15))", "state in Python"),
        ("x = x + self.training * torch.randn_like(x)", None),
        ("x = x * self.tables.setdefault(x.device, torch.full_like(self.mean, 2))", None),
        ("x = x - self.mean; self.mean.lerp_(x.detach().float().mean(), 0.1 * self.training)", None),
    ],
)
def test_a_graph_never_changes_what_a_variant_computes(make, capsys, line, said):
    Path("own.py").write_text(OWN.format(line))
    common = "device=cuda", "precision=auto", "ffn=own", "ffn.module=own.py"
    graph, eager = (run(make(*common, f"train.cuda_graph={mode}", f"run_dir={mode}")) for mode in ("auto", "false"))
    assert said in capsys.readouterr().out if said else graph.result.cuda_graph
    assert record(graph.path) == record(eager.path)


def test_workers_that_share_a_gpu_give_the_study_of_one(tiny):
    settings = *tiny, "device=cuda", "precision=auto", "study.variants=[gelu,moe]", "study.lrs=0.01", "study.seeds=2"
    for workers in 1, 2:
        run_study([*settings, f"study.workers={workers}", f"study.dir=by{workers}/study"])
    weights = [sorted(map(Path.read_bytes, Path(name).rglob("model.safetensors"))) for name in ("by1", "by2")]
    assert len(weights[0]) == 4 and weights[0] == weights[1]


@pytest.mark.parametrize("ffn", ["swiglu", "moe"])
def test_a_run_repeats_exactly(make, ffn):
    settings = (
        "device=cuda",
        "precision=auto",
        f"ffn={ffn}",
        "model.d_model=512",
        "model.n_heads=8",
        "model.context=512",
    )
    first, second = (run(make(*settings, "train.batch_size=32", f"run_dir={name}")) for name in "ab")
    assert first.result.deterministic and record(first.path) == record(second.path)


def test_running_out_of_memory_names_the_micro_batch(make):
    with pytest.raises(InputError, match="train.micro_batch_size"), Hardware(make("device=cuda")).activate():
        torch.empty(2**40, device="cuda")


@pytest.mark.slow
def test_nanogpts_gpu_recipe():
    config = load_config(["experiment=nanogpt_gpu", f"data.path={shared('tinyshakespeare.txt')}"])
    assert run(config).result.best_val_loss <= 1.47 + 0.02
