"""Labels that would pass for classes, and are more likely something else. data.task=classification ends the doubt."""

import re
from collections import Counter
from collections.abc import Collection

import numpy as np

from msdf.data.column_kinds import are_scores
from msdf.data.labels import real_values, sort_labels
from msdf.data.rows import MISSING, Rows
from msdf.data.wording import excerpt, listing
from msdf.errors import UserError

_MARKS = re.compile(r"[,;|，；、]|\b ?# ?\b")
_GAPS = re.compile(r"[ /]")  # which ordinary names hold too
_PHRASE = re.compile(r"(^| )(very|not|yes|no|other|and|or|&)\b|&")
_MOST_HEADER_ROWS = 3


def doubt_classes(rows: Rows, notes: list[str]) -> None:
    labels = real_values(rows)
    column = f"Column '{rows.label_column}' of {rows.name}"
    way_out = "set data.task=classification to make each different value a class."
    if are_scores(labels):
        raise UserError(
            f"{column} holds decimal scores, such as {listing(sort_labels(labels), 4)}, and msdf has no regression. "
            f"Round them to a few classes, set data.label to another column, or {way_out}"
        )
    if joined := _joined_tags(labels, _MARKS) or _joined_tags(labels, _GAPS):
        raise UserError(
            f"{column} seems to have multi-label rows, such as {excerpt(joined)}, and msdf gives each text one label. "
            f"Keep one label a row, or {way_out}"
        )
    alone = np.bincount(rows.codes[rows.codes != MISSING], minlength=len(rows.values)) == 1
    first = [at for at, code in enumerate(rows.codes[:_MOST_HEADER_ROWS]) if code != MISSING and alone[code]]
    if first and len(first) == alone.sum() < len(alone):
        notes.append(
            f"Only data row {' and '.join(str(at + 1) for at in first)} of {rows.name} has the label "
            f"{listing(rows.values[rows.codes[at]] for at in first)}. If such a row is part of the header, delete it."
        )


def _joined_tags(labels: Collection[str], separator: re.Pattern[str]) -> str | None:
    """A label whose parts behave as tags do: they also stand alone, or change places."""
    alone = {label.casefold() for label in labels}
    pieces = {label: [part.strip() for part in separator.split(label.casefold()) if part.strip()] for label in labels}
    joined = {label: parts for label, parts in pieces.items() if len(set(parts)) > 1}
    tags = {label: parts for label, parts in joined.items() if not _PHRASE.search(label.casefold())}
    anchored = [label for label, parts in tags.items() if alone & set(parts)]
    later = {part for parts in tags.values() for part in parts[1:]}
    moving = [label for label, parts in tags.items() if parts[0] in later]
    if separator is _MARKS:  # 'sport|golf' beside 'sport|judo' is a path, and does neither
        return next(iter(anchored + moving), None)
    if moving and len(tags) >= len({part for parts in tags.values() for part in parts}):
        return moving[0]  # a few words in many combinations
    if len(anchored) < len(joined):  # some are names of several words, so all may be
        return None
    # A word before other labels is likely their adjective, as in 'mostly true'. One after them is a tag.
    endings = Counter(parts[-1] for parts in tags.values() if parts[0] in alone)
    return next((label for label, parts in tags.items() if set(parts) <= alone or endings[parts[-1]] > 1), None)
