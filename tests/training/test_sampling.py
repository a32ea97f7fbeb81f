import numpy as np
import pytest

from msdf.config.schema import TrainConfig
from msdf.tasks.classification import Classification
from msdf.training.sampling import drop_tokens, epoch_order, rung_rows

TASK = Classification(["a", "b", "c"])


@pytest.mark.parametrize(
    ("counts", "ratio", "expected"),
    [([600, 600, 300], 6, [100, 600, 300]), ([400, 800], 4, [200, 800]), ([400, 800], 1, [400, 400])],
)
def test_imbalance(counts, ratio, expected):
    labels = np.repeat(np.arange(len(counts)), counts)
    rows = TASK.training_rows(labels, TrainConfig(imbalance=ratio, rare_class="a"))
    assert np.bincount(labels[rows]).tolist() == expected
    assert len(set(rows)) == len(rows)


def test_an_epoch_holds_each_row_once_in_a_new_order():
    rows, labels = np.arange(0, 100, 2), np.zeros(100, int)
    orders = [epoch_order(TASK, rows, labels, TrainConfig(seed=seed), epoch) for seed in (0, 1) for epoch in (0, 1)]
    assert all(sorted(order) == rows.tolist() for order in orders)
    assert len({tuple(order) for order in orders}) == 4


def test_balanced_sampling_evens_the_classes():
    labels = np.repeat([0, 2], [9000, 1000])
    order = epoch_order(TASK, np.arange(10_000), labels, TrainConfig(remedy="balanced_sampling"), 0)
    assert np.bincount(labels[order]) == pytest.approx([5000, 0, 5000], abs=150)


@pytest.mark.parametrize("count", [1, 7, 1000, 12_345])
def test_the_probe_is_stratified(count):
    labels = np.random.default_rng(count).choice(4, count, p=[0.7, 0.2, 0.08, 0.02])
    rows = rung_rows(labels)
    assert len(set(rows)) == len(rows)
    shares = np.bincount(labels, minlength=4) * len(rows) / count
    assert np.bincount(labels[rows], minlength=4) == pytest.approx(shares, abs=1.5)


def test_token_dropout_keeps_each_texts_ends_and_order_however_the_batch_is_divided():
    config, lengths = TrainConfig(token_dropout=0.2, seed=1), np.random.default_rng(0).integers(2, 60, 200)
    texts, rows = [np.arange(length) for length in lengths], np.arange(200)

    def dropped(part, step=0):
        ids, left = drop_tokens(np.concatenate([texts[row] for row in part]), lengths[part], part, config, step)
        return [each.tolist() for each in np.split(ids, np.cumsum(left)[:-1])]

    whole = dropped(rows)
    assert all(kept == sorted({0, *kept, length - 1}) for kept, length in zip(whole, lengths, strict=True))
    assert sum(len(kept) - 2 for kept in whole) / (lengths - 2).sum() == pytest.approx(0.8, abs=0.02)
    assert dropped(rows[1::2]) == whole[1::2] != dropped(rows[1::2], step=1)
