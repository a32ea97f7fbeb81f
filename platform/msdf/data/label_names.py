"""data.label_names, as a map from the labels in a file to their names."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path

from msdf.data.readers.byte_sources import File
from msdf.data.readers.decoding import decode
from msdf.data.rows import clean_label
from msdf.data.wording import count, listing
from msdf.errors import UserError, nearest


def is_integer(label: str) -> bool:
    return re.fullmatch(r"[+-]?[0-9]+", label) is not None


def match_names(
    setting: list[str] | Mapping[str, str] | str, labels: Collection[str], trained: Mapping[str, str]
) -> dict[str, str]:
    """`trained` is a model's own map, which settles what a file with only some of the classes leaves open."""
    if isinstance(setting, Mapping):
        given = {clean_label(label): clean_label(name) for label, name in setting.items()}
        if not {*given, *given.values()} & set(labels):
            raise UserError(
                f"data.label_names names {listing(given)}, but the labels are {listing(labels)}. Name those."
            )
        return given
    names = [clean_label(name) for name in (_read_names(setting) if isinstance(setting, str) else setting)]
    if len(set(names)) < len(names) or not all(names):
        raise UserError(f"data.label_names has an empty or repeated name: {listing(names)}. Give each class its own.")
    if not all(map(is_integer, labels)):
        if {label.casefold() for label in labels} & {name.casefold() for name in names}:
            return {}  # the file has the names already
        raise UserError(
            f"A list of data.label_names is for labels that are numbers, and these are {listing(labels)}. "
            "Remove it, or give a map: data.label_names={label: name, ...}."
        )
    ordered = sorted(labels, key=int)
    if len(ordered) == len(names):
        return dict(zip(ordered, names, strict=True))
    if list(trained.values()) == names and set(labels) <= set(trained):
        return dict(trained)
    starts = [start for start in (0, 1) if all(start <= int(label) < start + len(names) for label in labels)]
    if len(starts) != 1:
        raise UserError(
            f"data.label_names has {count(len(names), 'name')} for the {count(len(ordered), 'label')} "
            f"{listing(ordered)}. Give one name a label, in order, or a map: data.label_names={{label: name, ...}}."
        )
    spelled = {int(label): label for label in labels}
    return {spelled.get(number, str(number)): name for number, name in enumerate(names, starts[0])}


def _read_names(setting: str) -> list[str]:
    path = Path(setting)
    if not path.is_file():
        hint = nearest(path.name, (entry.name for entry in path.parent.glob("*")))
        raise UserError(f"data.label_names: no such file: {setting}.{hint} A list is written [first,second].")
    text = decode(File(path), None)
    with text.open() as stream:
        return [line for line in text.lines(stream) if line.strip()]
