from pathlib import Path

import pytest
import torch

from helpers import WRITTEN, run, scramble, tokens
from mini_transformer import GPT, InputError
from mini_transformer.fairness.accounting import measure
from mini_transformer.report.methods import methods as write_methods

MIXING = "arch.local_mixing=true"


@pytest.mark.parametrize("length", [1, 2, 7])
@pytest.mark.parametrize("settings", ["ffn=linear", "ffn=moe", "arch.parallel=true", "arch.norm_position=sandwich"])
def test_an_ffn_gets_quarters_of_its_input_from_the_positions_before(make, settings, length):
    block, seen = scramble(GPT(make(MIXING, settings), 257)).blocks[0], {}
    block.ffn_norm.register_forward_hook(lambda _, given, made: seen.update(normed=made))
    block.ffn.register_forward_pre_hook(lambda _, given: seen.update(given=given[0]))
    block(torch.randn(2, length, 32), None)
    for position in range(length):
        for channel, delay in enumerate([0] * 16 + [1] * 8 + [2] * 8):
            expected = seen["normed"][:, position - delay, channel] if position >= delay else torch.zeros(2)
            assert torch.equal(seen["given"][:, position, channel], expected)


@pytest.mark.parametrize("settings", ["arch=gpt2", "arch.norm_position=post", "arch.macaron=true"])
def test_a_prefix_has_the_logits_that_it_has_in_the_whole_text(make, settings):
    model, x = scramble(GPT(make(MIXING, settings), 257)).double(), tokens(2, 16)
    for length in 1, 2, 9:
        torch.testing.assert_close(model(x[:, :length]), model(x)[:, :length])


def test_it_changes_no_size_and_no_initial_weight(make):
    assert measure(make(MIXING), 257) == measure(make(), 257)
    torch.testing.assert_close(GPT(make(MIXING), 257).state_dict(), GPT(make(), 257).state_dict(), rtol=0, atol=0)


def test_a_run_samples_and_a_variant_that_looks_ahead_is_still_refused(make, cli):
    folder = run(make(MIXING, "train.steps=4"))
    assert cli("sample", folder.path, "--tokens=20")[0] == 0 and len(folder.probes) == 2
    with pytest.raises(InputError, match="looks ahead"):
        run(make(MIXING, WRITTEN, "ffn=next_token"))


def test_the_report_says_that_it_is_another_model_and_which_arms_lack_it(study):
    Path("s.yaml").write_text("variants: {gelu:, linear:, none:, plain: {arch.local_mixing: false}}")
    found = study("study=s.yaml", MIXING)
    assert "It uses local mixing" in write_methods(found)
    assert [arm.control_kind for arm in found.arms] == [None, "nonlinearity", "FFN", None]
    lacking = [caution.split()[4] for caution in found.cautions if "no local mixing" in caution]
    assert lacking == ["none", "plain"]
    assert not any("favour" in caution for caution in found.cautions)
    assert any("favour" in caution for caution in study("study.variants=[gelu,linear]", MIXING).cautions)
