import compileall
import gc
import os
import random
import sys

import pytest

os.environ |= {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", "WANDB_ERROR_REPORTING": "false"}

import torch  # noqa: E402

import fake_job  # noqa: E402
from helpers import ROOT, TINY  # noqa: E402
from mini_transformer import load_config, run_study  # noqa: E402
from mini_transformer.cli import main  # noqa: E402
from mini_transformer.fairness import widths  # noqa: E402
from mini_transformer.plugins.imports import IMPORTER  # noqa: E402
from mini_transformer.plugins.registry import REGISTRY  # noqa: E402
from mini_transformer.study import estimate, workers  # noqa: E402
from mini_transformer.study.training import Training  # noqa: E402


def pytest_configure():
    compileall.compile_dir(ROOT / "mini_transformer", quiet=2)  # once, where Python is told to write no bytecode


def pytest_collection_modifyitems(config, items):
    """Slow and Slurm tests run only when `-m` asks for them, and GPU tests only where there is one."""
    absent = [mark for mark in ("slow", "slurm") if mark not in config.option.markexpr]
    if not torch.cuda.is_available():
        absent.append("gpu")
    left_out = {item for item in items if any(map(item.get_closest_marker, absent))}
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk all of torch and transformers


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(scope="session", autouse=True)
def no_wait_for_the_disk():
    """Only a power cut would show the difference. Processes that a test starts still wait."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda _: None)
        yield


@pytest.fixture(autouse=True)
def own_folder_and_registry(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    before = dict(REGISTRY)
    yield
    REGISTRY.clear()
    REGISTRY.update(before)
    IMPORTER.serve({}, {})


@pytest.fixture(autouse=True)
def in_this_process(request, monkeypatch):
    """A study with one worker trains here, since starting a process takes far longer than a tiny run."""
    if request.node.get_closest_marker("real_workers"):
        return
    in_workers = workers.Workers.run

    def run_here(self, jobs):
        if self.share.workers > 1 or not all(isinstance(job.task, Training) for job in jobs):
            yield from in_workers(self, jobs)
            return
        for job in jobs:
            with monkeypatch.context() as patch:
                patch.setattr(workers.console, "quiet", True)
                ended = workers.run_job(job)
            yield [(job, ended)], []

    monkeypatch.setattr(workers.Workers, "run", run_here)


@pytest.fixture(scope="session", autouse=True)
def built_in_parts_are_traced_once():
    """A run builds its model three times, and matching and tracing its FFN is most of that."""
    match, trace, known = widths._matched_spec, widths._spec, {}

    def once(find, site, key):
        if not site.all_built_in:
            return find()
        key = repr((key, site.config, site.shape, site.bias))
        return known[key] if key in known else known.setdefault(key, find())

    def matched_spec(config, site, name, ratio):
        return once(lambda: match(config, site, name, ratio), site, (name, ratio))

    def spec(site, name, hidden, context):
        return once(lambda: trace(site, name, hidden, context), site, (name, hidden, context))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(widths, "_matched_spec", matched_spec)
        patch.setattr(widths, "_spec", spec)
        yield


@pytest.fixture(autouse=True)
def one_step_is_timed(monkeypatch):
    monkeypatch.setattr(estimate, "TIMED_SECONDS", 1e-9)


@pytest.fixture(scope="session")
def text_file(tmp_path_factory):
    """120 kB of sentences from a small grammar."""
    choose = random.Random(0).choice
    who, does = ["the cat", "a dog", "my friend", "the queen", "some bird"], ["sees", "follows", "likes", "paints"]
    path = tmp_path_factory.mktemp("text") / "sentences.txt"
    path.write_text("".join(f"{choose(who)} {choose(does)} {choose(who)}.\n" for _ in range(4800)))
    return path


@pytest.fixture(scope="session")
def tiny(text_file):
    """Overrides for a run that takes a fraction of a second."""
    return [*TINY, f"data.path={text_file}"]


@pytest.fixture(scope="session")
def make(tiny):
    return lambda *overrides: load_config([*tiny, *overrides])


@pytest.fixture
def few_pictures(monkeypatch):
    """Drawing takes longer than a tiny run. The tests of reports, and of a whole process, draw everything."""
    from mini_transformer.report import figures

    monkeypatch.setattr(figures, "FIGURES", figures.FIGURES[1:4])
    monkeypatch.setattr("mini_transformer.monitor.plots.draw_run", lambda *_: None)


@pytest.fixture
def cli(capsys, few_pictures):
    """Runs a command in this process. Returns its status, output and error output."""

    def run(*args):
        capsys.readouterr()
        return main([str(arg) for arg in args]), *capsys.readouterr()

    return run


@pytest.fixture
def study(tiny, few_pictures):
    """Runs a study of a few steps."""
    quick = *tiny, "train.steps=6", "study.lrs=0.01", "study.seeds=2", "study.workers=1"
    return lambda *overrides: run_study([*quick, *overrides])


@pytest.fixture
def fake_study(study, monkeypatch):
    """For tests of bookkeeping. Nothing is trained, and each run's loss comes from `fake_job.loss_of`."""
    monkeypatch.setattr(Training, "run", fake_job.run)
    return study
