"""`export` writes a trained model as a folder for `transformers`, which is not needed to write one."""

import base64
import json
import pprint
import re
import runpy
import tempfile
from contextlib import ExitStack
from dataclasses import asdict
from importlib.util import decode_source
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from mini_transformer.data.tokenizer import end_of_text
from mini_transformer.errors import InputError
from mini_transformer.fairness.build import GPT
from mini_transformer.fairness.widths import site_of
from mini_transformer.isolation import seeded, state_restored
from mini_transformer.model.attention import ROTARY_BASE
from mini_transformer.model.norm import EPS
from mini_transformer.plugins.imports import located
from mini_transformer.plugins.registry import BUILT_IN, is_built_in, key_of
from mini_transformer.plugins.snapshot import PICKLE
from mini_transformer.run.load import Run
from mini_transformer.source import PACKAGE
from mini_transformer.storage.files import write_atomic, writing

TEMPLATES = Path(__file__).with_name("templates")
TOLERANCE = 1e-4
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


def export_run(run: Run, out: Path, with_code: bool = False) -> str:
    """Returns the name of the class that loads `out`."""
    settings, tensors, code = convert_with_code(run) if with_code else (*convert(run.model), {})
    end = end_of_text(run.tokenizer)
    token = None if end is None else run.tokenizer.id_to_token(end)
    tokenizer = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": token, "eos_token": token}
    tokenizer |= {"model_max_length": run.config.model.context, "clean_up_tokenization_spaces": False}  # type: ignore[dict-item]
    tensors = {name: tensor.detach().contiguous() for name, tensor in tensors.items()}
    plain = json.loads(run.tokenizer.to_str()) | {"post_processor": None}  # it would add tokens that training did not
    ids = {"bos_token_id": end, "eos_token_id": end, "pad_token_id": None}
    files: dict[str, str | bytes] = {
        "model.safetensors": safetensors.torch.save(tensors, {"format": "pt"}),
        "tokenizer.json": json.dumps(plain),
        "tokenizer_config.json": json.dumps(tokenizer, indent=2),
        **code,
        "config.json": json.dumps(settings | ids, indent=2),
    }
    _write_all_or_none(out, files)
    return settings["architectures"][0]


def _write_all_or_none(out: Path, files: dict[str, str | bytes]) -> None:
    with writing(out):
        out.mkdir(parents=True, exist_ok=True)
        if any(out.iterdir()):
            raise InputError(f"{out} is not empty. Choose a new folder for the export.")
    with ExitStack() as undo:
        for name, content in files.items():
            undo.callback((out / name).unlink, missing_ok=True)
            write_atomic(out / name, content)
        undo.pop_all()


def convert_with_code(run: Run) -> tuple[dict[str, Any], dict[str, Tensor], dict[str, str]]:
    """Returns config.json, the tensors, and the source: the files of model/ as they are, and the user's own.

    transformers copies only flat modules, so the files go into `builder.py` as text, and it imports them from there.
    """
    model = run.model
    if run.reads:
        raise InputError(
            f"{model.variants.title} needs {min(run.reads)}, which an export would not hold. "
            "Put what it takes from there in its own file, and train again."
        )
    with model.variants.running():
        recipe = json.loads(json.dumps(_recipe(model)))
    builder = (TEMPLATES / "builder.py.txt").read_text() + _embedded(model)
    try:
        recipe, tensors = _checked(model, builder, recipe, rebuilds_caches=True)
    except InputError:  # what a pass changes was no cache, and must be stored
        recipe, tensors = _checked(model, builder, recipe, rebuilds_caches=False)
    settings = {
        "architectures": ["MiniTransformerForCausalLM"],
        "model_type": "mini_transformer",
        "auto_map": {
            "AutoConfig": "modeling.MiniTransformerConfig",
            "AutoModelForCausalLM": "modeling.MiniTransformerForCausalLM",
        },
        "vocab_size": model.shape.vocab_size,
        "hidden_size": model.shape.d_model,
        "num_hidden_layers": model.shape.n_layers,
        "max_position_embeddings": model.shape.context,
        "tie_word_embeddings": False,  # a tied model has no head of its own
        "use_cache": False,
        "dtype": "float32",
        "recipe": recipe,
    }
    return settings, tensors, {"modeling.py": (TEMPLATES / "modeling.py.txt").read_text(), "builder.py": builder}


