"""Any model, with the code that computes it: the files of model/ as they are, and the user's own.

transformers copies only flat modules, so these go into one, as text, and `builder.py` imports them from there.
"""

import base64
import json
import pprint
import runpy
import tempfile
from dataclasses import asdict
from importlib.util import decode_source
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mini_transformer.errors import InputError
from mini_transformer.fairness.build import GPT
from mini_transformer.fairness.widths import site_of
from mini_transformer.run.load import Run
from mini_transformer.source import PACKAGE
from mini_transformer.variants.imports import located
from mini_transformer.variants.registry import BUILT_IN, is_built_in, key_of
from mini_transformer.variants.seeding import seeded
from mini_transformer.variants.snapshot import PICKLE

TEMPLATES = Path(__file__).with_name("templates")
TOLERANCE = 1e-4


def convert_with_code(run: Run) -> tuple[dict[str, Any], dict[str, Tensor], dict[str, str]]:
    """config.json, the tensors, and the source files."""
    model = run.model
    if run.reads:
        raise InputError(
            f"{model.variants.title} needs {min(run.reads)}, which an export would not hold. "
            "Put what it takes from there in its own file, and train again."
        )
    with model.variants.running():
        recipe = json.loads(json.dumps(_recipe(model)))
    builder = (TEMPLATES / "builder.py.txt").read_text() + _embedded(model)
    tensors = _checked_tensors(model, builder, recipe)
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
def _checked_tensors(model: GPT, builder: str, recipe: dict[str, Any]) -> dict[str, Tensor]:
    """Builds the model as the export will, and requires the same logits of it."""
    tokens = torch.randint(model.shape.vocab_size, (2, model.shape.context), generator=torch.Generator().manual_seed(0))
    with tempfile.TemporaryDirectory() as folder, seeded(0, "export"):
        Path(folder, "builder.py").write_text(builder, "utf-8")
        try:
            copy = runpy.run_path(str(Path(folder, "builder.py")))["build"](recipe).eval()
            tensors = {name: _tensor(model, name).clone() for name in copy.state_dict()}
            copy.load_state_dict(tensors)
            logits = copy(tokens)
        except Exception as error:
            raise InputError(f"This model's code does not run away from this package: {located(error)}.") from error
    if not torch.allclose(logits, model(tokens), atol=TOLERANCE, rtol=TOLERANCE):
        raise InputError("An export would give other logits. Keep all that the model's code remembers in buffers.")
    return {f"model.{name}": tensor for name, tensor in tensors.items()}


def _tensor(model: GPT, name: str) -> Tensor:
    path, _, attribute = name.rpartition(".")
    return getattr(model.get_submodule(path), attribute).detach()
