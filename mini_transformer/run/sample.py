"""Text that a model writes."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from tokenizers import Tokenizer

from mini_transformer.config.schema import derive_seed
from mini_transformer.data.tokenizer import end_of_text, require_characters
from mini_transformer.errors import InputError
from mini_transformer.fairness.build import GPT
from mini_transformer.model.attention import Attention


@torch.no_grad()
def generate(
    model: GPT, tokenizer: Tokenizer, prompt: str, tokens: int, temperature: float, top_k: int, seed: int
) -> str:
    """The prompt and its continuation. Without a prompt, it starts as a document does."""
    if tokens < 0 or top_k < 1 or not 0 <= temperature < math.inf:
        raise InputError("--tokens and --temperature must be 0 or more, and --top-k at least 1.")
    if model.config.tokenizer.kind == "char":
        require_characters(tokenizer, prompt, "The prompt")
    ids = tokenizer.encode(prompt, add_special_tokens=False).ids or [end_of_text(tokenizer) or 0]
    generator, known, context = torch.Generator().manual_seed(derive_seed(seed)), len(ids), model.shape.context

    def draw(new: list[int], start: int) -> int:
        features, _ = model.features(torch.tensor([new]), start)
        logits, choices = model.logits(features[0, -1]).topk(min(top_k, model.shape.vocab_size))
        odds = ((logits - logits[0]) / max(temperature, 1e-9)).softmax(0)
        return int(choices[torch.multinomial(odds, 1, generator=generator)])

    if not (model.variants.code or model.shape.local_mixing):  # these may need the earlier positions as input
        with _keys_and_values_kept(model):
            seen = 0
            while len(ids) < min(known + tokens, context + 1):
                ids.append(draw(ids[seen:], seen))
                seen = len(ids) - 1
    while len(ids) < known + tokens:  # once the window slides, every key changes
        ids.append(draw(ids[-context:], 0))
    return tokenizer.decode(ids if prompt else ids[known:])


@contextmanager
def _keys_and_values_kept(model: GPT) -> Iterator[None]:
    attentions = [module for module in model.modules() if isinstance(module, Attention)]
    try:
        for attention in attentions:
            attention.past = []
        yield
    finally:
        for attention in attentions:
            attention.past = None
