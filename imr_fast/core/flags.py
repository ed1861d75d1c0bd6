"""One bit per fact about an example at one depth. Mirrors csrc/arguments.h."""

MEAN_WRONG = 1
LAST_WRONG = 2
MEAN_CHANGED = 4
LAST_CHANGED = 8
NON_FINITE = 16
