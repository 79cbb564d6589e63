"""What is kept on disk, and what identifies it. Nothing here imports torch or Hydra."""
