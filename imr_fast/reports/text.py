"""Keeping users' text as text, on a terminal and in Markdown."""

import re

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
# Anywhere; an underscore unless it is within a word; and at the start of a line.
_MARKUP = re.compile(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])|^[#+=-]|(?<=^\d)[.)](?= )")


def printable(text: str) -> str:
    """With each control character but newline and tab spelled out."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def in_markdown(text: str) -> str:
    text = _MARKUP.sub(r"\\\g<0>", printable(text).replace("\n", " "))
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
