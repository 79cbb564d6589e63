import torch

from mini_transformer import register_score


@register_score("accuracy", higher_is_better=True)
def accuracy(run):
    inputs, targets = run.tokens("test")
    with torch.no_grad():
        guesses = run.model(inputs).argmax(-1)
    return (guesses == targets).sum() / (targets >= 0).sum()
