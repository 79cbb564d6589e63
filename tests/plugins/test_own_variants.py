"""What a variant may ask for, and what it may not do."""

from pathlib import Path

import pytest
import torch

from helpers import WRITTEN, record, run, scramble, tokens
from mini_transformer import GPT, load_run
from mini_transformer.storage.folder import RunFolder


def test_options_the_layer_and_the_token_ids(make):
    folder = run(make(WRITTEN, "ffn=by_token", "ffn.options.scale=-2.0"))
    assert [block.ffn.given for block in load_run(folder.path).model.blocks] == [(0, 2, 257, -2.0), (1, 2, 257, -2.0)]
    assert (
        folder.metrics[0]["penalty"] == -2 and folder.path != run(make(WRITTEN, "ffn=by_token", "train.steps=20")).path
    )


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ("ffn=factored ffn.options.rnak=2", "Did you mean 'rank'"),
        ("ffn=by_token ffn.options.layer=1", "Choose from: scale"),
        ("ffn=gelu ffn.options.rank=2", "has no options"),
        ("ffn=moe ffn.options.top_k=5", "top_k=5"),
        ("ffn=right ffn.hidden_dropout=0.1", "cannot find the hidden units"),
        ("ffn.layers=[gelu]", "one for each"),
        ("ffn.layers=[gelu,relu] ffn.shared=true", "ffn.layers"),
    ],
)
def test_what_cannot_be_honoured_is_refused(cli, tiny, settings, said):
    status, _, error = cli("train", *tiny, WRITTEN, *settings.split())
    assert status == 2 and said in error


def test_experts_keep_their_options_tokens_and_penalty(make):
    folder = run(make(WRITTEN, "ffn=moe", "ffn.expert=by_token", "ffn.options.scale=3", "ffn.options.balance=0"))
    assert folder.metrics[0]["penalty"] == 3
    keys, options = (run(make("ffn=moe", f"{at}.experts=3", f"{at}.expert=relu")) for at in ("ffn", "ffn.options"))
    assert record(keys.path) == record(options.path)


def test_with_one_expert_a_token_the_loss_trains_the_router(make):
    model, x = GPT(make("ffn=moe", "ffn.top_k=1", "ffn.balance=0"), 257), tokens(2, 17)
    model(x[:, :-1], x[:, 1:])[0].mean().backward()
    assert model.blocks[0].ffn.router.weight.grad.norm() > 1e-4


@pytest.mark.parametrize(
    ("name", "said"),
    [("peeks", "layer 1 of the trained"), ("batch_norm", "training mode"), ("next_token", "new model")],
)
def test_a_variant_that_looks_ahead_gets_no_loss(cli, tiny, name, said):
    for _ in range(2):
        status, out, error = cli("train", *tiny, WRITTEN, f"ffn={name}", "run_dir=run")
        assert status == 2 and "looks ahead" in error and said in error and "Finished" not in out
    assert not Path("run/model.safetensors").exists() and not (RunFolder("run").result or {}).get("val_loss")


def test_looking_back_noise_and_state_are_allowed_and_watching_changes_none(make):
    often, never = (run(make(WRITTEN, "ffn=honest", f"train.eval_every={n}", f"run_dir={n}")) for n in (3, 0))
    assert record(often.path)[3] == record(never.path)[3] and load_run(often.path).model.blocks[0].ffn.calls == 20
    assert run(make(WRITTEN, "ffn=moe", "ffn.expert=fused", "ffn.hidden_dropout=0.3")).result.status == "finished"


@pytest.mark.parametrize("name", ["in_place", "step", "unprobeable"])
def test_probes_never_end_a_run(make, capsys, name):
    folder = run(make(WRITTEN, f"ffn={name}"))
    assert folder.result.status == "finished"
    if name == "unprobeable":
        assert capsys.readouterr().out.count("cannot be probed") == 1
    else:
        assert folder.probes[0]["gate_saturation"] == pytest.approx(1 if name == "step" else 0.5, abs=0.15)


