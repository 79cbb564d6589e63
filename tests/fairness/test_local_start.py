import pytest
import torch
from scipy import stats

from helpers import tokens
from mini_transformer import GPT, InputError
from mini_transformer.model.attention import rotary_table, rotate

LOCAL = "arch.init=local"


@pytest.mark.parametrize("more", ["arch.qk_norm=true", "arch.qk_norm=false", "arch.tie_embeddings=true"])
@pytest.mark.parametrize(("width", "heads"), [(16, 1), (64, 4), (96, 2), (96, 6), (256, 8)])
def test_each_head_starts_on_its_own_distance(make, width, heads, more):
    model = GPT(make(LOCAL, more, f"model.d_model={width}", f"model.n_heads={heads}", "arch.base_width=32"), 257)
    block, table = model.blocks[0], rotary_table(12, width // heads, torch.device("cpu"))
    x, attention = block.attention_norm(model.tokens(tokens(256, 12))), block.attention
    query = rotate(attention.query_norm(attention.query(x).unflatten(-1, (heads, -1))).transpose(1, 2), table)
    key = rotate(attention.key_norm(attention.key(x).unflatten(-1, (heads, -1))).transpose(1, 2), table)
    weights = (torch.einsum("bhd,bhtd->bht", query[:, :, -1], key) / (width // heads) ** 0.5).softmax(-1).mean(0)
    assert (11 - weights.argmax(-1)).tolist() == list(range(1, heads + 1)) and weights.amax(-1).min() > 0.25


def test_every_ffn_starts_as_it_would_at_random_and_the_rest_is_the_same_for_all(make):
    random, local, other = (GPT(make(*more), 257).state_dict() for more in ([], [LOCAL], [LOCAL, "ffn=swiglu"]))
    for name, weight in local.items():
        assert torch.equal(weight, (random if ".ffn." in name else other)[name])


def test_renumbering_the_channels_leaves_the_initial_distribution_as_it_was(make):
    """Over seeds, no channel of the residual stream has another mean or spread, or is closer to its neighbour."""
    config, stream = make(LOCAL, "model.d_model=8", "model.n_layers=1"), []
    for config.seed in range(100):
        model = GPT(config, 257)
        model.blocks[0].ffn.register_forward_pre_hook(lambda _, given: stream.append(given[0].detach().flatten(0, 1)))
        model(tokens(8, 8))
    x = torch.stack(stream)  # (seeds, tokens, channels)
    for figure in x.mean(1), x.std(1), (x * x.roll(1, -1)).mean(1):
        assert stats.friedmanchisquare(*figure.T).pvalue > 0.001


def test_it_needs_rotary_positions(make):
    with pytest.raises(InputError, match="arch.position=rotary"):
        make(LOCAL, "arch.position=learned")
