"""What a run's code computes, measured on the CPU. An edit shows in these; a comment or a rewrite does not."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from mini_transformer.config.checks import changed
from mini_transformer.config.schema import BUILT_IN_OPTIMIZERS, PART_KEYS, Config, TrainConfig, derive_seed, digest
from mini_transformer.data.batches import evaluation_rows
from mini_transformer.errors import InitNotChosen, InputError
from mini_transformer.fairness.build import GPT
from mini_transformer.fairness.fingerprint import ffn_fingerprint, fixed_vector, sketch
from mini_transformer.precision import matmul_precision
from mini_transformer.storage.fingerprint import Fingerprint
from mini_transformer.training.hardware import Hardware
from mini_transformer.training.optim import learning_rate
from mini_transformer.training.own_optim import TRIAL_LR, OwnOptimizer
from mini_transformer.training.parallel import alone
from mini_transformer.training.step import Trainer
from mini_transformer.variants.lookup import Variants
from mini_transformer.variants.registry import ffns_in_use, is_built_in, key_of
from mini_transformer.variants.seeding import seeded

VOCAB, HEAD_DIM, HIDDEN = 64, 8, 24  # of the miniature
MAX_CONTEXT, MAX_LAYERS, MAX_HEADS = 1024, 48, 4
GRADIENT_NORMS = (1e-4, 30.0, 0.5)  # so that an optimiser's epsilon and the clipping both matter
STAND_INS = {"norm": "rmsnorm", "attention": "standard", "optimizer": "adamw"}
LOGITS = "the logits"
NOT_TRAINING = ("analysis", "report", "scores", "study")  # the folders whose code cannot change a run's result


def own_fingerprint(variants: Variants, build: Callable[[Variants], GPT]) -> Fingerprint | None:
    """Of a user's code. It is empty if that fails. Training then meets the same error, and reports it."""
    if not variants.code:
        return None
    variants = variants.fresh()
    try:
        with variants.running(), _in_isolation():
            model = build(variants)
            return ffn_fingerprint(model) | _own_optimizers_steps(model)
    except InitNotChosen:
        raise
    except (InputError, RuntimeError):
        return {}


def _own_optimizers_steps(model: GPT) -> Fingerprint:
    if model.config.optim.name in BUILT_IN_OPTIMIZERS:
        return {}
    model.config = changed(model.config, {"optim.lr": TRIAL_LR})
    optimizer, before = OwnOptimizer(model), _weights(model)
    for step, norm in enumerate(GRADIENT_NORMS):
        for name, weight in model.named_parameters():
            weight.grad = _noise(weight, name, step) * norm
        with torch.no_grad():
            optimizer.step(TRIAL_LR)
    return {"the steps of the optimiser": sketch([after - was for after, was in zip(_weights(model), before)])}


def maths_fingerprint(config: Config, variants: Variants, only_logits: bool = False) -> Fingerprint:
    """Of this package's own code, from a few steps of a miniature of the run. The seed and the LR do not enter it."""
    miniature = _miniature(config)
    with variants.running(), _in_isolation(), _FixedDropout():
        try:
            model = GPT(miniature, VOCAB)
            measured = {"the initial weights": _weights(model), LOGITS: _logits(model)}
            if not only_logits:
                measured |= _steps(model) | _schedule_and_evaluation(miniature)
        except Exception:  # an edit may rule a model of this size out, and then only the source can tell
            return {f"{LOGITS} of the source {package_digest()}": [0.0]}
    return {what: sketch(tensors) for what, tensors in measured.items()}


def package_digest() -> str:
    package = Path(__file__).parents[1]
    files = sorted(path for path in package.rglob("*.py") if path.relative_to(package).parts[0] not in NOT_TRAINING)
    return digest([path.read_text("utf-8") for path in files])


@contextmanager
def _in_isolation() -> Iterator[None]:
    with alone(), torch.device("cpu"), matmul_precision("highest"), torch.enable_grad(), seeded(0, "fingerprint"):
        yield