FAULTY = """import sys
from mini_transformer import PlainFFN, register_ffn
{}
@register_ffn("faulty")
class Faulty(PlainFFN):
    def activation(self, x):
        return {}
"""


@pytest.mark.parametrize(
    ("top", "value", "said"),
    [
        ("sys.exit()", "x", "own.py, line 3: SystemExit"),
        ("def (", "x", "own.py, line 3: SyntaxError"),
        ("", "x.nonsense()", "own.py, line 7: AttributeError"),
        ("", "sys.exit(0)", "own.py, line 7: SystemExit"),
        ("", "x if len(x) != 4 else 1 / 0", "own.py, line 7: ZeroDivisionError"),
        ("", "x.sigmoid().mul_(2)", "own.py"),
    ],
)
def test_an_error_in_a_variant_names_its_place(cli, tiny, top, value, said):
    Path("own.py").write_text(FAULTY.format(top, value))
    status, _, error = cli("train", *tiny, "ffn=faulty", "ffn.module=own.py")
    assert status == 2 and said in error and error.count("\n") == 1


def test_a_variant_for_each_layer(make):
    folder = run(make("model.n_layers=3", "ffn.layers=[swiglu,none,gelu]"))
    assert [type(block.ffn).__name__ for block in load_run(folder.path).model.blocks] == ["SwiGLU", "NoFFN", "GELU"]
    assert folder.result.ffn_hidden == [85, 0, 128] and {row["layer"] for row in folder.probes} == {0, 2}
    assert record(run(make("ffn.layers=[relu,relu]")).path) == record(run(make("ffn=relu")).path)


def test_hidden_dropout_drops_hidden_units_in_training_only(make):
    ffn, seen = GPT(make("ffn=swiglu", "ffn.hidden_dropout=0.25"), 257).blocks[0].ffn, []
    ffn.down.register_forward_hook(lambda _, given, made: seen.append((given[0] == 0).float().mean().item()))
    assert ffn(torch.randn(8, 16, 32)).all() and ffn.eval()(torch.randn(8, 16, 32)).all()
    assert seen == [pytest.approx(0.25, abs=0.03), 0]


@torch.no_grad()
def test_post_norm_equals_torchs_encoder_layer(make):
    ours = scramble(GPT(make("arch=gpt2", "arch.norm_position=post", "ffn=relu"), 257)).blocks[0]
    theirs, attention = torch.nn.TransformerEncoderLayer(32, 2, 128, 0.0, batch_first=True), ours.attention
    for kind in "weight", "bias":
        fused = torch.cat([getattr(part, kind) for part in (attention.query, attention.key, attention.value)])
        getattr(theirs.self_attn, f"in_proj_{kind}").copy_(fused)
    pairs = {theirs.self_attn.out_proj: attention.out, theirs.linear1: ours.ffn.up, theirs.linear2: ours.ffn.down}
    for layer, source in (pairs | {theirs.norm1: ours.attention_norm, theirs.norm2: ours.ffn_norm}).items():
        layer.load_state_dict(source.state_dict())
    x, mask = torch.randn(2, 9, 32), torch.nn.Transformer.generate_square_subsequent_mask(9)
    torch.testing.assert_close(ours(x, None)[0], theirs(x, mask))


def test_sandwich_norm(make):
    block, x = scramble(GPT(make("arch.norm_position=sandwich"), 257)).blocks[0], torch.randn(2, 5, 32)

    def norm(x, layer):
        return torch.nn.functional.rms_norm(x, (32,), layer.weight, 1e-5)

    mid = x + norm(block.attention(norm(x, block.attention_norm), None), block.attention_out_norm)
    torch.testing.assert_close(block(x, None)[0], mid + norm(block.ffn(norm(mid, block.ffn_norm)), block.ffn_out_norm))


@pytest.mark.parametrize("position", ["post", "sandwich"])
def test_other_norm_positions_learn(make, position):
    folder = run(make(f"arch.norm_position={position}", "train.steps=50", "optim.lr=0.02", "train.eval_every=0"))
    assert folder.result.val_loss < 1.5 and len(folder.probes) == 2
