import json
import math
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from helpers import STORED, WRITTEN, rows, run
from mini_transformer import InputError, load_run, load_study, register_score
from mini_transformer.study import scores as compression
from mini_transformer.study.scores import quantised

MODULE = """
from mini_transformer import PlainFFN, register_ffn

@register_ffn("still")
class Still(PlainFFN):
    def activation(self, x):
        return 0 * x
"""
SCORES = """
import torch
from mini_transformer import register_score

def guesses(run, inputs):
    return run.model(inputs).argmax(-1)

@register_score("accuracy", higher_is_better=True)
def accuracy(run):
    inputs, targets = run.tokens()
    with torch.no_grad():
        return (guesses(run, inputs) == targets).sum() / (targets >= 0).sum()

@register_score("broken")
def broken(run):
    return 1 / 0
"""


@pytest.fixture(scope="module")
def trained(make, tmp_path_factory):
    return run(make("ffn=relu", "train.steps=40", f"run_dir={tmp_path_factory.mktemp('run')}")).path


def scores(cli, *args):
    status, out, error = cli("evaluate", *args, "--json")
    assert status == 0, error
    return json.loads(out)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_evaluate_gives_the_stored_losses(make, precision):
    loaded = load_run(run(make(f"precision={precision}", "train.steps=3")).path)
    found = loaded.evaluate(), loaded.evaluate(split="val")
    assert found == pytest.approx((loaded.result.test_loss, loaded.result.val_loss), abs=1e-5)
    loaded.model.head.weight.data.zero_()
    assert loaded.evaluate(loaded.model) == pytest.approx(math.log(257))


def test_the_text_is_read_once_for_all_scores_and_not_for_a_stored_loss(make, cli):
    path = run(make("train.steps=1")).path
    assert [cli("evaluate", path, *names)[1].count("Data:") for names in (["--score=int8", "--score=int4"], [])] == [
        1,
        0,
    ]


@pytest.mark.parametrize("format", ["format-1", "format-2", "format-3"])
def test_evaluate_gives_the_stored_loss_of_every_format(format):
    shutil.copytree(STORED / format, ".", dirs_exist_ok=True)
    finished = sorted(path.parent for path in Path().rglob("model.safetensors"))
    assert len(finished) > 3
    for path in finished[:2] + finished[-2:]:
        loaded = load_run(path, trust_code=True)
        assert loaded.evaluate() == pytest.approx(loaded.result.test_loss, abs=1e-5)


def test_other_text_and_text_that_has_moved_or_changed(make, cli, text_file):
    shutil.copy(text_file, "text.txt")
    folder = run(make("data.path=text.txt", "train.steps=3", "train.eval_tokens=0"))
    shutil.move("text.txt", "moved.txt")
    Path("text.txt").write_text("to be or not to be " * 40)
    with pytest.raises(InputError, match="no longer gives the tokens"):
        load_run(folder.path).evaluate()
    assert scores(cli, folder.path, "data.path=moved.txt")["loss"] == folder.result.test_loss

    loaded, found = load_run(folder.path), scores(cli, folder.path, "data.path=text.txt")
    ids = torch.tensor(loaded.tokenizer.encode(Path("text.txt").read_text()).ids)
    windows = zip(ids[:-1].split(16), ids[1:].split(16))
    total = sum(F.cross_entropy(loaded.model(x[None])[0], y, reduction="sum").item() for x, y in windows)
    loss = total / (len(ids) - 1)
    assert found == pytest.approx({"loss": loss, "perplexity": math.exp(loss), "bits_per_byte": loss / math.log(2)})
    assert scores(cli, folder.path, "data.path=moved.txt")["loss"] == folder.result.test_loss


@pytest.mark.parametrize("bits", [4, 8])
def test_the_quantiser_is_torchs(bits):
    x, top = torch.randn(24, 40, generator=torch.Generator().manual_seed(0)), 2 ** (bits - 1) - 1
    by_tensor = torch.fake_quantize_per_tensor_affine(x, x.abs().max().item() / top, 0, -top, top)
    by_row = torch.fake_quantize_per_channel_affine(x, x.abs().amax(1) / top, torch.zeros(24).int(), 0, -top, top)
    torch.testing.assert_close((quantised(x, bits), quantised(x, bits, 1)), (by_tensor, by_row))


def test_int8_and_int4_round_each_layer_of_the_ffn(trained):
    eight, four = load_run(trained), load_run(trained)
    for loaded, bits, group in (eight, 8, 128), (four, 4, 32):
        for layer in [layer for block in loaded.model.blocks for layer in (block.ffn.up, block.ffn.down)]:
            layer.weight.data = torch.cat([quantised(part, bits, 1) for part in layer.weight.split(group, 1)], 1)
            if bits == 8:
                layer.register_forward_pre_hook(lambda _, given: quantised(given[0], 8))
    assert compression.int8(load_run(trained)) == pytest.approx(eight.evaluate(), abs=1e-7)
    assert compression.int4(load_run(trained)) == pytest.approx(four.evaluate(), abs=1e-7)
    assert len({eight.evaluate(), four.evaluate(), load_run(trained).evaluate()}) == 3


