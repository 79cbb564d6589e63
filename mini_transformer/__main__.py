"""`python -m mini_transformer`, which is also what `torchrun -m` starts."""

import sys

from mini_transformer.cli import main

if __name__ == "__main__":
    sys.exit(main())
