"""Fits one dimension of a search space to the encoders and the data."""

from dataclasses import replace
from typing import Any

from msdf.config.base import Settings
from msdf.config.validation import arch_of
from msdf.errors import UserError
from msdf.models.heads.options import options_class
from msdf.search.dimensions import STRUCTURAL, Dimension
from msdf.search.distributions import distribution_of
from msdf.search.materials import TokenizedData
from msdf.search.resolve import LONGEST_BY_DEFAULT, head_width, resolve


def scale_of(key: str, dimension: Dimension, settings: Settings, tokenized: TokenizedData) -> float:
    """What a range is multiplied by: for a relative one, the recipe's value for this architecture and encoder."""
    if not dimension.relative:
        return 1
    model = {name: settings[name] for name in (*STRUCTURAL, "model.trust_remote_code") if name in settings}
    return resolve(model, tokenized).settings()[key]


def fitted(key: str, dimension: Dimension, contexts: list[Settings], tokenized: TokenizedData) -> Dimension:
    """`contexts` holds the fixed settings once for each architecture and encoder that the key can meet."""
    if any(key in options_class(arch_of(context)).width_divisors for context in contexts):
        dimension = replace(dimension, choices=_divisors(key, dimension, contexts, tokenized))
    elif key == "train.max_length" and dimension.low is None:
        dimension = replace(dimension, choices=_lengths(dimension, contexts, tokenized))
    for context in contexts:
        within: Any = distribution_of(dimension, scale_of(key, dimension, context, tokenized))
        for value in dimension.choices or (within.low, within.high):
            resolve(context | {key: value}, tokenized)
    return dimension


def _divisors(key: str, dimension: Dimension, contexts: list[Settings], tokenized: TokenizedData) -> list[int | None]:
    jobs = [resolve(context | {key: 1}, tokenized) for context in contexts]
    widths = sorted({head_width(job.model, tokenized.of(job.model)) for job in jobs})
    offered = dimension.choices or list(range(dimension.low, dimension.high + 1, int(dimension.step or 1)))
    if not (fitting := [value for value in offered if not any(width % (value or 1) for width in widths)]):
        raise UserError(f"none of {key} {offered} divides the width {' and '.join(map(str, widths))}.")
    return fitting


def _lengths(dimension: Dimension, contexts: list[Settings], tokenized: TokenizedData) -> list[int]:
    """Lengths that the encoders take and that differ in what they cut."""
    views = [tokenized.of(resolve(context, tokenized).model) for context in contexts]
    lengths, ceiling = dimension.choices or [], min(view.encoder.max_length for view in views)
    if dimension.coverage:
        lengths = [min(views[0].length_covering(share), LONGEST_BY_DEFAULT) for share in dimension.coverage]
    longest = max(view.length_covering(1) for view in views)
    by_cut: dict[int, int] = {}
    for length in sorted(min(length or ceiling, ceiling) for length in lengths):
        by_cut.setdefault(min(length, longest), length)
    return list(by_cut.values())
