import json
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import torch

from helpers import finish, run, start, stop_at
from mini_transformer import load_config
from mini_transformer.cli import main
from mini_transformer.config.compose import presets
from mini_transformer.config.schema import schema_defaults
from mini_transformer.storage.folder import RunFolder
from mini_transformer.study.spec import StudyConfig


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        ("ffn.ratoi=2", "Did you mean 'ffn.ratio'"),
        ("lr=1e-3", "Did you mean 'optim.lr'"),
        ("train.lr=1e-3", "Did you mean 'optim.lr'"),
        ("n_layer=2", "Did you mean 'model.n_layers'"),
        ("batch_size=2", "Did you mean 'train.batch_size'"),
        ("+ffn.expanson=2", "Unknown key 'ffn.expanson'"),
        ("++stpes=3", "Unknown key 'stpes'"),
        ("ffn=swigul", "Did you mean 'swiglu'"),
        ("model=smal", "Did you mean 'small'"),
        ("swiglu", "key=value"),
        ("ffn=relu,gelu", "-m"),
        ("model.n_heads=5", "multiple of model.n_heads=5"),
        ("model.n_heads=32", "even head width"),
        ("train.steps=2.5", "train.steps"),
        ("train.steps=0", "above 0"),
        ("optim.lr=nan", "finite"),
        ("ffn.ratio=1/0", "ffn.ratio"),
        ("ffn.ratio=[1,2,3]", "one for each layer"),
        ("precision=fp8", "Choose from"),
        ("data.path=absent.txt", "no such file"),
        ("model.context=200000 train.batch_size=1", "needs at least 200,001"),
        ("data=wikitext2", "Both data.path and data.hub"),
        ("data=wikitext2 data.path=null", "run `prepare`"),
        ("tokenizer=pretrained tokenizer.name=nobody/nothing", "tokenizer.name=nobody/nothing"),
        ("tokenizer=bpe tokenizer.vocab_size=2e6", "past the limit"),
        ("model.d_model=65536 model.n_layers=100", "cannot fit in memory"),
        ("train.batch_size=1e9", "train.micro_batch_size"),
        pytest.param(
            "device=cuda", "0 CUDA devices", marks=pytest.mark.skipif(torch.cuda.is_available(), reason="GPU")
        ),
    ],
)
def test_bad_input_gets_one_line_and_status_2(cli, tiny, overrides, said):
    status, _, error = cli("train", *tiny, *overrides.split())
    assert status == 2 and said in error and error.count("\n") == 1
    assert not Path("runs").exists()


def test_a_recipe_asks_for_its_text(cli):
    status, _, error = cli("train", "experiment=nanogpt_cpu")
    assert status == 2 and "data.path" in error


def test_values_as_people_type_them():
    assert load_config(["train.steps=1e3"]).train.steps == 1000
    for path in "~/my texts/é, (1) [a]=b.txt", "${HOME}/x", "007", r"C:\texts\a.txt":
        assert load_config([f"data.path={path}"]).data.path == path


def test_a_config_of_ones_own(cli):
    Path("mine/model").mkdir(parents=True)
    Path("mine/model/wide.yaml").write_text("d_model: 96\nn_layers: 1\nn_heads: 2\ncontext: 8\n")
    Path("recipe.yaml").write_text("model: wide\nffn: {name: relu, ratio: 2}\n")
    assert "FFN relu: width 288" in cli("params", "-cd", "mine", "experiment=recipe.yaml", "ffn.ratio=3")[1]


def test_a_run_shows_its_figures_and_leaves_its_record(tiny):
    out = finish(start("train", *tiny, "ffn=swiglu", "train.batch_size=512", "train.steps=16"))
    for shown in "of non-embedding", "than a plain FFN", "repeat its data", "bits per byte", "spike 0", "curves.png":
        assert shown in out
    assert out.startswith("Training swiglu ") and "with Muon" in out.splitlines()[0]
    assert out.count("tokens/s") == 1 and "Memory (RAM): " in out and "The model writes:\n  | " in out
    assert "\x1b" not in out
    (folder,) = map(RunFolder, Path("runs").iterdir())
    result = json.loads((folder.path / "result.json").read_text(), parse_constant=pytest.fail)
    assert (result["format"], result["status"], result["steps"], result["tokens"]) == (5, "finished", 16, 16 * 8192)
    assert result["val_bpb"] == pytest.approx(result["val_loss"] / 0.693147, rel=1e-5)  # a token is a byte
    assert result["mfu"] is None and result["spike_score"] == {"loss": None, "grad_norm": None}
    assert [row["step"] for row in folder.metrics] == list(range(1, 17))
    assert [row["step"] for row in folder.metrics if "val_loss" in row] == [10, 16]
    assert all((folder.path / name).read_bytes().startswith(b"\x89PNG") for name in ("curves.png", "probes.png"))


