"""Runs that are stopped, killed, repeated, damaged or short of disk."""

import random
import resource
import shutil
import signal
import time
from pathlib import Path

import pytest

from helpers import ROOT, WRITTEN, finish, record, run, start, steps_logged, stop_at, wait_for
from mini_transformer import InputError, load_config, load_run
from mini_transformer.formats import FORMAT
from mini_transformer.storage.files import locked
from mini_transformer.storage.folder import RunFolder
from mini_transformer.training.device import Hardware

AWKWARD = "train.steps=40", "model.dropout=0.1", "train.eval_every=7", "train.checkpoint_every=5"


@pytest.mark.parametrize(
    "more",
    [
        "optim.adaptive_clip=true optim.skip_spikes=true",
        "precision=fp16 arch=gpt2 optim=adamw train.batch_size=1 model.context=2",
        "precision=bf16 ffn=moe ffn.shared=true",
        "optim=adamw optim.lr=1 optim.warmup=40 optim.clip=0 arch=gpt2",  # a spike is under way
    ],
)
def test_resume_is_bit_exact_after_each_signal(make, more):
    config = make(*AWKWARD, *more.split(), "run_dir=stopped")
    for step, signum in zip((1, 13, 21, 33), (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)):
        stop_at(config, step, signum)
        assert (RunFolder("stopped").result.status, RunFolder("stopped").result.steps) == ("interrupted", step)
    alone = run(make(*AWKWARD, *more.split(), "run_dir=alone"))
    assert record(run(config).path) == record(alone.path)


def test_a_signal_does_not_wait_for_the_next_reading_of_a_gpus_metrics(make, monkeypatch):
    build = Hardware.__init__
    monkeypatch.setattr(
        Hardware, "__init__", lambda self, config: build(self, config) or setattr(self, "read_every", 10)
    )
    stop_at(make("run_dir=run"), 3)
    assert RunFolder("run").result.steps == 3


def test_a_stopped_overwrite_says_how_to_go_on_and_never_costs_the_original(make, capsys):
    original = record(run(make("run_dir=run")).path)
    for _ in range(2):
        stop_at(make("run_dir=run", "ffn=relu", "overwrite=true"), 5)
    assert "Repeat the command without overwrite=true" in capsys.readouterr().out
    assert record("run/.replaced") == original
    assert run(make("run_dir=run", "ffn=relu")).result.steps == 20 and "from step 5" in capsys.readouterr().out


@pytest.mark.slow
def test_a_stopped_process_exits_with_the_signal_and_a_second_is_refused(tiny, cli):
    process = start("train", *tiny, "train.steps=1e5", "run_dir=run")
    wait_for(lambda: steps_logged("run") > 3, process)
    status, _, error = cli("train", *tiny, "train.steps=1e5", "run_dir=run", "overwrite=true")
    process.terminate()
    assert "Repeat the command" in finish(process, 128 + signal.SIGTERM)
    assert status == 2 and "in use" in error
    assert max(RunFolder("run").checkpoints) == steps_logged("run")


@pytest.mark.parametrize("kills", [2, pytest.param(20, marks=pytest.mark.slow)])
def test_sigkill_at_random_moments_changes_nothing(tiny, text_file, kills):
    Path("big.txt").write_text(text_file.read_text() * 5)
    overrides = [*tiny, *AWKWARD, f"train.steps={20 * kills}", "data.path=big.txt", "data.cache_dir=cache"]
    draw, caught = random.Random(kills), set()
    for kill in range(kills):
        process, goal = start("train", *overrides, "run_dir=killed"), steps_logged("killed") + draw.randint(1, 10)
        if kill < kills / 4:
            shutil.rmtree("cache", ignore_errors=True)
            wait_for(lambda: any(Path("cache").glob("*.partial/train.bin")), process)
        else:
            wait_for(lambda goal=goal: steps_logged("killed") >= goal, process)
            if kill % 2:
                while not any(Path("killed").glob(".checkpoint*.partial")) and process.poll() is None:
                    pass
            else:
                time.sleep(draw.uniform(0, 0.02))
        process.kill()
        process.communicate()
        caught |= {path.parts[0] for path in Path().glob("*/*.partial")}
    assert "cache" in caught and ("killed" in caught or kills < 20)  # one try may miss a checkpoint's brief write
    killed, alone = (run(load_config([*overrides, f"run_dir={name}"])) for name in ("killed", "alone"))
    assert record(killed.path) == record(alone.path)
    assert not any(Path().glob("*/*.partial"))


