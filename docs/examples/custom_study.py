"""Is tanh better than ReLU for fitting a curve with a small network?"""

import torch
from torch import nn

from mini_transformer import run_custom_study


def train(variant, lr, seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(1, 32), {"relu": nn.ReLU(), "tanh": nn.Tanh()}[variant], nn.Linear(32, 1))
    optimizer, x = torch.optim.Adam(model.parameters(), lr), torch.linspace(-3, 3, 256)[:, None]
    for _ in range(300):
        loss = (model(x) - torch.sin(2 * x)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return loss.log().item()


found = run_custom_study(train, ["relu", "tanh"], lrs=[0.01, 0.02, 0.04], seeds=10)["tanh"]
print(f"{found.verdict}: {found.diff:+.2f} ({found.low:+.2f} to {found.high:+.2f})")
