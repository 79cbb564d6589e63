"""The model's wiring and its fast paths. Its logits are held against transformers' in test_export.py."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from helpers import WRITTEN, run, scramble, tokens
from mini_transformer import GPT, InputError, load_run
from mini_transformer.data.tokenizer import train_bpe
from mini_transformer.fairness.accounting import measure
from mini_transformer.model import gpt as loss
from mini_transformer.model.attention import Attention, attend_by_products
from mini_transformer.model.ffn import SwiGLU
from mini_transformer.model.gpt import Transformer
from mini_transformer.model.norm import RMSNorm
from mini_transformer.model.shape import ModelShape
from mini_transformer.plugins.registry import BUILT_IN_FFNS
from mini_transformer.run.sample import generate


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
    for name in BUILT_IN_FFNS:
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


@pytest.mark.parametrize(("batch", "heads", "length"), [(2, 3, 7), (4, 2, 8), (1, 3, 8), (2, 4, 1), (2, 2, 40)])
def test_attention_by_products_equals_the_fused_kernel(batch, heads, length):
    q, k, v = leaves = [leaf(batch, heads, length, 8) for _ in range(3)]
    plain = F.scaled_dot_product_attention(q, k, v, is_causal=True)
    assert_same_with_gradients(attend_by_products(q, k, v, 0.0), plain, leaves)


@pytest.mark.parametrize(
    "settings", ["", "arch=gpt2 ffn=moe", "arch.macaron=true", "arch.local_mixing=true", f"ffn=conv {WRITTEN}"]
)
@pytest.mark.parametrize("prompt", ["a", "the cat", "a prompt that is longer than the context"])
def test_generating_gives_the_text_of_a_whole_pass_for_each_token(make, settings, prompt):
    model, tokenizer = scramble(GPT(make(*settings.split()), 257)).double().eval(), train_bpe([], 257)
    ids = tokenizer.encode(prompt).ids
    for _ in range(24):
        ids.append(int(model(torch.tensor([ids[-16:]]))[0, -1].argmax()))
    assert generate(model, tokenizer, prompt, 24, 0, 40, 0) == tokenizer.decode(ids)
    assert all(block.attention.past is None for block in model.blocks)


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
    assert_same_with_gradients(sum(loss.token_losses(x, lambda x: x @ head.T, 50, targets, z_loss)), plain, [x, head])


def test_a_large_vocabulary_keeps_no_logits_for_the_backward_pass(monkeypatch):
    monkeypatch.setattr(loss, "MAX_LOGITS", 4000)
    kept, head = [], leaf(1000, 2)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.numel()) or t, lambda t: t):
        loss.token_losses(leaf(4, 16, 2), lambda x: x @ head.T, 1000, tokens(4, 16), 0)
    assert 0 < max(kept) < 4000


def test_the_model_needs_only_a_shape_and_its_ffns():
    shape = ModelShape(vocab_size=11, context=8, d_model=8, n_layers=2, n_heads=2)
    model = Transformer(
        shape, lambda layer: RMSNorm(8), lambda layer: Attention(8, 2), [[SwiGLU(8, 16, False)] for _ in range(2)]
    )
    assert model(tokens(3, 8, vocab=11)).shape == (3, 8, 11)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("settings", ["ffn=swiglu", "arch=gpt2 arch.tie_embeddings=false arch.macaron=true"])
def test_a_hook_on_each_layer_fires(make, settings, training):
    model, x, fired = GPT(make(*settings.split()), 257).train(training), tokens(2, 16), []
    layers = [name for name, part in model.named_modules() if isinstance(part, torch.nn.Linear | torch.nn.Embedding)]
    unhooked = model(x)
    for name in layers:
        model.get_submodule(name).register_forward_hook(lambda *_, name=name: fired.append(name))
    torch.testing.assert_close(model(x), unhooked)
    model(x, x)
    assert sorted(fired) == sorted(2 * layers) and {"head", "blocks.1.attention.key"} <= set(layers)


def test_a_layer_or_an_ffn_that_is_replaced_is_the_one_that_runs(make):
    model, x = GPT(make("model.n_layers=1"), 257), tokens(2, 16)
    model.blocks[0].attention.value = model.blocks[0].ffn = torch.nn.Threshold(np.inf, 0)  # which gives only zeros
    torch.testing.assert_close(model(x), model.head(model.norm(model.tokens(x))))


def test_a_macaron_block_equals_its_formula(make):
    """Lu et al. 2019: half a step of one FFN, attention, then half a step of another."""
    block = scramble(GPT(make("arch.macaron=true", "ffn=relu", "arch.qk_norm=false"), 257)).blocks[0].double()
    w = {name: tensor.numpy() for name, tensor in block.state_dict().items()}

    def norm(x, name):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-5) * w[f"{name}_norm.weight"]

    def ffn(x, name):
        return np.maximum(norm(x, name) @ w[f"{name}.up.weight"].T, 0) @ w[f"{name}.down.weight"].T

    def attention(x):
        q, k, v = ((x @ w[f"attention.{part}.weight"].T).reshape(5, 2, 16) for part in ("query", "key", "value"))
        odds = np.tril(np.exp(np.einsum("thd,shd->hts", q, k) / 4))
        mixed = np.einsum("hts,shd->thd", odds / odds.sum(-1, keepdims=True), v)
        return mixed.reshape(5, 32) @ w["attention.out.weight"].T

    given = leaf(1, 5, 32)
    x = given[0].detach().numpy()
    x = x + ffn(x, "first.ffn") / 2
    x = x + attention(norm(x, "attention"))
    x = x + ffn(x, "ffn") / 2
    np.testing.assert_allclose(block(given, None)[0][0].detach(), x, atol=1e-12)
    assert not np.allclose(w["first.ffn.up.weight"], w["ffn.up.weight"], atol=0.3)


@pytest.mark.parametrize("settings", ["ffn=gelu", "ffn.match=none", "ffn.match=flops ffn=swiglu", "ffn.shared=true"])
def test_macaron_has_the_size_of_a_plain_block(make, settings):
    config = make(*settings.split(), "arch.macaron=true")
    plain, macaron = measure(make(*settings.split()), 257), measure(config, 257)
    assert macaron.params["ffn"] == pytest.approx(plain.params["ffn"], rel=0.015)
    assert macaron.params["ffn"] == sum(t.numel() for name, t in GPT(config, 257).tensors().items() if ".ffn." in name)
    assert config.ffn.shared or macaron.flops["ffn"] == pytest.approx(plain.flops["ffn"], rel=0.015)


def test_macaron_trains_loads_and_is_checked_for_looking_ahead(make):
    folder = run(make("arch.macaron=true", "ffn=moe", "train.steps=4"))
    assert len(folder.probes) == 2 and len(load_run(folder.path).model.ffns) == 4
    with pytest.raises(InputError, match="looks ahead"):
        run(make("arch.macaron=true", WRITTEN, "ffn=next_token"))
