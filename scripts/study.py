"""The same as `mini-transformer study`."""

import sys

from mini_transformer.cli import main

if __name__ == "__main__":
    sys.exit(main(["study", *sys.argv[1:]]))
