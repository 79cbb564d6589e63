"""Stock transformers classes are the independent implementation that the whole model is held against."""

import errno
import json
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from tokenizers import processors
from transformers import AutoModelForCausalLM, AutoTokenizer

from helpers import ROOT, run, scramble, tokens
from mini_transformer import GPT, InputError, PlainFFN, load_run, register_ffn
from mini_transformer.data.tokenizer import train_bpe
from mini_transformer.tools.export import convert, export_run

NO_NORM = "arch.qk_norm=false"


@pytest.mark.parametrize(
    ("overrides", "family"),
    [
        ("arch=gpt2", "GPT2"),
        ("arch=gpt2 ffn=gelu_tanh arch.tie_embeddings=false", "GPT2"),
        ("arch=nanogpt ffn=relu", "GPT2"),
        *((f"ffn={name} {NO_NORM}", "Llama") for name in ("swiglu", "geglu", "reglu", "glu", "bilinear")),
        (f"ffn=swiglu {NO_NORM} arch.bias=true arch.tie_embeddings=true ffn.gain=0.4", "Llama"),
        ("ffn=swiglu", "Qwen3"),
        ("ffn=swiglu arch.init=local", "Qwen3"),
        ("ffn=swiglu ffn.shared=true ffn.gain=2", "Qwen3"),
        *((f"ffn={name} {NO_NORM}", "Arcee") for name in ("relu2", "silu", "linear")),
        (f"ffn=relu {NO_NORM} arch.bias=true", "Arcee"),
        ("ffn=gelu", "Apertus"),
        ("ffn.layers=[swiglu,swiglu] arch.base_width=8 ffn.hidden_dropout=0.1", "Qwen3"),
        ("arch=gpt2 arch.base_width=8 ffn.gain=2.5", "GPT2"),
        ("ffn=xielu ffn.gain=3", "Apertus"),
    ],
)
def test_logits_match(make, overrides, family):
    stored = load_run(run(make(*overrides.split(), "train.steps=1", "train.diagnostics=false")).path)
    scramble(stored.model)
    export_run(stored, Path("out"))
    theirs, loading = AutoModelForCausalLM.from_pretrained("out", output_loading_info=True)
    assert type(theirs).__name__.startswith(family) and not any(loading.values())
    x = tokens(3, 16)
    torch.testing.assert_close(theirs(x).logits, stored.model(x), atol=1e-4, rtol=0)


@pytest.mark.parametrize("tokenizer", ["tokenizer=char", "tokenizer=bytes", "tokenizer=bpe tokenizer.vocab_size=280"])
@pytest.mark.parametrize("arch", ["gpt2", "modern"])
def test_the_exported_tokenizer_and_greedy_text_match(make, cli, tokenizer, arch):
    folder, prompt = (
        run(make(*tokenizer.split(), f"arch={arch}", "ffn=" + {"gpt2": "gelu", "modern": "swiglu"}[arch])).path,
        "the cat",
    )
    assert cli("export", folder, "out")[0] == 0
    theirs = AutoTokenizer.from_pretrained("out")
    assert theirs(prompt).input_ids == load_run(folder).tokenizer.encode(prompt).ids
    ids = AutoModelForCausalLM.from_pretrained("out").generate(**theirs(prompt, return_tensors="pt"), max_new_tokens=8)
    assert cli("sample", folder, "--prompt", prompt, "--tokens=8", "--temperature=0")[1] == theirs.decode(ids[0]) + "\n"
    status, _, error = cli("export", folder, "out")
    assert status == 2 and "not empty" in error


@pytest.mark.parametrize(
    ("overrides", "named"),
    [
        *((f"ffn={name}", name) for name in ("moe", "polynorm", "swiglu_clamped", "none")),
        ("ffn.layers=[gelu,relu]", "ffn.layers"),
        *((f"arch.norm_position={place}", place) for place in ("post", "sandwich")),
        ("arch.parallel=true", "arch.parallel"),
        ("arch.macaron=true", "arch.macaron"),
        ("arch.local_mixing=true", "arch.local_mixing"),
        ("ffn.ratio=[2,4]", "ffn.ratio"),
        ("arch=gpt2 ffn=swiglu", "swiglu"),
        ("arch.position=learned", "arch.position"),
        ("ffn.bias=true", "ffn.bias"),
    ],
)
def test_the_rest_are_refused_by_name(make, overrides, named):
    with pytest.raises(InputError, match=named):
        convert(GPT(make(*overrides.split()), 257))


def test_the_exported_tokenizer_adds_no_token_that_training_did_not(make, cli):
    tokenizer = train_bpe([], 257)
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<|endoftext|> $A", special_tokens=[("<|endoftext|>", 0)]
    )
    tokenizer.save("with_bos.json")
    assert cli("export", run(make("tokenizer=pretrained", "tokenizer.name=with_bos.json")).path, "out")[0] == 0
    assert AutoTokenizer.from_pretrained("out")("cat").input_ids == tokenizer.encode("cat").ids[1:]


def test_an_export_that_fills_the_disk_can_be_repeated(make, cli, monkeypatch):
    folder, real = run(make("train.steps=1")).path, Path.replace

    def replace(path, target):
        if target.name == "config.json":
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace)
        assert "repeat the command" in cli("export", folder, "out")[2]
    assert cli("export", folder, "out")[0] == 0


