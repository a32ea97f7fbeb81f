"""Keeps users' text from running as a formula when a spreadsheet opens a CSV file."""

import re

# East Asian editions of Excel also accept the full-width forms.
_FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@＝＋－＠]")
_HARMLESS = re.compile(r"[+-]|[+-]([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")


def as_text(cell: str) -> str:
    """The cell, behind an apostrophe if it would open as a formula. Plain numbers and a lone sign stay as they are."""
    return f"'{cell}" if _FORMULA.match(cell) and not _HARMLESS.fullmatch(cell) else cell
