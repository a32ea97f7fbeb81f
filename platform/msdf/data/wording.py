"""Pieces of the messages about data."""

from collections.abc import Iterable


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def excerpt(text: str, width: int = 60) -> str:
    return repr(text if len(text) <= width else text[:width] + "...")


def listing(names: Iterable[str], most: int = 8, width: int = 40) -> str:
    every = list(names)
    shown = ", ".join(excerpt(name, width) for name in every[:most])
    return shown if len(every) <= most else f"{shown} and {len(every) - most:,} more"
