"""The fingerprint of a user's parts, on the CPU in fp32. Stored runs hold these, so the recipe must not change."""

import re
from collections import defaultdict
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor, nn

from mini_transformer.fairness.build import GPT
from mini_transformer.model.caller import Caller, after_step_methods
from mini_transformer.storage.fingerprint import Fingerprint
from mini_transformer.variants.seeding import seeded

SCALES = (1.0, 0.125, 8.0)  # of the batch's rows, so that a threshold shows which only training would reach
LENGTH = 128
IN_EVALUATION = "the output in evaluation"

Measured = dict[str, list[Tensor]]


def ffn_fingerprint(model: GPT) -> Fingerprint:
    """It changes the model, which is to be thrown away."""
    measured: Measured = defaultdict(list)
    for name, role in model.roles.items():
        if role.part == "ffn":
            choices = [role.lr, role.optimizer == "muon", role.optimizer == "adamw", role.decays]
            measured[f"the role of {_family(name.partition('.ffn.')[2])}"].append(torch.tensor(choices))
    length = min(model.shape.context, LENGTH)
    draw = np.random.RandomState(0)  # its stream is frozen across releases
    rows = draw.standard_normal((len(SCALES), length, model.shape.d_model)) * np.array(SCALES)[:, None, None]
    x, tokens = (
        torch.from_numpy(rows).float(),
        torch.from_numpy(draw.randint(model.shape.vocab_size, size=rows.shape[:2])),
    )
    for ffn in dict.fromkeys(ffn.module for ffn in model.ffns):
        with seeded(0, "witness"):
            _measure(ffn, x, tokens.long(), measured)
    for part in model.parts[len(model.ffns) :]:
        with seeded(0, "witness"):
            _measure(part.module, x, tokens.long(), of_part := defaultdict[str, list[Tensor]](list))
        for what, tensors in of_part.items():
            measured[f"{what} in {part.spec.title}"] += tensors
    return {what: sketch(tensors) for what, tensors in measured.items()}


def _measure(ffn: nn.Module, x: Tensor, tokens: Tensor, measured: Measured) -> None:
    def keep(what: str, named: Iterable[tuple[str, Tensor | None]]) -> None:
        for name, tensor in named:
            if tensor is not None:
                measured[f"{what} {_family(name)}"].append(tensor.detach().clone())

    call = Caller(ffn)
    keep("the value of", ffn.named_parameters())
    with torch.no_grad():
        output, _ = call(ffn.eval(), x.clone(), tokens)
    keep(f"{IN_EVALUATION} at scale", zip(map(str, SCALES), output))

    x = x.clone().requires_grad_()
    with torch.enable_grad():
        output, penalty = call(ffn.train(), x.clone(), tokens)
        row_losses = (output.flatten(1) * fixed_vector(x[0].numel(), 1).float()).sum(1) / x[0].numel() ** 0.5
        loss = (row_losses / torch.tensor(SCALES).square().clamp(min=1)).sum() + penalty
        if loss.requires_grad:
            loss.backward()
    keep("the output in training at scale", zip(map(str, SCALES), output))
    measured["the penalty"].append(torch.as_tensor(penalty).detach())
    keep("the gradient of", [("the input", x.grad), *((name, weight.grad) for name, weight in ffn.named_parameters())])

    before = {name: tensor.detach().double().clone() for name, tensor in ffn.state_dict().items() if _is_real(tensor)}
    with torch.no_grad():
        for after_step in after_step_methods(ffn):
            after_step()
    if after_step_methods(ffn):
        after = ffn.state_dict()
        keep("what after_step does to", ((name, after[name].double() - was) for name, was in before.items()))
    keep("the buffer", ffn.named_buffers())


def _is_real(value: object) -> bool:
    return isinstance(value, Tensor) and not value.is_complex()


def _family(name: str) -> str:
    return re.sub(r"(?<=[a-z])s\.\d+\.", "s.*.", name)  # as in experts.3.


def fixed_vector(length: int, number: int) -> Tensor:
    """It has no period that a tensor's shape could share, and needs no generator."""
    index = torch.arange(1, length + 1, dtype=torch.float64)
    return (index.square().remainder(1_000_003) * 0.618_033_988_75 * number).frac() * 2 - 1


def sketch(tensors: list[Tensor]) -> list[float]:
    real = [torch.view_as_real(tensor) if tensor.is_complex() else tensor.to_dense() for tensor in tensors]
    values = torch.cat([tensor.flatten().double() for tensor in real]).nan_to_num(0, 0, 0)
    return [float(values.norm()), *(float(values @ fixed_vector(len(values), number)) for number in (1, 7))]
