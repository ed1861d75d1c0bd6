"""python -m imr_fast.evaluate is the same as imr-fast evaluate."""

import sys

from imr_fast.cli import main

if __name__ == "__main__":
    sys.exit(main(["evaluate", *sys.argv[1:]]))
