"""One scheme of labels across several files, or across a file and a saved model."""

from collections.abc import Mapping, Sequence

import pyarrow.compute as pc

from msdf.config.schema import DataConfig
from msdf.data.label_doubts import doubt_classes
from msdf.data.label_names import match_names
from msdf.data.labels import Labelling, check_classes, label_rows, own_names, real_values, sort_labels, unseen_labels
from msdf.data.portions import Account
from msdf.data.rows import Rows
from msdf.data.wording import count, listing
from msdf.errors import UserError


def find_names(
    rows: Rows, config: DataConfig, trained: Mapping[str, str], account: Account, known: Sequence[str] = ()
) -> dict[str, str]:
    """The name of each of the file's labels. `trained` and `known` are a saved model's names and labels."""
    values = real_values(rows)
    if not config.label_names or not values:
        named = own_names(rows)
        if known and not set(named.values()) & set(known):  # the model knows other names, or none
            has_names = set(values) <= set(known) and set(values) != set(trained)
            named = {} if has_names else dict(trained)
        return named
    names = match_names(config.label_names, values, trained)
    if names and not isinstance(config.label_names, Mapping):
        account.notes.append(f"Named the labels in order: {listing(f'{raw} = {name}' for raw, name in names.items())}.")
    return names


def label_files(
    files: Mapping[str, Rows], names: Mapping[str, str], config: DataConfig, account: Account
) -> tuple[dict[str, Labelling], list[str]]:
    """Each file's classes, and the sorted list of them all."""
    train = files["train"]
    labellings = {"train": label_rows(train, names, (), account.notes)}
    counts = labellings["train"].counts(pc.binary_length(train.texts).to_numpy() > 0)
    if config.task is None and not names:  # whoever names the labels takes them for classes
        doubt_classes(train, account.notes)
    check_classes(counts, train)
    labels = list(counts)
    for role, rows in list(files.items())[1:]:
        # A split with names of its own may number its classes otherwise.
        its_names = own_names(rows) if rows.class_names not in (None, train.class_names) else names
        labelling = label_rows(rows, its_names, labels, account.notes)
        if rows.values == ["-1"] and "-1" not in train.values:
            labelling = Labelling(rows, [None])
        if not labelling.counts():
            if role != "test":
                raise UserError(
                    f"{rows.name} has no labels, and validation needs them. Add column '{train.label_column}'."
                )
            account.notes.append(
                f"{rows.name} has no labels (column '{train.label_column}'): it will be predicted, and not scored."
            )
        labels += [new for new in note_unseen(labelling, list(counts), names, train.name, account) if new not in labels]
        labellings[role] = labelling
    return labellings, sort_labels(labels)


def note_unseen(
    labelling: Labelling, known: Sequence[str], names: Mapping[str, str], where: str, account: Account
) -> list[str]:
    if unseen := unseen_labels(labelling, known, names, where):
        counts = labelling.counts()
        account.notes.append(
            f"The label {listing(unseen)} is in {labelling.rows.name} and not in {where}: "
            f"its {count(sum(counts[label] for label in unseen), 'row')} will count as mistakes."
        )
    return unseen
