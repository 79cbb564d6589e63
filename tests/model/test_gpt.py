"""The model's wiring and its fast paths. Its logits are held against transformers' in test_export.py."""

import pytest
import torch
import torch.nn.functional as F

from helpers import scramble, tokens
from mini_transformer import GPT
from mini_transformer.model import loss
from mini_transformer.model.attention import attend_by_products
from mini_transformer.model.norm import RMSNorm
from mini_transformer.model.registry import VARIANTS


def assert_same_with_gradients(fast, plain, leaves):
    torch.testing.assert_close(fast, plain)
    upstream = torch.randn_like(plain)
    torch.testing.assert_close(
        torch.autograd.grad(fast, leaves, upstream), torch.autograd.grad(plain, leaves, upstream)
    )


def leaf(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


@pytest.mark.parametrize("arch", ["modern", "gpt2"])
def test_every_variant_starts_from_the_same_weights_outside_the_ffn(make, arch):
    relu = GPT(make("ffn=relu", f"arch={arch}"), 257).state_dict()
    for name in VARIANTS:
        torch.manual_seed(len(name))
        for key, weight in GPT(make(f"ffn={name}", f"arch={arch}"), 257).state_dict().items():
            assert ".ffn." in key or torch.equal(weight, relu[key])
    assert not torch.equal(GPT(make("seed=1", f"arch={arch}"), 257).tokens.weight, relu["tokens.weight"])


def test_gpt2_initialisation(make):
    block = GPT(make("arch=gpt2", "model.d_model=128", "model.n_layers=8"), 257).blocks[3]
    for layer, std in (block.ffn.up, 0.02), (block.ffn.down, 0.005), (block.attention.out, 0.005):
        assert layer.weight.std().item() == pytest.approx(std, rel=0.03)
        assert not layer.bias.any()


def test_parallel_blocks_add_both_branches_to_their_input(make):
    block, x = scramble(GPT(make("arch.parallel=true"), 257)).blocks[0], torch.randn(2, 5, 32)
    expected = x + block.attention(block.attention_norm(x), None) + block.ffn(block.ffn_norm(x))
    torch.testing.assert_close(block(x, None)[0], expected)


def test_attention_by_products_equals_the_fused_kernel():
    q, k, v = leaves = [leaf(2, 3, 7, 8) for _ in range(3)]
    plain = F.scaled_dot_product_attention(q, k, v, is_causal=True)
    assert_same_with_gradients(attend_by_products(q, k, v, 0.0), plain, leaves)


def test_rms_norm_equals_torch():
    norm, x = scramble(RMSNorm(8)).double(), leaf(2, 3, 5, 8)
    assert_same_with_gradients(norm(x), F.rms_norm(x, (8,), norm.weight, 1e-5), [x, norm.weight])


@pytest.mark.parametrize("most_logits", [2**26, 150])
@pytest.mark.parametrize("z_loss", [0, 0.1])
def test_the_loss_equals_torch_whole_or_in_chunks(monkeypatch, most_logits, z_loss):
    monkeypatch.setattr(loss, "MAX_LOGITS", most_logits)
    x, head, targets = leaf(2, 7, 8), leaf(50, 8), tokens(2, 7, vocab=50)
    targets[1, 5:] = -1
    logits = x @ head.T
    plain = F.cross_entropy(logits.mT, targets, reduction="none", ignore_index=-1)
    plain = plain + z_loss * logits.logsumexp(-1).square().mean()
    assert_same_with_gradients(sum(loss.token_losses(x, head, targets, z_loss)), plain, [x, head])


def test_a_large_vocabulary_keeps_no_logits_for_the_backward_pass(monkeypatch):
    monkeypatch.setattr(loss, "MAX_LOGITS", 4000)
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.numel()) or t, lambda t: t):
        loss.token_losses(leaf(4, 16, 2), leaf(1000, 2), tokens(4, 16), 0)
    assert 0 < max(kept) < 4000
