"""Lion, which steps by the sign of a mix of the gradient and its average (Chen et al., 2023)."""

import torch

from mini_transformer import register_optimizer


@register_optimizer("lion")
class Lion(torch.optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                average = self.state[weight].setdefault("average", torch.zeros_like(weight))
                weight.sub_(average.lerp(weight.grad, 0.1).sign(), alpha=group["lr"])
                average.lerp_(weight.grad, 0.01)