def test_spellings_of_gelu_get_the_same_scores(make):
    settings = WRITTEN, "model.n_layers=1", "train.steps=30"
    source = load_run(run(make(*settings)).path).model
    found = []
    for name, arrange in ("gelu", lambda w: w), ("right", torch.t), ("conv", lambda w: w), ("einsum", torch.t):
        path = run(make(*settings, f"ffn={name}", "train.steps=1")).path

        def twin(path=path, arrange=arrange):
            loaded = load_run(path)
            for (key, ours), theirs in zip(loaded.model.named_parameters(), source.parameters(), strict=True):
                ours.data = (arrange(theirs) if ".ffn." in key else theirs).reshape(ours.shape).contiguous().clone()
            return loaded

        found.append([score(twin()) for score in (compression.int8, compression.int4, compression.sparsity)])
    assert found[1:] == [pytest.approx(found[0], abs=1e-4)] * 3


def test_sparsity_costs_one_percent_of_perplexity_and_covers_exact_zeros(trained):
    share, loaded, zeros = compression.sparsity(load_run(trained)), load_run(trained), []
    layers, base = [block.ffn.down for block in loaded.model.blocks], loaded.evaluate()

    def cost(share):
        def prune(_, given):
            zeros.append((given[0] == 0).float().mean().item())
            return given[0] * (given[0].abs() > given[0].abs().quantile(share))

        hooks = [layer.register_forward_pre_hook(prune) for layer in layers]
        loss = loaded.evaluate()
        for hook in hooks:
            hook.remove()
        return math.exp(loss - base) - 1

    assert cost(share - 0.01) < 0.01 < cost(share + 0.01) and share > max(zeros) > 0.3


@pytest.mark.real_workers
def test_adding_scores_trains_nothing_and_one_that_fails_loses_no_run(cli, tiny):
    study = *tiny, "ffn.module=own.py", "study.variants=[gelu,still]", "study.lrs=0.01", "study.seeds=2"
    study += "study.workers=1", "study.dir=s", "study.report=false", "train.steps=4"
    Path("own.py").write_text(MODULE)
    assert cli("study", *study)[0] == 0
    before = {path: path.stat().st_mtime_ns for path in Path("s").rglob("model.safetensors")}
    Path("own.py").write_text(MODULE + SCORES)
    status, out, _ = cli("study", *study, "study.scores=[accuracy,broken,perplexity]", "reuse=any_code")
    assert status == 0 and "own.py, line 23: ZeroDivisionError" in out and "broken failed on 2 of 2" in out
    assert {path: path.stat().st_mtime_ns for path in Path("s").rglob("model.safetensors")} == before
    table = {(row["variant"], row["score"]): row for row in rows("s/scores.csv")}
    gelu, still = ([math.exp(loss) for loss in arm.losses.values()] for arm in load_study("s").arms)
    assert float(table["still", "perplexity"]["diff"]) == pytest.approx((sum(still) - sum(gelu)) / 2)
    assert table["still", "accuracy"]["verdict"] == "secondary" and table["still", "broken"]["mean"] == ""

    path = load_study("s").trials[0].folder.path
    cached = scores(cli, path, "--score", "accuracy", "--module", "own.py")["accuracy"]
    Path("own.py").write_text(MODULE + SCORES.replace("argmax", "argmin"))
    assert scores(cli, path, "--score", "accuracy", "--module", "own.py")["accuracy"] < cached


def test_a_score_where_higher_is_better_carries_the_verdict_through_early_stopping(study):
    register_score("width", higher_is_better=True)(lambda run: run.model.widths[0] + run.result.test_loss)
    settings = "study.variants=[swiglu,gelu]", "study.metric=width", "study.max_seeds=6", "train.steps=2"
    found = study(*settings, "study.seeds=3")
    row = found.results[1]
    assert (row["verdict"], row["n"], row["metric"]) == ("better", 3, "width")
    assert row["diff"] == pytest.approx(128 - 85, abs=0.2) and 0 < row["low"] < row["diff"]
    assert [(row["score"], row["verdict"]) for row in found.scores[1::2]] == [
        ("width", "better"),
        ("loss", "secondary"),
    ]
    assert "On width: Better than swiglu: gelu." in (found.folder / "report.html").read_text()


def test_a_win_on_a_metric_that_was_chosen_late_is_repeated_on_fresh_seeds(study):
    register_score("width", higher_is_better=True)(lambda run: run.model.widths[0] + run.result.test_loss)
    settings = "study.variants=[swiglu,gelu]", "train.steps=1", "study.report=false"
    first, late = study(*settings), study(*settings, "study.metric=width")
    assert {(run["variant"], run["seed"]) for run in late.runs if run["stage"] == "replicate"} == {
        (arm, seed) for arm in ("swiglu", "gelu") for seed in (3, 4)
    }
    assert late.results[1]["first_diff"] and late.cautions == first.cautions
    assert study(*settings).record.replicate_from is None  # the first metric was not chosen late


def test_a_metric_that_sounds_like_accuracy_needs_its_direction(study):
    Path("own.py").write_text(
        "from mini_transformer import register_score\n@register_score('top1')\ndef top(run): return 1"
    )
    with pytest.raises(InputError, match="higher_is_better=True or False"):
        study("study.variants=[gelu,relu]", "ffn.module=own.py", "study.metric=top1")


def test_a_held_out_file_is_scored_alone(make, cli):
    folder = run(make("train.steps=3"))
    Path("other.txt").write_text("to be or not to be " * 40)
    alone = scores(cli, folder.path, "data.path=other.txt")
    assert alone["loss"] != pytest.approx(folder.result.test_loss, abs=0.01)
    for key in "test_path", "val_path":
        assert scores(cli, folder.path, f"data.{key}=other.txt") == alone
