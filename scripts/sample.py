"""The same as `mini-transformer sample`."""

import sys

from mini_transformer.cli import main

if __name__ == "__main__":
    sys.exit(main(["sample", *sys.argv[1:]]))
