"""An FFN runs as its author wrote it."""

from pathlib import Path

import pytest
import torch
from torch import nn

from helpers import run, shared
from mini_transformer import GPT, InputError, load_run, register_ffn
from mini_transformer.data.batches import training_batch
from mini_transformer.data.cache import prepare
from mini_transformer.fairness.accounting import measure, treatment_notes
from mini_transformer.model.ffn import GELU

PUBLISHED = f"ffn.module={Path(__file__).with_name('as_published.py')}"


@pytest.fixture
def build(make):
    return lambda name, *more: GPT(make(PUBLISHED, f"ffn={name}", *more), 257)


@pytest.mark.parametrize("name", ["short", "starred", "late_bias"])
def test_bias_reaches_a_parameter_that_means_it(build, name):
    assert [build(name, f"arch.bias={bias}").blocks[0].ffn.a.bias is not None for bias in (0, 1)] == [False, True]


@pytest.mark.parametrize(("name", "default"), [("late_bias", None), ("a_rate", 0), ("a_flag", True), ("multiple", 0)])
def test_bias_reaches_no_other(build, name, default):
    assert all(build(name, f"arch.bias={bias}").blocks[0].ffn.seen == {"third": default} for bias in (0, 1))


def test_a_required_argument_that_nothing_fills_is_refused(build):
    with pytest.raises(InputError, match="Nothing fills `beta` of ffn=beta. Set ffn.options.beta"):
        build("beta")
    assert build("beta", "ffn.options.beta=1.7").blocks[0].ffn.seen == {"third": 1.7}


def test_bias_may_be_left_out_and_a_third_argument_is_an_option(make, build):
    for name in "no_bias", "multiple":
        assert abs(measure(make(PUBLISHED, f"ffn={name}"), 257).ffn_match_error) < 0.01
    assert build("a_rate", "ffn.options.p=0.5").blocks[0].ffn.seen == {"third": 0.5}
    assert build("needs_rank", "ffn.options.rank=3", "ffn.hidden=8").blocks[0].ffn.a.out_features == 11


def test_a_refusal_shows_the_function_to_write(build):
    for name in "only_a_rate", "needs_rank":
        with pytest.raises(InputError, match=r"def build\(d_model, hidden, bias\)"):
            build(name)
    with pytest.raises(InputError, match="takes `mult`"):
        build("multiple", "ffn.hidden=64")
    with pytest.raises(InputError, match="must be one number"):
        build("returns_logits")


def test_an_unmatched_variant_is_flagged_everywhere(cli, tiny):
    settings = *tiny, PUBLISHED, "ffn.ratio=2", "train.steps=2"
    study = "study.variants=[gelu,fixed]", "study.lrs=0.01", "study.seeds=1", "study.workers=1", "study.dir=study"
    said = [cli(command, *settings, "ffn=fixed")[1] for command in ("params", "train")]
    said += [cli("study", *settings, *study)[1].partition("validation loss")[0], Path("study/table.md").read_text()]
    assert all("ignores" in text and "+100.0% parameters" in text for text in said[:3]) and "ignores" in said[3]


@pytest.mark.parametrize(
    ("arm", "said"),
    [
        ("{ffn: fixed, ffn.ratio: 2}", "ignores `hidden`"),
        ("{ffn: fixed, ffn.ratio: 2, ffn.match: none}", None),
        ("{ffn: swiglu, ffn.multiple_of: 128}", "+50.0% off"),
        ("{ffn: swiglu, ffn.hidden: 128}", None),
        ("{ffn: swiglu, ffn.ratio: 8}", None),
    ],
)
def test_a_size_that_is_off_gets_no_verdict_unless_the_user_set_it(study, arm, said):
    Path("s.yaml").write_text(f"variants: {{relu:, arm: {arm}}}")
    row = study("study=s.yaml", PUBLISHED, "train.steps=2", "study.report=false").results[1]
    assert (row["verdict"] == "no verdict") == bool(said) and (said or "") in (row["reason"] or "")


def with_values(fill):
    def build(d_model, hidden):
        ffn = GELU(d_model, hidden, False)
        with torch.no_grad():
            fill(ffn.up.weight)
        return ffn

    register_ffn("filled")(build)