def test_the_stored_config_repeats_the_run(make, cli):
    first = run(make("ffn=relu2", "seed=3", "run_dir=first"))
    assert cli("train", "experiment=first/config.yaml", "run_dir=second")[0] == 0
    assert RunFolder("second").result.test_loss == first.result.test_loss


def test_a_multirun_goes_on_after_a_divergence(cli, tiny):
    status, out, _ = cli("train", "-m", *tiny, "optim.lr=1e30,0.01", "run_dir=sweep")
    assert status == 3 and "diverged" in out
    assert sorted(RunFolder(path).result.status for path in Path("sweep").iterdir()) == ["diverged", "finished"]


def test_sampling_is_seeded_and_outlasts_the_context(make, cli):
    folder = run(make("train.steps=100", "tokenizer=char")).path
    texts = [cli("sample", folder, "--prompt", "the ", "--tokens=80", f"--seed={seed}")[1] for seed in (0, 0, 1)]
    assert texts[0] == texts[1] != texts[2] and len(texts[0]) == 85
    assert any(verb in texts[0] for verb in ("sees", "follows", "likes", "paints"))
    assert cli("sample", folder, "--prompt", "é")[0] == cli("sample", "nowhere")[0] == 2


def test_configs_typos_and_the_first_line_do_not_wait_for_torch():
    code = """
import sys, mini_transformer.cli as cli
assert cli.main(['train', 'stpes=1']) == 2 and cli.main(['train', '--help']) == 0
sys.modules['torch'] = None
cli.main(['train', 'optim=adamw'])
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "with AdamW at a learning rate of 0.003" in done.stdout and "import of torch halted" in done.stderr


def test_the_training_loss_that_is_shown_is_a_recent_mean_even_after_a_resume(make, capsys):
    config = make("train.steps=40", "run_dir=r")
    stop_at(config, 28)
    losses = [row["loss"] for row in run(config).metrics]
    assert f"Step 30: training loss {sum(losses[25:30]) / 5:.4f}," in capsys.readouterr().out


@pytest.mark.parametrize("command", ["train", "study"])
def test_help_is_short_and_its_keys_are_real(command, capsys):
    with suppress(SystemExit):
        main([command, "--help"])
    text = capsys.readouterr().out
    assert len(text.splitlines()) < 60 and max(map(len, text.splitlines())) <= 80
    keys = re.findall(r"(?m)^  ([a-z][\w.]+=\S+)  ", text)
    assert len(keys) >= 12
    for key in keys:
        if command == "train":
            load_config([key])
        else:
            assert re.split("[.=]", key)[1] in schema_defaults(StudyConfig)
    assert all(name in text for name in presets("study" if command == "study" else "ffn", None))


def test_no_command_imports_more_than_it_needs(tiny):
    """Each of these takes a good part of a second to import, or more."""
    Path("log.csv").write_text("step,loss\n1,3\n2,2\n")
    commands = [
        (["diagnose", "log.csv", "--json"], "scipy"),
        (["prepare", *tiny], "torch"),
        (["params", "ffn=swiglu"], "matplotlib"),
        (["train", *tiny, "train.steps=1", "run_dir=run"], "torch._dynamo"),
        (["export", "run", "out"], "torch._dynamo"),
    ]
    code = f"import sys, mini_transformer.cli as c\nfor words, unneeded in {commands}:\n"
    code += "    assert c.main(words) == 0 and unneeded not in sys.modules, words"
    subprocess.run([sys.executable, "-c", code], check=True)
