"""A minimal GPT with a swappable FFN. Start with gpt.py. It needs nothing but torch."""

from pathlib import Path

# Modules that were released under this package's name, and have moved, can still be imported from it.
__path__.append(str(Path(__file__).parents[1] / "compat" / "model_paths"))
