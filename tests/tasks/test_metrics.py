import numpy as np
import pytest
from sklearn import metrics as sk

from msdf.tasks.classification import Classification
from msdf.tasks.metrics import score


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("seed", range(20))
def test_scores_are_scikit_learns(seed):
    random = np.random.default_rng(seed)
    classes, rows = random.integers(2, 9), random.integers(6, 80)
    labels = np.r_[0, 1, random.integers(0, max(classes - seed % 2, 2), rows)]  # at times a class is absent
    weights = random.integers(1, 4, (len(labels), classes))  # with ties
    chances = weights / weights.sum(1, keepdims=True)
    predicted = chances.argmax(1)
    expected = {
        "accuracy": sk.accuracy_score(labels, predicted),
        "loss": sk.log_loss(labels, chances, labels=range(classes)),
        "auc": np.mean([sk.roc_auc_score(labels == label, chances[:, label]) for label in set(labels)]),
    }
    for average in ("macro", "weighted"):
        values = sk.precision_recall_fscore_support(labels, predicted, average=average, zero_division=0)
        expected |= {
            f"{average}_{name}": value for name, value in zip(("precision", "recall", "f1"), values, strict=False)
        }
    assert score(labels, chances) == pytest.approx(expected)
    table = sk.precision_recall_fscore_support(labels, predicted, labels=range(classes), zero_division=0)
    ours = Classification(list("abcdefgh")[:classes]).per_class(labels, chances)
    np.testing.assert_allclose([list(row.values()) for row in ours.values()], np.transpose(table))