def _recipe(model: GPT) -> dict[str, Any]:
    """The calls that built its parts, and the plain numbers that training may have changed in them."""
    kinds = {kind: key_of(kind, model.config) for kind in ("norm", "attention")}
    calls = []
    for layer in range(model.shape.n_layers + 1):  # the last is for the final norm
        sites = {key: site_of(kind, model.config, model.shape, model.variants, layer) for kind, key in kinds.items()}
        calls.append({key: site.arguments(key, 0) for key, site in sites.items()})
    for spec, in_layer in zip(model.specs, calls):
        in_layer |= {name: spec.site.arguments(name, spec.hidden) for name in spec.site.classes}
        for _, keywords in in_layer.values():
            keywords |= dict.fromkeys(keywords.keys() & {"site", "config"})
    numbers = {
        path: {key: value for key, value in vars(module).items() if type(value) in (int, float)}
        for part in model.own_modules
        for path, module in model.get_submodule(part).named_modules(prefix=part)
    }
    return {
        "shape": asdict(model.shape),
        "ffn": asdict(model.config.ffn) | {"module": None},
        **kinds,
        "ffns": [spec.name for spec in model.specs],
        "calls": calls,
        "numbers": {path: values for path, values in numbers.items() if values},
    }


def _embedded(model: GPT) -> str:
    code, package = model.variants.code, PACKAGE
    ours = [package / "errors.py", *sorted(package.glob("model/*.py"))]
    files = {path.relative_to(package.parent).as_posix(): path.read_bytes() for path in ours}
    files |= code.files if code else {}
    built_in = [key for key in model.variants.names if is_built_in(key) and BUILT_IN[key]]
    values = {
        "SOURCES": {
            name: decode_source(text).splitlines(keepends=True) for name, text in files.items() if name != PICKLE
        },
        "ENTRIES": [entry for entry in (code.entries if code else []) if entry != PICKLE],
        "BUILT_IN": {key: (BUILT_IN[key].__module__, BUILT_IN[key].__name__) for key in built_in},
        "PICKLED": base64.b64encode(files.get(PICKLE, b"")).decode(),
    }
    return "".join(f"\n{name} = {pprint.pformat(value, width=200)}\n" for name, value in values.items())


@torch.no_grad()
def _checked(model: GPT, builder: str, recipe: dict[str, Any], rebuilds_caches: bool) -> Exported:
    """Builds the model as the export will, and requires the same logits of it. Returns its recipe and its tensors.

    With `rebuilds_caches`, whatever a first pass changes is stored as the constructor leaves it.
    """
    tokens = torch.randint(model.shape.vocab_size, (2, model.shape.context), generator=torch.Generator().manual_seed(0))
    with tempfile.TemporaryDirectory() as folder, seeded(0, "export"):
        Path(folder, "builder.py").write_text(builder, "utf-8")
        try:
            build = runpy.run_path(str(Path(folder, "builder.py")))["build"]
            caches = _changed_by_a_pass(build(recipe | {"numbers": {}}), tokens[:1]) if rebuilds_caches else set()
            numbers = {
                path: {key: value for key, value in values.items() if f"{path}.{key}" not in caches}
                for path, values in recipe["numbers"].items()
            }
            copy = build(recipe := recipe | {"numbers": numbers}).eval()
            tensors = {name: _tensor(copy if name in caches else model, name).clone() for name in copy.state_dict()}
            copy.load_state_dict(tensors)
            logits = copy(tokens)
        except Exception as error:
            raise InputError(f"This model's code does not run away from this package: {located(error)}.") from error
    with state_restored(model, parameters=False):
        if not torch.allclose(logits, model(tokens), atol=TOLERANCE, rtol=TOLERANCE):
            raise InputError("An export would give other logits. Keep all that the model's code remembers in buffers.")
    return recipe, {f"model.{name}": tensor for name, tensor in tensors.items()}


def _changed_by_a_pass(model: nn.Module, tokens: Tensor) -> set[str]:
    """The attributes that it assigns in evaluation mode, such as a table and the length that it was made for."""

    def attributes() -> dict[str, object]:
        scopes = {path: vars(module) | module._buffers for path, module in model.named_modules()}
        return {f"{path}.{key}": value for path, scope in scopes.items() for key, value in scope.items()}

    model.eval()
    before = attributes()
    model(tokens)
    return {name for name, value in attributes().items() if value is not before.get(name)}


def _tensor(model: nn.Module, name: str) -> Tensor:
    path, _, attribute = name.rpartition(".")
    return getattr(model.get_submodule(path), attribute).detach()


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
    for name in tensors:  # the gain is folded into the FFN's weights
        if re.search(r"mlp\.(c_fc|up_proj|gate_proj)\.weight", name):
            tensors[name] = tensors[name] * ffn.gain
        elif re.search(r"mlp\.(c_proj|down_proj)\.", name):
            tensors[name] = tensors[name] / ffn.gain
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
