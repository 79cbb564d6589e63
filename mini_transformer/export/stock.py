"""A trained model in the terms of a stock `transformers` class."""

from typing import Any

import torch
from torch import Tensor

from mini_transformer.errors import InputError
from mini_transformer.fairness.build import GPT
from mini_transformer.model.attention import ROTARY_BASE
from mini_transformer.model.norm import EPS

Exported = tuple[dict[str, Any], dict[str, Tensor]]  # config.json, and the tensors
PLAIN = {"relu": "relu", "gelu": "gelu", "gelu_tanh": "gelu_new", "silu": "silu", "relu2": "relu2", "linear": "linear"}
GATED = {"glu": "sigmoid", "bilinear": "linear", "reglu": "relu", "geglu": "gelu", "swiglu": "silu"}
# By (gated, QK-norm): the class, and the names of a block's two norms.
USUAL_NORMS = "input_layernorm", "post_attention_layernorm"
FAMILIES = {
    (True, False): ("Llama", USUAL_NORMS),
    (True, True): ("Qwen3", USUAL_NORMS),
    (False, False): ("Arcee", USUAL_NORMS),
    (False, True): ("Apertus", ("attention_layernorm", "feedforward_layernorm")),
}


def _refusal(what: str) -> InputError:
    return InputError(f"No stock transformers class has {what}, so this run needs its code. Add --with-code.")


def convert(model: GPT) -> Exported:
    ffn, arch = model.config.ffn, model.config.arch
    if len(names := {spec.name for spec in model.specs}) > 1:
        raise _refusal("ffn.layers that differ")
    if not names <= {*PLAIN, *GATED, "xielu"}:
        raise _refusal(f"ffn={ffn.label}")
    if arch.attention != "standard":
        raise _refusal(f"arch.attention={arch.attention}")
    if arch.norm_position != "pre":
        raise _refusal(f"arch.norm_position={arch.norm_position}")
    for key in "parallel", "macaron", "local_mixing":
        if getattr(arch, key):
            raise _refusal(f"arch.{key}=true")
    if len(set(model.widths)) > 1:
        raise _refusal("an ffn.ratio that differs between layers")
    convert_as = {("layernorm", "learned"): _gpt2, ("rmsnorm", "rotary"): _llama_like}.get((arch.norm, arch.position))
    if convert_as is None:
        raise _refusal(f"arch.norm={arch.norm} with arch.position={arch.position}")
    settings, tensors = convert_as(model)
    for name in tensors.keys() & {"model.norm.weight", "transformer.ln_f.weight", "transformer.ln_f.bias"}:
        tensors[name] = tensors[name] * model.shape.logit_scale  # muP's, folded into the last norm
    if model.head is not None:
        tensors["lm_head.weight"] = model.head.weight
    common = {"vocab_size": model.tokens.num_embeddings, "tie_word_embeddings": arch.tie_embeddings, "dtype": "float32"}
    return settings | common, {name: tensor.clone() for name, tensor in tensors.items()}  # a shared FFN is copied


def _gpt2(model: Any) -> Exported:
    config, ffn = model.config, model.specs[0].name
    if ffn not in PLAIN or config.arch.qk_norm:
        raise _refusal(f"LayerNorm and learned positions with {'QK-norm' if config.arch.qk_norm else f'ffn={ffn}'}")
    layers = {"ln_f": [model.norm]}
    for i, block in enumerate(model.blocks):
        attention = block.attention
        parts = {"ln_1": [block.attention_norm], "ln_2": [block.ffn_norm], "attn.c_proj": [attention.out]}
        parts |= {"attn.c_attn": [attention.query, attention.key, attention.value]}
        parts |= {"mlp.c_fc": [block.ffn.up], "mlp.c_proj": [block.ffn.down]}
        layers |= {f"h.{i}.{name}": modules for name, modules in parts.items()}
    tensors = {"transformer.wte.weight": model.tokens.weight, "transformer.wpe.weight": model.positions.weight}
    for name, modules in layers.items():
        tensors[f"transformer.{name}.weight"] = torch.cat([module.weight for module in modules]).t()
        biases = [torch.zeros(len(module.weight)) if module.bias is None else module.bias for module in modules]
        tensors[f"transformer.{name}.bias"] = torch.cat(biases)
    return {
        "architectures": ["GPT2LMHeadModel"],
        "model_type": "gpt2",
        "n_embd": config.model.d_model,
        "n_layer": config.model.n_layers,
        "n_head": config.model.n_heads,
        "n_positions": config.model.context,
        "n_inner": model.widths[0],
        "activation_function": PLAIN[ffn],
        "layer_norm_epsilon": EPS,
        **dict.fromkeys(("embd_pdrop", "attn_pdrop", "resid_pdrop"), config.model.dropout),
    }, tensors


def _llama_like(model: GPT) -> Exported:
    config, shape, ffn = model.config, model.config.model, model.specs[0].name
    family, norms = FAMILIES[ffn in GATED, config.arch.qk_norm]
    if config.ffn_bias and config.arch.qk_norm:
        raise _refusal("QK-norm with ffn.bias=true")
    if ffn == "xielu" and not config.arch.qk_norm:
        raise _refusal("ffn=xielu in fp32 without QK-norm")
    renames = {
        **{"attention_norm": norms[0], "ffn_norm": norms[1], "attention": "self_attn", "ffn": "mlp"},
        **{"query": "q_proj", "key": "k_proj", "value": "v_proj", "out": "o_proj"},
        **{"query_norm": "q_norm", "key_norm": "k_norm", "gate": "gate_proj", "up": "up_proj", "down": "down_proj"},
        **{"blocks": "layers", "tokens": "embed_tokens", "alpha_p": "act_fn.alpha_p", "alpha_n": "act_fn.alpha_n"},
    }
    tensors = {
        ".".join(["model", *(renames.get(part, part) for part in name.split("."))]): tensor
        for name, tensor in model.state_dict().items()
        if name != "head.weight"
    }
    if ffn == "xielu":
        for i in range(shape.n_layers):
            tensors[f"model.layers.{i}.mlp.act_fn.beta"] = torch.tensor(0.5)
            tensors[f"model.layers.{i}.mlp.act_fn.eps"] = torch.tensor(-1e-6)
    return {
        "architectures": [f"{family}ForCausalLM"],
        "model_type": family.lower(),
        "hidden_size": shape.d_model,
        "intermediate_size": model.widths[0],
        "num_hidden_layers": shape.n_layers,
        "num_attention_heads": shape.n_heads,
        "num_key_value_heads": shape.n_heads,
        "head_dim": shape.d_model // shape.n_heads,
        "max_position_embeddings": shape.context,
        "hidden_act": (PLAIN | GATED).get(ffn, ffn),
        "rms_norm_eps": EPS,
        "rope_parameters": {"rope_type": "default", "rope_theta": ROTARY_BASE},
        "attention_bias": config.arch.bias,
        "mlp_bias": config.ffn_bias,
    }, tensors
