"""The same as `mini-transformer diagnose`."""

import sys

from mini_transformer.cli import main

if __name__ == "__main__":
    sys.exit(main(["diagnose", *sys.argv[1:]]))
