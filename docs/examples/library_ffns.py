from transformers.models.gpt2.modeling_gpt2 import GPT2MLP, GPT2Config
from transformers.models.llama.modeling_llama import LlamaConfig, LlamaMLP
from transformers.models.mixtral.modeling_mixtral import MixtralConfig, MixtralSparseMoeBlock

from mini_transformer import register_ffn


@register_ffn("llama")
def llama(d_model, hidden, bias):
    return LlamaMLP(LlamaConfig(hidden_size=d_model, intermediate_size=hidden, mlp_bias=bias, num_attention_heads=1))


@register_ffn("gpt2")
def gpt2(d_model, hidden):
    return GPT2MLP(hidden, GPT2Config(n_embd=d_model, resid_pdrop=0.0))


@register_ffn("mixtral")
def mixtral(d_model, hidden):
    return MixtralSparseMoeBlock(MixtralConfig(hidden_size=d_model, intermediate_size=hidden, num_local_experts=4))
