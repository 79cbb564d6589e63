import csv
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from mini_transformer import train
from mini_transformer.errors import Interrupted
from mini_transformer.storage.folder import RunFolder
from mini_transformer.training.step import Trainer

ROOT = Path(__file__).resolve().parents[1]
STORED = ROOT / "tests" / "stored"
WRITTEN = f"ffn.module={ROOT / 'tests' / 'written_ffns.py'}"
DRY_RUN = "--dry-run", "study.workers=1"  # which times its steps in this process
TINY = [
    *("model.d_model=32", "model.n_layers=2", "model.n_heads=2", "model.context=16", "tokenizer=bytes"),
    *("train.steps=20", "train.batch_size=4", "train.eval_every=10", "train.eval_tokens=256"),
    *("device=cpu", "precision=fp32"),
]


def shared(name):
    """A file of the real data that is kept beside the repository."""
    path = ROOT.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"needs ../shared/data/{name}")
    return path


def rows(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


def run(config):
    return RunFolder(train(config, plots=False).run_dir)


def start(command, *args, **env):
    """A command in a process of its own."""
    line = [sys.executable, ROOT / "scripts" / f"{command}.py", *map(str, args)]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "start_new_session": True}
    return subprocess.Popen(line, env=os.environ | env, **options)


def finish(process, status=0):
    output = process.communicate(timeout=600)[0]
    assert process.returncode == status, output
    assert "Traceback" not in output, output
    return output


def wait_for(condition, process, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert process.poll() is None, process.communicate()[0]
        assert time.monotonic() < deadline
        time.sleep(0.001)


def steps_logged(folder):
    path = Path(folder, "metrics.jsonl")
    return path.read_bytes().count(b"\n") if path.exists() else 0


def record(folder):
    """All of a run that must not depend on how it got there."""
    folder = RunFolder(folder)
    metrics = [{key: value for key, value in row.items() if key != "step_seconds"} for row in folder.metrics]
    return metrics, folder.events, folder.probes, (folder.path / "model.safetensors").read_bytes()


def scramble(model):
    """Moves every weight off its initial value, so that no gain is 1 and no bias 0."""
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.1 * torch.randn(weight.shape, generator=generator)
    return model


def tokens(*shape, vocab=257):
    return torch.randint(vocab, shape, generator=torch.Generator().manual_seed(1))


def stop_at(config, step, signum=signal.SIGINT):
    """Trains until a real signal, sent during the given step, stops the run."""
    real = Trainer.train_step

    def train_step(self, number):
        if number == step:
            os.kill(os.getpid(), signum)
        return real(self, number)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Interrupted) as stop:
        patch.setattr(Trainer, "train_step", train_step)
        train(config, plots=False)
    assert stop.value.signum == signum
