"""python -m imr_fast.train is the same as imr-fast train."""

import sys

from imr_fast.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
