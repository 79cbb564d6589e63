"""From losses to verdicts. Nothing here imports torch, or draws or writes anything."""
