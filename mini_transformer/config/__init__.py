"""The schema of a config, its checks, and reading one from a command line or from storage."""

from mini_transformer.config.schema import Config, FFNConfig

__all__ = ["Config", "FFNConfig"]
