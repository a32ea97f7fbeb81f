from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from msdf.data.stratified import TRAIN, assign_parts, linked_units, stratified_sample
from msdf.errors import UserError
from tests.data.samples import as_csv, load, noted, numbered, pairs

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=80)
seeds = st.integers(0, 2**31 - 1)
shares = st.lists(st.sampled_from([0.05, 0.1, 0.2, 0.3]), min_size=1, max_size=2)
class_sizes = st.lists(st.integers(1, 200), min_size=2, max_size=8)


@seeded
@given(class_sizes, shares, seeds)
def test_each_class_gets_its_share_to_within_a_row(sizes, shares, seed):
    labels = np.repeat(np.arange(len(sizes)), sizes)
    parts = assign_parts(labels, np.arange(len(labels)), shares, seed)
    for label, size in enumerate(sizes):
        counts = np.bincount(parts[labels == label], minlength=len(shares) + 1)
        if size <= len(shares):
            assert counts[TRAIN] == size
        else:
            assert counts.min() >= 1
            assert np.abs(counts[1:] - size * np.array(shares)).max() <= 1


@seeded
@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 60), st.integers(-1, 30)), min_size=1), shares, seeds)
def test_texts_and_groups_stay_whole_and_every_class_is_trained_on(rows, shares, seed):
    labels, texts, groups = np.array(rows).T
    pinned = texts % 7 == 0
    parts = assign_parts(labels, linked_units(texts, groups), shares, seed, pinned)
    assert all(len(set(parts[texts == text])) == 1 for text in texts)
    assert all(len(set(parts[groups == group])) == 1 for group in groups if group >= 0)
    assert set(labels[parts == TRAIN]) == set(labels)
    assert (parts[pinned] == TRAIN).all()


@seeded
@given(class_sizes, st.floats(0, 1), seeds)
def test_a_sample_has_the_size_asked_for_and_every_class(sizes, share, seed):
    labels = np.repeat(np.arange(len(sizes)), sizes)
    size = max(len(sizes), int(share * len(labels)))
    rows = stratified_sample(labels, size, seed)
    assert len(set(rows)) == len(rows) == size
    assert set(labels[rows]) == set(labels)


@pytest.mark.parametrize("groups", [60, 5000])
def test_groups_of_mixed_classes_are_still_stratified(groups):
    random = np.random.default_rng(0)
    labels = random.choice(3, 20_000, p=[0.7, 0.25, 0.05])
    parts = assign_parts(labels, linked_units(np.arange(20_000), random.integers(groups, size=20_000)), [0.2, 0.2], 0)
    for label in range(3):
        assert np.bincount(parts[labels == label]) / (labels == label).sum() == pytest.approx([0.6, 0.2, 0.2], abs=0.03)


def test_shares_are_of_all_rows(write):
    path = write(numbered(100))
    assert load(path, validation_share=0.2, test_share=0.2).report.splits == {"train": 60, "validation": 20, "test": 20}
    assert load(path, test_share=0).test is None
    with pytest.raises(UserError, match="sum below 1"):
        load(path, validation_share=0.5, test_share=0.5)


def test_the_seed_decides(write):
    path = write(numbered(100))
    assert load(path, 1).fingerprint == load(path, 1).fingerprint != load(path, 2).fingerprint


def test_max_rows_samples_the_training_rows_only(write):
    path = write(numbered(200, "aaab"))
    whole, part = load(path), load(path, max_rows=40)
    assert pairs(part, "validation", "test") == pairs(whole, "validation", "test")
    assert Counter(label for _, label in pairs(part, "train")) == {"a": 30, "b": 10}
    assert part.report.dropped == {"beyond max_rows": 120}
    with pytest.raises(UserError, match="each of the 2 classes"):
        load(path, max_rows=1)


def test_repeats_stay_and_on_one_side(write):
    corpus = load(write([*numbered(40), *numbered(40), ("text number 0 ", "b")]))
    assert len(pairs(corpus)) == 81
    assert sum(len(set(split.texts.to_pylist())) for split in corpus.splits.values()) == 40
    assert noted(corpus, "41 repeats")


@pytest.mark.parametrize("authors", [3, 15])
def test_an_author_is_on_one_side(write, authors):
    rows = [(f"by {index % authors} item {index}", index % 2, index % authors) for index in range(90)]
    corpus = load(write(as_csv(rows, ("text", "label", "author"))), group="author")
    seen = [{text.split()[1] for text in split.texts.to_pylist()} for split in corpus.splits.values()]
    assert len(seen) == 3
    assert sum(map(len, seen)) == authors


def test_a_class_too_small_to_split_is_trained_on(write):
    corpus = load(write([*numbered(30), ("rare one", "c"), ("rare two", "c")]))
    assert {("rare one", "c"), ("rare two", "c")} <= set(pairs(corpus, "train"))
    assert noted(corpus, "'c' is too small")
    with pytest.raises(UserError, match="too few different texts"):
        load(write(numbered(4)))


def test_overlap_leaves_the_earlier_split(write):
    rows = numbered(40)
    test_rows = [*rows[28:], rows[-1], ("", "a")]
    files = {"validation": write(rows[20:32], "dev.csv"), "test": write(test_rows, "test.csv")}
    corpus = load(write(rows[:30]), **files)
    assert [pairs(corpus, role) for role in corpus.splits] == [rows[:20], rows[20:28], test_rows]
    assert corpus.report.dropped == {
        "train text also in test": 2,
        "train text also in validation": 8,
        "validation text also in test": 4,
    }
    assert len(load(write(rows[:30]), **files, drop_overlap=False).train) == 30


def test_kept_overlap_does_not_reach_a_split_that_we_make(write):
    corpus = load(write(numbered(60)), test=write(numbered(40), "test.csv"), drop_overlap=False)
    assert not set(pairs(corpus, "validation")) & set(pairs(corpus, "test"))


def test_the_same_file_twice_is_refused(write):
    with pytest.raises(UserError, match="Every text of the train split"):
        load(write(numbered(20)), test=write(numbered(20), "test.csv"))