def test_repeating_a_command_shows_the_result(tiny, make, cli):
    folder = run(make())
    written = (folder.path / "result.json").stat().st_mtime_ns
    status, out, _ = cli("train", *tiny, "train.eval_every=3")
    assert status == 0 and "overwrite=true" in out and f"{folder.result.val_loss:.4f}" in out
    assert (folder.path / "result.json").stat().st_mtime_ns == written


def test_another_config_is_refused_and_overwrite_spares_other_files(make):
    run(make("run_dir=run"))
    Path("run/notes.txt").write_text("mine")
    with pytest.raises(InputError, match="optim.lr is 0.01 there and 0.5 here; seed is 0 there and 1 here"):
        run(make("run_dir=run", "seed=1", "optim.lr=0.5"))
    with pytest.raises(InputError, match="data.val_fraction"):
        run(make("run_dir=run", "data.val_fraction=0.2"))
    folder = run(make("run_dir=run", "train.steps=3", "overwrite=true"))
    assert len(folder.metrics) == 3 and list(folder.checkpoints) == [3] and Path("run/notes.txt").exists()


@pytest.mark.parametrize("variant", ["batch_norm", "peeks", "elementwise"])
def test_overwrite_keeps_the_old_run_if_the_new_variant_is_refused(make, variant):
    before = record(run(make("run_dir=run")).path)
    with pytest.raises(InputError, match=variant):
        run(make("run_dir=run", "overwrite=true", WRITTEN, f"ffn={variant}"))
    assert record("run") == before and run(make("run_dir=run")).ended and not Path("run/ffn_code").exists()


def test_a_folder_that_is_not_a_runs_is_left_alone(make):
    Path("config.yaml").write_text("mine")
    with pytest.raises(InputError, match="not a run folder"):
        run(make("run_dir=.", "overwrite=true"))
    assert Path("config.yaml").read_text() == "mine"


def test_a_lock_is_released(make):
    with locked(Path("run")), pytest.raises(InputError, match="in use"):
        run(make("run_dir=run"))
    assert run(make("run_dir=run")).ended


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-100] ^= 1
    path.write_bytes(content)


def test_a_damaged_checkpoint_gives_way_to_the_one_before(make, capsys):
    config = make(*AWKWARD, "run_dir=run")
    stop_at(config, 18)
    shutil.copytree("run", "ruined")
    flip_a_bit(RunFolder("run").checkpoints[18])
    assert record(run(config).path) == record(run(make(*AWKWARD)).path)
    assert "is damaged" in capsys.readouterr().out
    for path in RunFolder("ruined").checkpoints.values():
        path.write_bytes(path.read_bytes()[:999])
    with pytest.raises(InputError, match="is damaged.*overwrite=true"):
        run(make(*AWKWARD, "run_dir=ruined"))
    assert steps_logged("ruined") == 18


def test_a_failed_write_costs_nothing_that_was_saved(make):
    config = make(*AWKWARD, "run_dir=run")
    stop_at(config, 12)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))  # a write fails part-way, as on a full disk
    try:
        with pytest.raises(InputError, match="Cannot write .*checkpoint.*Free some space"):
            run(config)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(RunFolder("run").checkpoints) == [10, 12]
    assert record(run(config).path) == record(run(make(*AWKWARD)).path)


def test_a_run_stored_in_format_1_opens_samples_and_resumes(cli):
    """Never regenerate these files: they stand for what users have stored."""
    shutil.copytree(ROOT / "tests" / "stored" / "format-1", ".", dirs_exist_ok=True)
    finished = load_run("finished")
    assert finished.result.status == "finished" and len(finished.metrics) == 30 and finished.probes
    for folder in "finished", "stopped":
        assert cli("sample", folder, "--prompt=the", "--tokens=20")[0] == cli("diagnose", folder, "--json")[0] == 0
    status, out, _ = cli("train", "experiment=stopped/config.yaml", "run_dir=stopped", "reuse=any_code")
    assert status == 0 and "Resuming from step 20" in out
    assert RunFolder("stopped").metrics[-1]["loss"] == pytest.approx(finished.metrics[-1]["loss"], abs=1e-4)
    assert cli("sample", "finished", "--temperature=0")[1] == cli("sample", "stopped", "--temperature=0")[1]


def test_a_later_format_is_refused(make):
    path = run(make()).path / "run.json"
    path.write_text(path.read_text().replace(f'"format": {FORMAT}', '"format": 99'))
    with pytest.raises(InputError, match="format 99.*Upgrade"):
        load_run(path.parent)
