"""The schema of a config, its checks, and reading one from a command line or a file."""
