"""Scores by name, built in or a user's, and how they are measured on a finished run."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from tokenizers import decoders
from torch import Tensor, nn

from mini_transformer.errors import InputError, unknown
from mini_transformer.fairness.build import GPT
from mini_transformer.fairness.trace import PRODUCTS, Tracer, Use, memory
from mini_transformer.isolation import seeded
from mini_transformer.plugins.imports import located
from mini_transformer.plugins.lookup import Variants
from mini_transformer.plugins.registry import REGISTRY, Scorer, of_kind
from mini_transformer.plugins.snapshot import snapshot_scorer
from mini_transformer.run.load import Run, load_model
from mini_transformer.storage.code import Code
from mini_transformer.storage.records import Score
from mini_transformer.study.output import is_maximised
from mini_transformer.training.device import pick_device
from mini_transformer.training.step import mean_loss

GROUP = 32  # weights that share a scale in int4
MORE_PERPLEXITY = 0.01
HALVINGS = 8  # so the share is found to within 0.4%
Change = Callable[[Tensor, bool], Tensor]  # from activations, and whether an output matrix is about to take them


def _stored(run: Run, what: str) -> float | None:
    """The held-out figure of the run's result. It is None if there is none, or other text is being scored."""
    result = None if run.on_other_text else run.result
    return result[f"val_{what}" if result.test_loss is None else f"test_{what}"] if result else None


def _loss(run: Run) -> float:
    return _stored(run, "loss") or run.measured_loss


def _bits_per_byte(run: Run) -> float:
    """A result without `eval_bytes` counted the bytes of decoded tokens, which only some tokenizers keep."""
    is_in_doubt = run.result and "eval_bytes" not in run.result.data and run.config.tokenizer.name
    if (stored := _stored(run, "bpb")) and (not is_in_doubt or type(run.tokenizer.decoder) is decoders.ByteLevel):
        return stored
    return run.splits[run.held_out].bits_per_byte(_loss(run))


def _count(kind: str, run: Run) -> int:
    if not run.result or kind not in run.result.events:
        raise InputError("it needs a run that has ended, and that had train.diagnostics on")
    return run.result.events[kind]


COUNTS = {
    "spikes": Scorer(partial(_count, "spike")),
    "plateaus": Scorer(partial(_count, "plateau")),
    "diverged": Scorer(lambda run: run.result and run.result.status == "diverged"),
}


def int8(run: Run) -> float:
    quantise_weights(_model(run), bits=8)
    with changing_activations(run.model, lambda x, _: quantised(x, bits=8)):
        return _fp32_loss(run)


def int4(run: Run) -> float:
    quantise_weights(_model(run), bits=4, group=GROUP)
    return _fp32_loss(run)


def sparsity(run: Run) -> float | None:
    """The share of hidden values that can be zeroed, smallest first in each layer. None without an FFN."""
    if not any(_model(run).widths):
        return None
    loss, best = _with_smallest_zeroed(run, 0.0)
    low, high = 0.0, 1.0
    for _ in range(HALVINGS):
        share = (low + high) / 2
        sparse_loss, zeros = _with_smallest_zeroed(run, share)
        if sparse_loss <= loss + math.log1p(MORE_PERPLEXITY):
            low, best = share, max(best, zeros)
        else:
            high = share
    return best


BUILT_IN = {
    "loss": Scorer(_loss),
    "perplexity": Scorer(lambda run: math.exp(_loss(run))),
    "bits_per_byte": Scorer(_bits_per_byte),
    "tokens_per_second": Scorer(lambda run: run.result and run.result.tokens_per_second, higher_is_better=True),
    "int8": Scorer(int8),
    "int4": Scorer(int4),
    "sparsity": Scorer(sparsity, higher_is_better=True),
}


@dataclass(frozen=True)
class FoundScore:
    """It can be sent to another process."""

    score: Score
    code: Code | None = None

    def measure(self, run: Run) -> float | None:
        """Scores a freshly loaded run, since a score may change the model. It may read anything, so none is cached."""
        name = self.score.name
        scorer = _load(self.code, name) if self.code else (BUILT_IN | COUNTS)[name]
        try:
            with seeded(run.config.seed, "score"):
                returned = scorer.function(run)
        except (Exception, SystemExit) as error:
            cause = str(error).rstrip(".") if isinstance(error, InputError) else located(error)
            raise InputError(f"The score {name} failed: {cause}.") from error
        return _as_number(name, returned)


def _load(code: Code, name: str) -> Scorer:
    return Scorer(*Variants([key := f"score:{name}"], code).classes[key])


def _as_number(name: str, returned: object) -> float | None:
    try:
        value = math.nan if returned is None else float(returned)  # type: ignore[arg-type]
    except (TypeError, ValueError, RuntimeError):
        raise InputError(f"The score {name} must return one number, and gave a {type(returned).__name__}.") from None
    return value if math.isfinite(value) else None


