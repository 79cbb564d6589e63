"""The same as `mini-transformer export`."""

import sys

from mini_transformer.cli import main

if __name__ == "__main__":
    sys.exit(main(["export", *sys.argv[1:]]))
