"""The same as `mini-transformer compare`."""

import sys

from mini_transformer.cli import main

if __name__ == "__main__":
    sys.exit(main(["compare", *sys.argv[1:]]))
