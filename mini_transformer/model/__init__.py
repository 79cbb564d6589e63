"""The GPT, its FFN variants, and the counting that makes them comparable."""

from mini_transformer.model import ffn, moe

__all__ = ["ffn", "moe"]  # importing these registers the built-in variants
