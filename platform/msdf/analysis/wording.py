"""How scores, settings and users' text are written, the same in the terminal, the page and the tables."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Any

from msdf.config.base import Settings
from msdf.tasks.own_metric import OWN_PREFIX
from msdf.tasks.task import find_metric

MISSING = "–"
MINUS = "−"
_METRIC_NAMES = {name: name.upper() for name in ("auc", "rmse", "mae")} | {"rare_recall": "rare-class recall"}
_METRIC_NAMES |= {"spearman": "Spearman correlation", "pearson": "Pearson correlation"}
# Controls, lone surrogates, and the marks that would reverse the text around them.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff\u202a-\u202e\u2066-\u2069\ufffe\uffff]")
# East Asian editions of Excel also accept the full-width forms.
_FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@＝＋－＠]")
_HARMLESS = re.compile(r"[+-]|[+-]([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")


def metric_name(metric: str) -> str:
    return _METRIC_NAMES.get(metric, metric.removeprefix(OWN_PREFIX).replace("_", " ").replace("f1", "F1"))


def metric_heading(metric: str) -> str:
    name = metric_name(metric)
    return name[0].upper() + name[1:] + (" (%)" if in_percent(metric) else "")


def in_percent(metric: str) -> bool:
    return find_metric(metric).percent


def scale(metric: str) -> int:
    return 100 if in_percent(metric) else 1


def number(metric: str, value: float | None, signed: bool = False) -> str:
    """A score or a difference without its unit, as in 91.25 or +0.0132."""
    if value is None:
        return MISSING
    digits = 2 if in_percent(metric) else 4
    return f"{value * scale(metric):{'+' if signed else ''}z.{digits}f}".replace("-", MINUS)


def mean_and_spread(metric: str, mean: float | None, std: float | None) -> str:
    return number(metric, mean) + ("" if std is None else f" ± {number(metric, std)}")


def level(metric: str, value: float | None) -> str:
    return number(metric, value) + ("%" if in_percent(metric) and value is not None else "")


def scored(metric: str, value: float) -> str:
    """As in "91.25% macro F1" or "0.3121 loss"."""
    return f"{level(metric, value)} {metric_name(metric)}"


def gap(metric: str, difference: float) -> str:
    return number(metric, abs(difference)) + (" points" if in_percent(metric) else "")


def span(metric: str, interval: Sequence[float] | None, signed: bool = False) -> str:
    return MISSING if interval is None else " to ".join(number(metric, end, signed) for end in interval)


def count(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'' if amount == 1 else 's'}"


def listed(phrases: Sequence[str]) -> str:
    return " and ".join(phrases) if len(phrases) < 3 else f"{', '.join(phrases[:-1])} and {phrases[-1]}"


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def magnitude(value: float | None) -> str:
    """Three significant digits, as in 0.482 or 14.3 M."""
    if value is None:
        return MISSING
    rounded = float(f"{value:.3g}")
    for size, suffix in ((1e9, "B"), (1e6, "M"), (1e3, "k")):
        if rounded >= size:
            return f"{rounded / size:g} {suffix}"
    return f"{rounded:g}"


def setting(value: Any) -> str:
    """A value as a job file would give it."""
    if value is None or isinstance(value, bool):
        return "null" if value is None else str(value).lower()
    if isinstance(value, float):
        text = f"{value:.2e}" if 0 < abs(value) < 1e-3 else f"{value:.4g}"
        return re.sub(r"\.?0*e-0?", "e-", text) if "e-" in text else text
    return one_line(str(value))


def assignments(settings: Settings) -> str:
    return " ".join(f"{key}={setting(value)}" for key, value in settings.items())


def one_line(text: str, width: int | None = None) -> str:
    """Printable text on one line, cut to `width` columns."""
    text = " ".join(_UNPRINTABLE.sub(" ", text).split())
    if width is None or columns(text[: width + 1]) <= width:
        return text
    kept = text[: width - 1]
    while columns(kept) >= width:
        kept = kept[:-1]
    return kept + "…"


def columns(text: str) -> int:
    """The width of a text, with two columns for a Chinese character."""
    return sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in text)


def as_text(cell: str) -> str:
    """A CSV cell, behind an apostrophe if a spreadsheet would run it as a formula. Numbers stay as they are."""
    return f"'{cell}" if _FORMULA.match(cell) and not _HARMLESS.fullmatch(cell) else cell


def verdict_words(variant: dict[str, Any]) -> str:
    verdict = variant["verdict"]
    if not variant.get("equivalent"):
        return verdict
    return "equivalent" if verdict == "unclear" else f"{verdict}, yet equivalent"


def baseline_label(name: str) -> str:
    return "TF-IDF baseline" if name.startswith("TF-IDF") else "Frozen encoder"