def find_score(name: str, modules: Iterable[Code], is_metric: bool = False) -> FoundScore:
    """Built in, or else from one of `modules`, or else registered by the running program."""
    if name in BUILT_IN:
        return FoundScore(Score(name, bool(BUILT_IN[name].higher_is_better)))
    modules = list(modules)
    code = next((code for code in modules if name in of_kind("score", code.names)), None)
    if code is None and name not in of_kind("score", REGISTRY):
        if name in COUNTS:
            return FoundScore(Score(name, is_count=True))
        registered = of_kind("score", [*REGISTRY, *(key for code in modules for key in code.names)])
        choices = dict.fromkeys([*BUILT_IN, *COUNTS, *registered])
        raise InputError(f"{unknown('score', name, choices)} For one of your own, name the file that registers it.")
    code = code or snapshot_scorer(name)
    higher = _load(code, name).higher_is_better
    if is_metric:
        higher = is_maximised(name, higher, "give register_score higher_is_better=True or False")
    return FoundScore(Score(name, bool(higher)), code)


def quantised(x: Tensor, bits: int, axis: int | None = None) -> Tensor:
    """Quantises symmetrically. The values along `axis` share a scale, and with None all do."""
    if not x.numel():
        return x
    largest = x.abs().amax() if axis is None else x.abs().amax(axis, keepdim=True)
    scale = largest.clamp(min=1e-30) / (2 ** (bits - 1) - 1)
    return torch.empty_like(x).copy_((x * (1 / scale)).round() * scale)  # in the same layout, which a kernel may need


@torch.no_grad()
def quantise_weights(model: GPT, bits: int, group: int | None = None) -> None:
    """Each output channel of each FFN matrix has its own scale, or one for every `group` of its inputs."""
    for name, weight in model.named_parameters():
        role = model.roles[name]
        if role.part == "ffn" and role.use.kind == "matrix":
            axis = role.use.fan_in_axis
            weight.data = weight.data.contiguous()
            for matrix in role.matrices(weight):
                for part in matrix.split(group or matrix.shape[axis], axis):
                    part.copy_(quantised(part, bits, axis))


def _model(run: Run) -> GPT:
    """Loads the model, onto an accelerator if the run was trained on one and there is one here."""
    was_on_cpu = not run.result or run.result.hardware["device"] == "cpu"
    if not was_on_cpu:
        device = pick_device("auto").type  # which is the current GPU, if it is one
        run.model = load_model(run, run.model.shape.vocab_size, run.model.variants, device)
    return run.model


def _fp32_loss(run: Run) -> float:
    return mean_loss(run.model, run.splits[run.held_out].rows, "fp32")


def _with_smallest_zeroed(run: Run, share: float) -> tuple[float, float]:
    """The loss, and the share of hidden values that were then zero."""
    zeros = values = 0

    def zero_smallest(x: Tensor, is_hidden: bool) -> Tensor:
        nonlocal zeros, values
        if not is_hidden:
            return x
        if count := int(share * x.numel()):
            size = x.abs()
            x = x * (size > float(np.partition(size.cpu().numpy(), count - 1, axis=None)[count - 1]))
        zeros, values = zeros + x.numel() - int(x.count_nonzero()), values + x.numel()
        return x

    with changing_activations(run.model, zero_smallest):
        loss = _fp32_loss(run)
    if not values:
        raise InputError("its hidden values cannot be found, since no matrix product gives its output")
    return loss, zeros / values


class _Interceptor(Tracer):
    def __init__(self, ffn: nn.Module, x: Tensor, tokens: Tensor, uses: dict[str, Use], change: Change) -> None:
        super().__init__(ffn, x, tokens)
        self.known, self.change = uses, change

    def call(self, func: Any, args: Any, kwargs: Any) -> Any:
        op, args = func.overloadpacket.__name__, list(args)
        if op in PRODUCTS or op == "convolution":
            left = PRODUCTS.get(op, 0)
            for place, other in (left, left + 1), (left + 1, left):
                given, weights = self._of(args[place]), self._of(args[other]).derived_from
                if given.from_input and weights:
                    self.alive.append(args[place])
                    args[place] = self.change(args[place], any(self.known[name].output for name in weights))
                    self.contents[memory(args[place])] = given
        return super().call(func, args, kwargs)


@contextmanager
def changing_activations(model: GPT, change: Change) -> Iterator[None]:
    uses = {ffn.module: ffn.spec.traced.uses for ffn in model.ffns}
    with ExitStack() as hooks, ExitStack() as intercepting:

        def enter(ffn: nn.Module, given: tuple[Tensor, ...], named: dict[str, Tensor]) -> None:
            intercepting.enter_context(_Interceptor(ffn, given[0], named.get("tokens", given[0]), uses[ffn], change))

        for ffn in uses:
            hooks.enter_context(ffn.register_forward_pre_hook(enter, with_kwargs=True))
            hooks.enter_context(ffn.register_forward_hook(lambda *_: intercepting.close()))
        yield
