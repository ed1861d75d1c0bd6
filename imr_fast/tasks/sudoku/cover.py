"""Whether a puzzle can be completed, as an exact cover. The generator asks this for each digit.

A set of candidates is an integer, with the bit cell * side + digit - 1 for each.
"""

import functools
import operator

import numpy as np


class Cover:
    """A rule is a set of candidates of which a solution has exactly one."""

    def __init__(self, units: np.ndarray) -> None:
        side = units.shape[1]
        numbers = np.arange(side**3).reshape(-1, side)
        members = np.concatenate([numbers, numbers[units].swapaxes(1, 2).reshape(-1, side)])
        self.rules = [sum(1 << number for number in rule) for rule in members.tolist()]
        self.everything = (1 << side**3) - 1
        # What stays possible once a candidate is chosen.
        self.beside = [
            self.everything ^ functools.reduce(operator.or_, self._rules_of(number)) | 1 << number
            for number in range(side**3)
        ]

    def _rules_of(self, number: int) -> list[int]:
        return [rule for rule in self.rules if rule >> number & 1]

    def is_solvable(self, possible: int, rules: list[int]) -> bool:
        """Whether some of the `possible` candidates meet all of these rules."""
        while True:
            before, undecided = possible, []
            for rule in rules:
                if (count := (left := possible & rule).bit_count()) > 1:
                    undecided.append(rule)
                elif count:
                    possible &= self.beside[left.bit_length() - 1]
                else:
                    return False
            if not (rules := undecided):
                return True
            if possible == before:
                break
        left = min((possible & rule for rule in rules), key=int.bit_count)
        number = left.bit_length() - 1
        tries = possible & self.beside[number], possible ^ 1 << number
        return any(self.is_solvable(each, rules) for each in tries)
