"""A trained model as a folder for `transformers`, which is not needed to write one."""
