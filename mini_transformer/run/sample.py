"""Text from a trained model."""

import math

import torch
from tokenizers import Tokenizer

from mini_transformer.config.schema import derive_seed
from mini_transformer.data.tokenizer import end_of_text
from mini_transformer.errors import InputError
from mini_transformer.fairness.build import GPT


@torch.no_grad()
def generate(
    model: GPT, tokenizer: Tokenizer, prompt: str, tokens: int, temperature: float, top_k: int, seed: int
) -> str:
    """The prompt and its continuation. Without a prompt, it starts as a document does."""
    if tokens < 0 or top_k < 1 or not 0 <= temperature < math.inf:
        raise InputError("--tokens and --temperature must be 0 or more, and --top-k at least 1.")
    if model.config.tokenizer.kind == "char" and (unseen := sorted(set(prompt) - set(tokenizer.get_vocab()))):
        raise InputError(f"The prompt has characters that the model's text did not: {unseen}. Leave them out.")
    ids = tokenizer.encode(prompt, add_special_tokens=False).ids or [end_of_text(tokenizer) or 0]
    generator, known = torch.Generator().manual_seed(derive_seed(seed)), len(ids)
    for _ in range(tokens):
        logits, choices = model(torch.tensor([ids[-model.config.model.context :]]))[0, -1].sort(descending=True)
        odds = ((logits[:top_k] - logits[0]) / max(temperature, 1e-9)).softmax(0)
        ids.append(int(choices[torch.multinomial(odds, 1, generator=generator)]))
    return tokenizer.decode(ids if prompt else ids[known:])
