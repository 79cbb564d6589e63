"""A minimal GPT with a swappable FFN. Start with gpt.py. It needs nothing but torch."""
