"""The same as `mini-transformer prepare`."""

import sys

from mini_transformer.cli import main

if __name__ == "__main__":
    sys.exit(main(["prepare", *sys.argv[1:]]))
