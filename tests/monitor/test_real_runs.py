import random
from pathlib import Path

from helpers import run
from mini_transformer import train
from mini_transformer.monitor import plots

LONGER = "train.steps=300", "train.eval_every=0"


def test_a_healthy_run_has_no_spike(make):
    result = run(make(*LONGER)).result
    assert result.status == "finished" and result.events["spike"] == 0


def test_planted_noise_is_blamed_on_the_data(make, text_file):
    text, noise = text_file.read_text()[:20_000], "".join(random.Random(0).choices("QZXJKVW#@%0123456789", k=96))
    Path("planted.txt").write_text(text[:9000] + noise + text[9000:])
    folder = run(make(*LONGER, "data.path=planted.txt"))
    blamed = [event for event in folder.events if event["kind"] == "outlier" and event["excerpt"] in noise]
    assert blamed and all(event["cause"] == "data" for event in blamed)
    assert folder.result.events["spike"] == 0


def test_an_unstable_run_is_blamed_on_the_model(make):
    unstable = "arch=gpt2 optim=adamw optim.beta2=0.999 optim.clip=0 optim.warmup=300 optim.lr=0.5"
    spikes = [event for event in run(make(*LONGER, *unstable.split())).events if event["kind"] == "spike"]
    assert spikes and all(event["cause"] == "model" for event in spikes)


def test_remedies_are_off_by_default_and_counted_when_on(make):
    unstable = "arch=gpt2 optim=adamw optim.clip=0 optim.warmup=150 optim.lr=0.5 train.steps=150 train.eval_every=0"
    off, on = (
        run(make(*unstable.split(), f"optim.skip_spikes={b}", f"optim.adaptive_clip={b}")) for b in (False, True)
    )
    for kind in "skipped", "clipped":
        assert off.result.events[kind] == 0 < on.result.events[kind] == sum(e["kind"] == kind for e in on.events)


def test_the_pictures_name_the_ffn_and_no_share_is_negative(make, monkeypatch):
    drawn = {}
    monkeypatch.setattr(plots, "save_figure", lambda figure, path: drawn.update({path.name: figure}))
    train(make("ffn=swiglu"))
    assert "swiglu" in drawn["curves.png"].get_suptitle()
    limits = {axes.get_title(): axes.get_ylim() for axes in drawn["probes.png"].axes}
    assert all(low == 0 for low, _ in limits.values()) and all(
        limits[plots.PROBES[key]][1] <= 1 for key in plots.SHARES
    )
