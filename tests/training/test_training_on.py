"""init_from carries on with batches that its weights have not seen."""

import numpy as np
import pytest

from helpers import record, run, stop_at
from mini_transformer import InputError
from mini_transformer.training.step import Trainer


@pytest.fixture
def batches(monkeypatch):
    """Trains, and returns the batches that the steps got."""
    seen, real = [], Trainer.train_step
    monkeypatch.setattr(
        Trainer, "train_step", lambda self, step: seen.append(self.inputs(step)[0].numpy()) or real(self, step)
    )

    def of(config):
        seen.clear()
        run(config)
        return np.concatenate(seen)

    return of


def test_a_chain_of_runs_reads_the_text_as_one_long_run_does(make, batches, text_file, tmp_path):
    (tmp_path / "other.txt").write_text(text_file.read_text().upper())
    whole = batches(make("train.steps=9"))
    first = batches(make("train.steps=3", "run_dir=a"))
    second = batches(make("train.steps=2", "train.batch_size=8", "init_from=a", "run_dir=b"))
    elsewhere = batches(make("train.steps=2", "data.path=other.txt", "init_from=b", "run_dir=c"))
    third = batches(make("train.steps=2", "init_from=c"))
    assert np.array_equal(np.concatenate([first, second, third]), whole)
    assert np.array_equal(elsewhere, batches(make("train.steps=2", "data.path=other.txt")))


def test_it_carries_on_from_a_checkpoint_and_resumes_exactly(make, batches):
    stop_at(make("run_dir=a"), 5)
    straight = batches(make("train.steps=4", "init_from=a", "run_dir=b"))
    assert np.array_equal(straight, batches(make("train.steps=9"))[20:])
    stop_at(config := make("train.steps=4", "init_from=a", "run_dir=c"), 2)
    assert record(run(config).path) == record("b")


def test_the_warning_of_repeated_text_counts_both_runs(make, capsys):
    settings = "train.steps=1", "train.batch_size=512", "data.max_tokens=12000"
    run(make(*settings, "run_dir=a"))
    assert "repeat its data" not in capsys.readouterr().out
    run(make(*settings, "init_from=a"))
    assert "1.37 passes over the training split, with those of init_from" in capsys.readouterr().out


def test_a_run_that_cannot_start_from_itself_is_not_lost(make):
    before = record(run(make("train.steps=1", "run_dir=a")).path)
    with pytest.raises(InputError):
        run(make("train.steps=1", "run_dir=a", "init_from=a", "overwrite=true"))
    assert record("a") == before
