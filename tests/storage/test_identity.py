"""A result belongs to the code and settings that it names."""

import shutil
import sys
from copy import deepcopy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from helpers import STORED, run, stop_at, tokens
from mini_transformer import GPT, InputError, PlainFFN, load_config, load_run, register_ffn
from mini_transformer.config.schema import OPTIONS, Config, schema_defaults
from mini_transformer.config.values import stored_settings
from mini_transformer.plugins.lookup import find_variants
from mini_transformer.storage.folder import RunFolder

FILES = {
    "mine/own.py": """import functools, importlib, json, os, pathlib
import torch, torch.nn.functional as F
from mini_transformer import PlainFFN, register_ffn
from helper import shift
from .near import NEAR
import package.inner

ACT, SETTINGS, TENSOR = F.mish, {"gain": 1.0}, torch.tensor(1.25)
LEAKY = functools.partial(F.leaky_relu, negative_slope=0.1)
READ = json.loads(pathlib.Path(__file__).with_name("data.json").read_text())["value"]
FROM_ENV = float(os.environ.get("OWN_GAIN", 1))
dynamic = importlib.import_module("dyn" + "amic")

@register_ffn("own")
class Own(PlainFFN):
    def activation(self, x, power=1):
        import lazy
        gain = SETTINGS["gain"] * TENSOR * READ * FROM_ENV * NEAR * package.inner.one() * dynamic.one() * lazy.one()
        return gain * LEAKY(ACT(shift(x))) ** power
""",
    "mine/helper.py": "from deeper import STEP\ndef shift(x): return x + STEP()",
    "mine/deeper.py": "def STEP(): return 0.5",
    "mine/near.py": "NEAR = 1",
    "mine/package/__init__.py": "",
    **dict.fromkeys(("mine/package/inner.py", "mine/dynamic.py", "mine/lazy.py"), "def one(): return 1"),
    "mine/data.json": '{"value": 1}',
}
OWN = "ffn=own", "ffn.module=mine/own.py", "train.steps=2"


@pytest.fixture
def project():
    for name, text in FILES.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)


def edit(name, old, new):
    assert old in Path(name).read_text()
    Path(name).write_text(Path(name).read_text().replace(old, new))


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        *(("own.py", *change) for change in [("F.mish", "F.relu"), ('"gain": 1.0', '"gain": 2.0'), ("1.25", "1.75")]),
        *(("own.py", *change) for change in [("=0.1", "=0.9"), ("power=1", "power=2")]),
        *((name, "1", "2") for name in ("near.py", "package/inner.py", "dynamic.py", "lazy.py", "data.json")),
        ("helper.py", "+", "-"),
        ("deeper.py", "0.5", "0.7"),
    ],
)
def test_every_edit_gives_a_new_run(make, project, file, old, new):
    before = run(make(*OWN, "train.steps=2"))
    edit(f"mine/{file}", old, new)
    after = run(make(*OWN, "train.steps=2"))
    assert after.path != before.path and after.result.val_loss != before.result.val_loss


def test_the_files_place_and_name_do_not_count(make, project):
    digest = find_variants(make(*OWN)).code.code_hash
    shutil.copytree("mine", "moved")
    sys.path.remove(str(Path("mine").absolute()))
    Path("moved/own.py").rename("moved/my ffn.v2.py")
    assert find_variants(make(*OWN, "ffn.module=moved/my ffn.v2.py")).code.code_hash == digest


def test_a_run_loads_with_the_code_that_it_had(make, project):
    path, x = run(make(*OWN)).path, tokens(1, 8)
    logits = load_run(path).model(x)
    edit("mine/own.py", "F.mish", "F.relu")
    edit("mine/lazy.py", "1", "2")
    run(make(*OWN))
    for file in Path("mine").rglob("*.py"):
        file.unlink()
    shutil.move(path, "elsewhere")
    assert torch.equal(load_run("elsewhere").model(x), logits)
    again = run(load_config(["experiment=elsewhere/config.yaml"]))
    assert again.path == path and again.result.val_loss == RunFolder("elsewhere").result.val_loss
    edit("mine/data.json", "1", "2")
    with pytest.raises(InputError, match="no longer gives its stored logits"):
        _ = load_run("elsewhere").model


