"""The task of data that obeys no rules that we know."""

from imr_fast.core.task import Task


class Classes(Task):
    _name: str = "classes"
