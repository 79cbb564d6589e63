"""The same as `mini-transformer report`."""

import sys

from mini_transformer.cli import main

if __name__ == "__main__":
    sys.exit(main(["report", *sys.argv[1:]]))