class _FixedDropout(TorchFunctionMode):
    """Which units are dropped depends on the CPU. Here a rate only scales the values."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.dropout:
            return args[0] * (1 - kwargs["p"] * kwargs["training"])
        if func is F.scaled_dot_product_attention:
            return func(*args, **kwargs | {"dropout_p": 0.0}) * (1 - kwargs.get("dropout_p", 0.0))
        return func(*args, **kwargs)


def _miniature(config: Config) -> Config:
    """Narrow, but as deep and as long as the run within limits. Built-in parts stand in for the user's."""
    ffn, model, base_width = config.ffn, config.model, config.arch.base_width
    heads, layers = min(model.n_heads, MAX_HEADS), min(model.n_layers, MAX_LAYERS)

    def built_in(name: str) -> str:
        return name if is_built_in(name) else "linear"

    stand_ins = Variants(list(map(built_in, ffns_in_use(ffn))))
    options = {key: value for key, value in ffn.options.items() if stand_ins.takes(key) and key != "expert"}
    own_parts = [kind for kind in PART_KEYS if not is_built_in(key_of(kind, config))]
    return changed(
        replace(config, train=TrainConfig(steps=10, batch_size=2)),
        {
            **{"model.d_model": heads * HEAD_DIM, "model.n_heads": heads, "model.n_layers": layers},
            **{PART_KEYS[kind]: STAND_INS[kind] for kind in own_parts},
            "model.context": min(model.context, MAX_CONTEXT),
            "arch.base_width": None if base_width in (None, model.d_model) else heads * HEAD_DIM // 2,
            **{"ffn.name": built_in(ffn.name), "ffn.layers": ffn.layers and list(map(built_in, ffn.layers[:layers]))},
            **{"ffn.expert": stand_ins.names[-1], "ffn.options": options, "ffn.hidden": HIDDEN, "ffn.ratio": 4},
            **{"optim.lr": 0.1, "optim.warmup": 0, "seed": 0, "device": "cpu", "precision": "fp32", "compile": "false"},
        },
    )


def _weights(model: GPT) -> list[Tensor]:
    return [weight.detach().clone() for _, weight in sorted(model.named_parameters())]


def _noise(like: Tensor, *name: object) -> Tensor:
    draw = np.random.RandomState(derive_seed(*name) % 2**32)  # its stream is frozen across releases
    return torch.tensor(draw.standard_normal(tuple(like.shape))).to(like)


def _text(context: int) -> np.ndarray:
    return np.random.RandomState(0).randint(VOCAB, size=8 * context + 1)


@torch.no_grad()
def _logits(model: GPT) -> list[Tensor]:
    """It leaves the model with weights that owe nothing to its initialisation.

    In float64 a CPU takes the paths that otherwise serve 16 bits and GPUs. The steps take the others.
    """
    for name, weight in model.named_parameters():
        scale = weight.shape[-1] ** -0.5 if weight.ndim > 1 else 0.2
        weight.copy_(_noise(weight, name) * scale + ("norm.weight" in name))
    tokens = torch.from_numpy(_text(model.shape.context)[None, : model.shape.context])
    logits = model.double().eval()(tokens)
    model.float().train()
    return [logits]


def _steps(model: GPT) -> dict[str, list[Tensor]]:
    """The optimiser gets made-up gradients, since it would magnify the rounding in real ones."""
    config, real = model.config, dict[str, Tensor]()
    trainer = Trainer(config, Hardware(config), _text(config.model.context), model)
    size = sum(weight.numel() for weight in model.parameters()) ** 0.5
    step = 0

    def replace_gradient(name: str, weight: Tensor) -> None:
        assert weight.grad is not None
        real.setdefault(name, weight.grad)
        weight.grad = _noise(weight, name, step) * GRADIENT_NORMS[step] / size

    for name, weight in model.named_parameters():
        weight.register_post_accumulate_grad_hook(partial(replace_gradient, name))
    before, losses = _weights(model), []
    for step in range(len(GRADIENT_NORMS)):
        metrics = trainer.train_step(step + 1)
        losses += [metrics.losses, 100 * metrics.penalty]
    guarded = [trainer.guard([grad := torch.tensor([norm])])[1] + grad for norm in _spiky_norms()]
    return {
        "the first loss": losses[:2],
        "the gradients": [real[name] for name in sorted(real)],
        "the optimiser's steps": [after - was for after, was in zip(_weights(model), before)],
        "the clipping": guarded,
    }


def _spiky_norms() -> list[float]:
    return [*(0.5 + 0.05 * fixed_vector(28, 1)).tolist(), 0.6, 0.65, 0.8, 3.0]


def _schedule_and_evaluation(config: Config) -> dict[str, list[Tensor]]:
    optim = replace(config.optim, lr=1.0, warmup=0.05)
    rates = [learning_rate(optim, steps, step * steps // 100) for steps in (100, 10**5) for step in range(1, 101)]
    _, targets = evaluation_rows(np.arange(50_000) % 251, config)
    return {"the schedule": [torch.tensor(rates)], "the evaluation tokens": [torch.from_numpy(targets[::8])]}
