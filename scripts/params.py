"""The same as `mini-transformer params`."""

import sys

from mini_transformer.cli import main

if __name__ == "__main__":
    sys.exit(main(["params", *sys.argv[1:]]))