AWAY = """
import sys, torch
sys.modules["mini_transformer"] = sys.modules["hydra"] = None  # as where they are not installed
from transformers import AutoModelForCausalLM, AutoTokenizer
for folder in sys.argv[1:]:
    model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
    model.save_pretrained(f"{folder}-again")
    again = AutoModelForCausalLM.from_pretrained(f"{folder}-again", trust_remote_code=True)
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=True)
    prompt = tokenizer("the cat", return_tensors="pt")
    text = tokenizer.decode(model.generate(**prompt, max_new_tokens=20, do_sample=False, eos_token_id=None)[0])
    ids = prompt.input_ids
    losses = [model(ids, labels=ids, **more).loss for more in ({}, {"num_items_in_batch": 60})]  # as Trainer calls it
    torch.save([model(ids).logits, again(ids).logits, text, losses], f"{folder}.pt")
"""
TABLE = """import torch
from helper.shapes import squash
from mini_transformer import PlainFFN, register_ffn
@register_ffn("table")
class Table(PlainFFN):
    def __init__(self, d_model, hidden, bias, layer, gain=1):
        super().__init__(d_model, hidden, bias)
        self.gain, self.steps, self.shift = gain + layer, 0, torch.randn(hidden)
        self.register_buffer("scale", torch.rand(hidden), persistent=False)
    def activation(self, x):
        return squash(x + self.shift) * self.scale * (self.gain + self.steps)
    def after_step(self):
        self.steps += 1
"""


def test_with_its_code_any_model_loads_without_this_package(make, cli):
    @register_ffn("typed")
    class Typed(PlainFFN):
        def activation(self, x):
            return x.sin()

    Path("helper").mkdir()
    Path("helper/shapes.py").write_text("from .inner import squash")
    Path("helper/inner.py").write_text("def squash(x):\n    return x.tanh()")
    Path("table.py").write_text(TABLE)
    parts = ",".join(str(ROOT / "docs" / "examples" / name) for name in ("dyt.py", "gated_attention.py", "lion.py"))
    models = {
        "moe": "ffn=moe arch=gpt2 arch.macaron=true ffn.shared=true arch.base_width=16",
        "parts": f"ffn.module=[{parts},table.py] arch.norm=dyt arch.attention=gated optim.name=lion "
        "ffn.layers=[table,moe] ffn.expert=table ffn.options.gain=2",
        "typed": "ffn=typed",
    }
    for name, settings in models.items():
        run(make(*settings.split(), "train.steps=3", f"run_dir=runs/{name}"))
        assert "--with-code" in cli("export", f"runs/{name}", name)[2]
        status, _, error = cli("export", f"runs/{name}", name, "--with-code")
        assert status == 0, error
    shutil.rmtree("helper")
    subprocess.run([sys.executable, "-c", AWAY, *models], check=True, env=os.environ | {"HF_HOME": "home"})
    for name in models:
        ours, (logits, saved_again, text, losses) = load_run(f"runs/{name}"), torch.load(f"{name}.pt")
        expected = ours.model(ids := torch.tensor([ours.tokenizer.encode("the cat").ids]))
        total = torch.nn.functional.cross_entropy(expected[0, :-1], ids[0, 1:], reduction="sum")
        torch.testing.assert_close(losses, [total / 6, total / 60])
        torch.testing.assert_close([logits, saved_again], [expected] * 2)
        assert text == ours.generate("the cat", tokens=20, temperature=0)
    assert cli("sample", "runs/moe", "--prompt=a", "--tokens=100")[1] == load_run("runs/moe").generate("a") + "\n"


LAZY = """import torch
from mini_transformer import Attention, register_attention
@register_attention("lazy")
class Lazy(Attention):
    def __init__(self, d_model, n_heads):
        super().__init__(d_model, n_heads)
        self.made_for, self.steps = 0, 0
        {start}
    def after_step(self):
        self.steps += 1
    def forward(self, x, rotate):
        if {is_stale}:
            self.made_for, self.table = x.shape[1], {table}
        return super().forward(x, rotate) * self.table[0][: x.shape[1], None] * self.steps
"""
RAMP = "torch.arange(x.shape[1])[None].cos()"


@pytest.mark.parametrize(
    ("start", "is_stale", "table"),
    [
        ("self.table = None", "self.made_for != x.shape[1]", f"({RAMP}[0], None)"),
        ("self.register_buffer('table', torch.ones(1, 2), persistent=False)", "self.made_for < x.shape[1]", RAMP),
        ("self.table = torch.ones(1, 16)", "not self.made_for", "x.detach().std() * torch.rand(1, 16)"),  # no cache
    ],
)
def test_a_table_that_is_built_at_the_first_call(make, cli, start, is_stale, table):
    Path("lazy.py").write_text(LAZY.format(start=start, is_stale=is_stale, table=table))
    folder = run(make("ffn.module=lazy.py", "arch.attention=lazy", "train.steps=2", "train.diagnostics=false")).path
    assert cli("export", folder, "out", "--with-code")[0] == 0
    exported = runpy.run_path("out/builder.py")["build"](json.loads(Path("out/config.json").read_text())["recipe"])
    torch.nn.ModuleDict({"model": exported}).eval().load_state_dict(load_file("out/model.safetensors"))
    ours = load_run(folder).model
    for length in 5, 16, 7:
        torch.testing.assert_close(exported(tokens(2, length)), ours(tokens(2, length)))
