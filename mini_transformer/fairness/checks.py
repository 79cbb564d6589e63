"""What a user's part depends on, found by calling it: later positions, earlier ones, or its own past calls.

One that reads later positions sees its own targets, and would beat every honest one.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from mini_transformer.errors import Note, VariantError
from mini_transformer.fairness.build import GPT
from mini_transformer.fairness.widths import PartSpec
from mini_transformer.isolation import matmul_precision, seed_device, set_deterministic, state_restored
from mini_transformer.model.attention import rotary_table
from mini_transformer.model.block import Block
from mini_transformer.model.caller import Caller, after_step_methods, split_result

TOLERANCE = 1e-3  # of the output's RMS, which is far above rounding in fp32


class _NoDropout(TorchFunctionMode):
    """Turns dropout off. An expert's masks depend on how many tokens it gets, which would look like a leak."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if func is F.dropout else func(*args, **(kwargs or {}))


@contextmanager
def _full_precision() -> Iterator[None]:
    """Allows every kernel, and turns off TF32, whose rounding could pass for a leak."""
    deterministic = torch.are_deterministic_algorithms_enabled()
    set_deterministic(False)
    try:
        with matmul_precision("highest"):
            yield
    finally:
        set_deterministic(deterministic)


class _Inputs:
    """Two unrelated inputs, and any splice of them."""

    def __init__(self, model: GPT) -> None:
        shape, device = model.shape, model.tokens.weight.device
        draw = torch.Generator().manual_seed(0)
        self.x, other = torch.randn(2, 2, shape.context, shape.d_model, generator=draw).to(device)
        self.other_x = 3 * other + 1  # so that any statistic moves
        self.ids, self.other_ids = torch.randint(shape.vocab_size, (2, 2, shape.context), generator=draw).to(device)
        self.cuts = {1, shape.context // 2, shape.context // 2 + 1, shape.context - 1} & set(range(1, shape.context))

    def replaced(self, positions: slice) -> tuple[Tensor, Tensor]:
        x, ids = self.x.clone(), self.ids.clone()
        x[:, positions], ids[:, positions] = self.other_x[:, positions], self.other_ids[:, positions]
        return x, ids


@contextmanager
def _isolated(model: GPT, training: bool) -> Iterator[None]:
    """Puts the model in training or evaluation mode, and afterwards restores it and the generators."""
    device, modules = model.tokens.weight.device, nn.ModuleList([*model.blocks, model.norm])
    rng_restored = torch.random.fork_rng([device] if device.type == "cuda" else [])
    with rng_restored, state_restored(modules), _full_precision(), _NoDropout(), torch.set_grad_enabled(training):
        modules.train(training)
        seed_device(0, device)
        yield


def _differs(before: Tensor, after: Tensor, positions: slice) -> bool:
    return bool(((after - before)[:, positions].abs() > TOLERANCE * before.square().mean().sqrt()).any())


def require_causal(model: GPT, trained: bool) -> None:
    """Changes the later positions of each block's input, and watches the earlier ones of each part's output."""
    inputs = _Inputs(model)
    for training in False, True:
        before = _through_blocks(model, training, *inputs.replaced(slice(0)), noise_seed=0)
        for cut in inputs.cuts:
            # Noise is allowed in training, and not in evaluation.
            after = _through_blocks(model, training, *inputs.replaced(slice(cut, None)), 0 if training else cut)
            for (spec, layer, first), (_, _, second) in zip(before, after):
                if _differs(first, second, slice(cut)):
                    raise _looks_ahead(spec, layer, trained, training)


def _through_blocks(
    model: GPT, training: bool, x: Tensor, tokens: Tensor, noise_seed: int
) -> list[tuple[PartSpec, int, Tensor]]:
    """Each part with its layer and output. All blocks get `x`, so that one's rounding cannot tip the next's router."""
    outputs, specs, layer = [], {part.module: part.spec for part in model.parts}, 0

    def keep(module: nn.Module, given: object, result: Tensor) -> None:
        outputs.append((specs[module], layer, split_result(result)[0].detach().float().clone()))

    rotary = None if model.positions is not None else rotary_table(x.shape[1], model.shape.head_dim, x.device)
    with _isolated(model, training), ExitStack() as hooks:
        for module in specs:
            hooks.enter_context(module.register_forward_hook(keep))
        for layer in range(len(model.blocks)):
            seed_device(noise_seed, x.device)
            Block.forward(model.blocks[layer], x, rotary, tokens)  # and not its compiled form
        model.norm(x)
    return outputs


def _looks_ahead(spec: PartSpec, layer: int, trained: bool, training: bool) -> VariantError:
    age = "trained" if trained else "new"
    mode = "in training mode" if training else "or at random, in evaluation"
    return VariantError(
        f"{spec.title} looks ahead: in layer {layer} of the {age} "
        f"model, its output at a position changes with later positions, {mode}. Its input is "
        "(batch, position, d_model): use no later position, and no statistic over positions or the batch."
    )


def require_no_dropped_penalty(model: GPT) -> None:
    """Many repositories store a loss on the module, for their own trainer to collect."""
    x, tokens = _Inputs(model).replaced(slice(0))
    for _, ffn, spec in model.parts:
        with _isolated(model, training=True):
            output, penalty = Caller(ffn)(ffn, x.clone(), tokens)
            loss = output.sum() + penalty
            for name, term in _stored_terms(ffn):
                if not loss.requires_grad or torch.autograd.grad(loss, term, None, True, allow_unused=True)[0] is None:
                    raise VariantError(
                        f"{spec.title} stores `{name}` with a gradient, and nothing adds it to the loss. If it is "
                        f"only a statistic, detach it. If it is a penalty, add this method:\n\n"
                        f"    def penalty(self, x):\n        return self.{name}"
                    )


def _stored_terms(ffn: nn.Module) -> Iterator[tuple[str, Tensor]]:
    for path, module in ffn.named_modules():
        for name, value in [*vars(module).items(), *module.named_buffers(recurse=False)]:
            for term in [] if name == "_buffers" else tree_leaves(value):
                if isinstance(term, Tensor) and term.numel() == 1 and term.grad_fn:
                    yield f"{path}.{name}".lstrip("."), term


def mixes_positions(model: GPT) -> bool:
    """Whether any FFN's output at a position depends on earlier ones. Local mixing is outside the FFN."""
    inputs = _Inputs(model)

    def outputs(training: bool, cut: int) -> list[Tensor]:
        with _isolated(model, training):
            return [_call(ffn.module, *inputs.replaced(slice(cut))) for ffn in model.ffns]

    for training in False, True:
        before = outputs(training, 0)
        for cut in inputs.cuts:
            if any(_differs(*pair, slice(cut, None)) for pair in zip(before, outputs(training, cut))):
                return True
    return False


def depends_on_gain(model: GPT) -> bool:
    """Whether ffn(gain * x) / gain changes with the gain, as it does not for ReLU. It overwrites the FFNs' weights."""
    x, tokens = _Inputs(model).replaced(slice(0))
    draw = torch.Generator().manual_seed(0)
    for ffn in {part.spec.name: part.module for part in model.ffns}.values():
        for weight in ffn.parameters():  # an FFN may start as a ReLU, or at zero, and learn to be another
            weight.data += 0.1 * torch.randn(weight.shape, generator=draw)
        for training in False, True:
            with _isolated(model, training):
                plain = _call(ffn, x.clone(), tokens)
            for gain in 1 / 16, 16:
                with _isolated(model, training):
                    if not plain.isfinite().all() or _differs(plain, _call(ffn, gain * x, tokens) / gain, slice(None)):
                        return True
    return False


def _call(ffn: nn.Module, x: Tensor, tokens: Tensor) -> Tensor:
    seed_device(0, x.device)
    return Caller(ffn)(ffn, x, tokens)[0].detach().float()


def check_state(model: GPT, accumulates: bool, recomputes: bool) -> list[Note]:
    """Warnings for an FFN that changes its own state in `forward`, when a step calls that more than once."""
    inputs, notes = _Inputs(model), []
    for _, ffn, spec in model.parts:
        with _isolated(model, training=True):
            first, first_state = _call(ffn, *inputs.replaced(slice(0))), _state(ffn)
            second, second_state = _call(ffn, *inputs.replaced(slice(0))), _state(ffn)
        feeds_back = not torch.allclose(first, second, rtol=1e-6, atol=1e-6 * float(first.abs().max()), equal_nan=True)
        cause = f"{spec.title} changes its own state in forward"
        remedy = "Only gather figures in forward, and apply them in after_step"
        if feeds_back and recomputes:
            raise VariantError(
                f"{cause}, so the second pass of train.activation_checkpointing would give a wrong gradient. "
                f"{remedy}, or turn checkpointing off."
            )
        if not feeds_back and (first_state == second_state or after_step_methods(ffn)):
            continue
        if accumulates:
            notes.append(Note("state", f"{cause}, so its result may depend on train.micro_batch_size.", f"{remedy}."))
        if recomputes:
            fact = f"{cause}, which train.activation_checkpointing recomputes wrongly if its output reads it."
            notes.append(Note("state", fact, f"{remedy}."))
    return list(dict.fromkeys(notes))


def _state(ffn: nn.Module) -> str:
    numbers = [value for inner in ffn.modules() for value in vars(inner).values() if isinstance(value, int | float)]
    sums = [tensor.detach().float().abs().sum().item() for tensor in (*ffn.parameters(), *ffn.buffers())]
    return repr((numbers, sums))