DESIGNED = {
    "zero": nn.init.zeros_,
    "identity": nn.init.eye_,
    "identity with noise": lambda w: nn.init.eye_(w).add_(0.02 * torch.randn_like(w)),
    "orthogonal": lambda w: nn.init.orthogonal_(w, gain=3),
    "sparse": lambda w: nn.init.sparse_(w, 0.5),
    "positive": nn.init.uniform_,
    "low rank": lambda w: w.copy_(torch.randn(len(w), 4) @ torch.randn(4, w.shape[1])),
    "mirrored": lambda w: w[len(w) // 2 :].copy_(-w[: len(w) // 2]),
}
PLAIN = {
    "normal": lambda w: nn.init.normal_(w, std=1e-6),
    "truncated": lambda w: nn.init.trunc_normal_(w, std=0.02),
    "xavier": nn.init.xavier_uniform_,
    "scaled default": lambda w: w.mul_(7),
    "by hand": lambda w: w.copy_((torch.rand_like(w) * 2 - 1) / 8),
}


@pytest.mark.parametrize("values", [*DESIGNED, *PLAIN])
def test_initial_values_that_are_part_of_a_design_are_not_redrawn_unasked(make, values):
    with_values((DESIGNED | PLAIN)[values])
    redrawn = GPT(make("ffn=filled", "ffn.init=standard"), 257).state_dict()
    torch.testing.assert_close(redrawn, GPT(make(), 257).state_dict())
    if values in PLAIN:
        torch.testing.assert_close(GPT(make("ffn=filled"), 257).state_dict(), redrawn)
    else:
        with pytest.raises(InputError, match="up.weight values that may be part of its design"):
            GPT(make("ffn=filled"), 257)


def test_the_choice_of_initial_values_is_asked_for_before_anything_trains(cli, tiny):
    for command in ["train", "ffn=orthogonal"], ["study", "study.variants=[gelu,orthogonal]"]:
        status, _, error = cli(*command, PUBLISHED, *tiny)
        assert status == 2 and "ffn.init=own" in error and "ffn.init=standard" in error and not list(Path().iterdir())


def test_own_initial_values_are_kept(build):
    own, standard = build("orthogonal", "ffn.init=own"), build("gelu")
    up = own.blocks[0].ffn.up
    torch.testing.assert_close(up.weight.T @ up.weight, torch.eye(32))
    assert up.bias.eq(1).all() and not treatment_notes(own) and torch.equal(own.head.weight, standard.head.weight)


@pytest.mark.parametrize("as_expert", [False, True])
def test_three_ways_to_give_a_penalty_train_alike(make, as_expert):
    def metrics(name):
        choice = ["ffn=moe", f"ffn.expert={name}", "ffn.experts=2"] if as_expert else [f"ffn={name}"]
        rows = run(make(PUBLISHED, *choice, "train.steps=4")).metrics
        return [row[key] for row in rows for key in ("loss", "penalty")]

    expected = metrics("by_method")
    assert expected[1] > 0.1
    assert all(metrics(name) == pytest.approx(expected, rel=1e-4) for name in ("by_storing", "by_returning"))


@pytest.mark.parametrize("name", ["peeks_with_gradients", "peeks_through_penalty"])
def test_looking_ahead_is_sought_as_training_calls_the_block(make, name):
    with pytest.raises(InputError, match="looks ahead"):
        run(make(PUBLISHED, f"ffn={name}"))


def test_reading_earlier_positions_is_stored_and_cautioned(study):
    found = study(PUBLISHED, "study.variants=[gelu,shifted,own_forward]", "study.seeds=1", "arch.local_mixing=true")
    assert [arm.example.result.mixes_positions for arm in found.arms] == [False, True, False]
    assert [caution.split()[0] for caution in found.cautions if "not position-wise" in caution] == ["shifted"]
    probe = found.arms[2].example.folder.probes[0]
    assert probe["gate_saturation"] is None and probe["max_activation"] > 0


def test_after_step_gives_one_result_with_accumulation_and_checkpointing(make, capsys):
    ways = [], ["train.micro_batch_size=1"], ["train.micro_batch_size=2", "train.activation_checkpointing=true"]
    runs = [run(make(PUBLISHED, "ffn=balanced", "train.steps=8", f"run_dir={i}", *way)) for i, way in enumerate(ways)]
    for folder in runs:
        assert folder.result.test_loss == pytest.approx(runs[0].result.test_loss, abs=1e-4)
        ffn = load_run(folder.path).model.blocks[0].ffn
        assert ffn.seen.sum() == 2 * 8 * 4 * 16 and ffn.offset.any()  # two experts for each token trained on
    assert "own state" not in capsys.readouterr().out


def test_state_that_feeds_back_within_a_step_gets_a_message(make):
    settings = PUBLISHED, "ffn=balanced", "ffn.options.in_forward=true", "train.steps=1"
    with pytest.raises(InputError, match="wrong gradient"):
        run(make(*settings, "train.activation_checkpointing=true"))
    assert (
        "micro_batch_size" in run(make(*settings, "train.micro_batch_size=1")).result.ffn_treatment["notes"][0]["fact"]
    )


def test_tensor_roles(make, build):
    roles = build("balanced").roles
    router, expert = roles["blocks.1.ffn.router.weight"], roles["blocks.1.ffn.experts.0.up.weight"]
    assert (router.optimizer, router.lr, router.decays, expert.optimizer) == ("adamw", 0.1, False, "muon")

    def declaring(roles):
        register_ffn("declares")(type("Declares", (GELU,), {"tensor_roles": roles, "__module__": __name__}))
        return make("ffn=declares", "arch.bias=true", "optim=adamw", "optim.schedule=constant", "train.steps=1")

    config = declaring({"up.*": {"lr": 0.25}, "down.*": {"lr": 0}, "gate.*": {"lr": 2}})
    before, after = GPT(config, 257).blocks[0].ffn, load_run(run(config).path).model.blocks[0].ffn
    assert (after.up.weight - before.up.weight).abs().max().item() == pytest.approx(0.25 * config.optim.lr, rel=1e-3)
    assert torch.equal(after.down.weight, before.down.weight)
    assert "'gate.*' of tensor_roles matches no tensor" in treatment_notes(GPT(config, 257))[0].fact
    for roles, said in ({"up.*": {"rate": 1}}, "rate=1"), ({"*": {"optimizer": "muon"}}, "only a matrix"):
        with pytest.raises(InputError, match=said):
            GPT(declaring(roles), 257)


def test_an_lr_of_0_trains_as_a_frozen_tensor_does(make):
    register_ffn("declared")(type("Declared", (GELU,), {"tensor_roles": {"up.*": {"lr": 0}}, "__module__": __name__}))
    config = make("ffn=declared", "train.steps=1")
    model, batch = GPT(make(), 257), torch.from_numpy(training_batch(prepare(config).tokens("train"), config, 1))
    model(batch[:, :-1], batch[:, 1:])[0].mean().backward()
    trained = torch.cat([weight.grad.flatten() for name, weight in model.named_parameters() if ".up." not in name])
    assert run(config).metrics[0]["grad_norm"] == pytest.approx(trained.norm().item(), rel=1e-5)


@pytest.mark.parametrize(
    ("units", "settings", "width"),
    [
        (lambda hidden: -(-hidden // 4) * 4, "", 128),
        (lambda hidden: -(-hidden // 48) * 48, "", 144),
        (lambda hidden: -(-hidden // 64) * 64, "ffn.multiple_of=8", 128),
        (lambda hidden: -(-hidden // 32) * 32, "ffn.match=flops", 128),
        (lambda hidden: max(hidden // 4, 1) * 4, "", 128),
    ],
)
def test_an_ffn_that_rounds_its_width_gets_one_that_wastes_nothing(make, units, settings, width):
    register_ffn("rounds")(lambda d_model, hidden: GELU(d_model, units(hidden), False))
    assert GPT(make("ffn=rounds", *settings.split()), 257).widths == [width] * 2


def test_an_error_about_16_bits_names_the_precision(make):
    @register_ffn("numpy")
    class Numpy(GELU):
        def forward(self, x):
            self.up(x).detach().numpy()
            return super().forward(x)

    with pytest.raises(InputError, match="BFloat16.*precision=fp32"):
        run(make("ffn=numpy", "precision=bf16"))


D, H = 32, 16
MULTIPLY_ADDS = {
    **dict.fromkeys(("attention", "grouped", "distances", "manhattan", "softened"), 2 * D * H),
    **{"bag": D * H + 2 * D, "bilinear_form": H * D * D + H * D, "vector": D, "by_hand": H * D},
}


@pytest.mark.parametrize("name", MULTIPLY_ADDS)
def test_no_matrix_product_is_free_in_silence(build, name):
    model = build(name, f"ffn.hidden={H}")
    assert model.specs[0].traced.flops == 2 * MULTIPLY_ADDS[name]
    assert any("No FLOPs are counted for w.0" in note.fact for note in treatment_notes(model)) == (name == "by_hand")


def test_roles_and_widths_behind_other_products(build):
    assert [use.kind for use in build("attention").specs[0].traced.uses.values()] == ["matrix", "matrix"]
    assert build("shifts").roles["blocks.0.ffn.w.1"].use.kind == "bias"
    assert build("grouped", "ffn.match=flops").widths == [128, 128]


CASES = "textbook by_multiple third_is_out fixed_width orthogonal stored_penalty returns_penalty own_forward"


@pytest.mark.slow
@pytest.mark.parametrize("name", [*CASES.split(), "stacked_bias", "token_shift", "key_value", "grouped"])
def test_the_collected_cases_train(make, name):
    chosen = ["ffn.init=own"] if name == "orthogonal" else []
    folder = run(make(f"ffn.module={shared('cases/variants.py')}", f"ffn={name}", "train.steps=2", *chosen))
    assert folder.result.status == "finished" and folder.probes and folder.logits
    assert abs(folder.result.ffn_match_error) < 0.02 and folder.result.mixes_positions == (name == "token_shift")
