import sys

from imr_fast.cli import main

sys.exit(main())