CELL = """
import torch, torch.nn.functional as F
from mini_transformer import PlainFFN, register_ffn
ACT, SETTINGS = F.mish, {"gain": torch.tensor(1.0)}

@register_ffn("typed")
class Typed(PlainFFN):
    def activation(self, x):
        return SETTINGS["gain"] * ACT(x)
"""


def test_a_class_typed_in_a_notebook(make):
    def train_typed(cell=None):
        if cell:
            exec(compile(CELL, cell, "exec"), names)
        return run(make("ffn=typed", "train.steps=2")).path

    names, x = {"__name__": "__main__"}, tokens(1, 8)
    first = train_typed("<cell 1>")
    logits = load_run(first).model(x)
    assert train_typed("<cell 7>") == first
    names["SETTINGS"]["gain"] += 1
    second = train_typed()
    assert torch.equal(load_run(first).model(x), logits)
    names["ACT"] = F.relu  # which loading the old run must not have cut off from the class
    assert len({first, second, train_typed()}) == 3


def test_a_class_that_cannot_be_copied_is_never_reused(make, capsys):
    stream = (n for n in range(3))
    register_ffn("odd")(type("Odd", (PlainFFN,), {"activation": lambda self, x: stream and x, "__module__": __name__}))
    assert run(make("ffn=odd", "train.steps=1")).path != run(make("ffn=odd", "train.steps=1")).path
    assert "never reused" in capsys.readouterr().out


def test_every_key_has_a_meaning_in_the_oldest_config():
    keys = {key for key in schema_defaults(Config) if key not in OPTIONS}
    assert set(stored_settings(STORED / "format-1" / "finished")) == keys


def test_a_config_that_was_used_stays_the_callers_to_edit(make):
    config = make("train.steps=1")
    model = GPT(config, 257)
    config.optim.lr = 0.5
    before = deepcopy(config)
    stored = load_run(run(config).path).config
    assert config == before and (model.config.optim.lr, stored.optim.lr) == (0.01, 0.5)
    stored.seed = 1
    assert run(stored).config.seed == 1


def test_whether_a_run_has_diverged_does_not_depend_on_diagnostics(make):
    unstable = "arch=gpt2 optim=adamw optim.clip=0 optim.warmup=120 optim.lr=3 train.steps=120 train.eval_every=0"
    on, off = (run(make(*unstable.split(), f"train.diagnostics={b}", f"run_dir={b}")) for b in (True, False))
    assert on.result.status == off.result.status == "diverged"
    assert on.events[-1]["reason"] == "the loss stays far above its best" and off.events == on.events[-1:]


def test_init_from(make, text_file, cli, tiny):
    first = run(make("tokenizer=char", "train.steps=40", "run_dir=first"))
    Path("other.txt").write_text(text_file.read_text().replace("queen", "cat")[:9000])
    more = run(make("init_from=first", "data.path=other.txt"))
    assert more.metrics[0]["loss"] < first.metrics[-1]["loss"] + 0.5 < first.metrics[0]["loss"]
    assert more.result.data["tokenizer"] == first.result.data["tokenizer"] and more.config.tokenizer.kind == "char"
    run(make("tokenizer=char", "seed=1", "run_dir=first", "overwrite=true"))
    assert run(make("init_from=first", "data.path=other.txt")).path != more.path
    assert "trained with ffn.name=gelu" in cli("train", *tiny, "init_from=first", "ffn=relu", "train.steps=1")[1]
    Path("foreign.txt").write_text("é" * 900)
    refusals = {
        "ffn.ratio=2": "ffn.up.weight is (128, 32) there",
        "model.n_layers=1": "absent here",
        "model.n_heads=4": "n_heads",
    }
    for change, said in (refusals | {"data.path=foreign.txt": "é", "init_from=nowhere": "not a run folder"}).items():
        status, _, error = cli("train", *tiny, "init_from=first", change)
        assert status == 2 and said in error


def test_init_from_takes_a_stopped_runs_checkpoint(make):
    stop_at(make("train.steps=40", "run_dir=stopped"), 30)
    assert (
        run(make("init_from=stopped", "train.steps=1")).metrics[0]["loss"] < RunFolder("stopped").metrics[0]["loss"] - 1
    )
