"""The same as `mini-transformer train`."""

import sys

from mini_transformer.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
