"""The same as `mini-transformer evaluate`."""

import sys

from mini_transformer.cli import main

if __name__ == "__main__":
    sys.exit(main(["evaluate", *sys.argv[1:]]))
