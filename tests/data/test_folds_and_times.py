import numpy as np
import pytest

from msdf.data.stratified import assign_folds
from msdf.errors import UserError
from tests.data.samples import as_csv, load


@pytest.mark.parametrize("seed", range(8))
def test_folds_are_stratified_and_keep_units_whole(seed):
    random = np.random.default_rng(seed)
    count, strata = int(random.integers(2, 8)), random.choice(5, 600, p=[0.5, 0.3, 0.15, 0.04, 0.01])
    table = np.zeros((count, 5))
    np.add.at(table, (assign_folds(strata, np.arange(600), count, seed), strata), 1)
    assert np.ptp(table, axis=0).max() <= 1 and np.ptp(table.sum(1)) <= 1
    units = np.unique(random.integers(200, size=600), return_inverse=True)[1]
    folds = assign_folds(strata, units, count, seed)
    assert len(set(zip(units, folds, strict=True))) == units.max() + 1 and np.ptp(np.bincount(folds)) <= 12


def test_a_validation_file_joins_the_folds_and_test_stays_apart(write):
    rows = [(f"text {n}", "ab"[n % 2], f"user {n // 3}") for n in range(90)]
    train, more = (
        write(as_csv(rows[:60], ("text", "label", "user"))),
        write(as_csv(rows[60:], ("text", "label", "user")), "v.csv"),
    )
    corpus = load(train, validation=more, folds=3, group="user")
    assert corpus.validation is corpus.train and len(corpus.train) + len(corpus.test) == 90
    users = [int(text.split()[1]) // 3 for text in corpus.train.texts.to_pylist()]
    assert len(set(zip(users, corpus.folds, strict=True))) == len(set(users))
    assert corpus.fingerprint != load(train, validation=more, folds=4, group="user").fingerprint
    with pytest.raises(UserError, match="needs more than these"):
        load(train, folds=20, group="user")


def days(corpus):
    return {
        name: sorted({int(text.split()[1]) for text in split.texts.to_pylist()})
        for name, split in corpus.splits.items()
    }


def dated(write, form, more=()):
    order = np.random.default_rng(0).permutation(80)
    rows = [(f"day {n // 4} note {n}", "ab"[n % 2], form(n // 4)) for n in order]
    return write(as_csv([*rows, *more], ("text", "label", "when")))


@pytest.mark.parametrize(
    "form",
    [
        str,
        lambda day: f"2026-03-{day + 1:02}",
        lambda day: f"2026-03-{day + 1:02}T09:30:00+0{day % 3}:00",
        lambda day: f"{day + 1}/3/2026",
        lambda day: f"3/{day + 1}/2026 14:05",
        lambda day: f"March {day + 1}, 2026",
    ],
)
def test_the_latest_rows_are_held_out(write, form):
    assert days(load(dated(write, form), time="when")) == {
        "train": [*range(16)],
        "validation": [16, 17],
        "test": [18, 19],
    }


def test_folds_never_train_on_rows_later_than_test(write):
    file = dated(write, str)
    assert days(load(file, time="when", folds=2))["test"] == [18, 19]
    with pytest.raises(UserError, match="could be later than the test rows"):
        load(file, time="when", folds=2, validation=write([("day 30", "a")], "later.csv"))


def test_rows_without_a_time_or_repeated_later_are_dropped_and_counted(write):
    corpus = load(dated(write, str, [("day 3 undated", "a", ""), ("day 19 note 79", "b", 0)]), time="when")
    assert corpus.report.dropped == {"no time": 1, "text or group also in a later split": 1}
    assert days(corpus)["train"] == [*range(16)]


@pytest.mark.parametrize(
    ("form", "message"),
    [
        (lambda day: f"{day % 10 + 1}/{day // 10 + 1}/2026", "day or the month first"),
        (lambda day: "soon" if day == 7 else day, "cannot read 'soon'"),
        (lambda day: 2026, "too few different times"),
    ],
)
def test_times_that_give_no_order_are_refused(write, form, message):
    with pytest.raises(UserError, match=message):
        load(dated(write, form), time="when")
