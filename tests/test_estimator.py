"""msdf.TextClassifier under scikit-learn's own tools and checks."""

import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone, is_classifier
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils import estimator_checks

import msdf
from tests.support.samples import sample_rows

TEXTS, LABELS = map(np.array, zip(*sample_rows(), strict=True))


@pytest.fixture
def estimator(encoder):
    return msdf.TextClassifier(encoder, epochs=2, settings={"train.lr": 2e-3, "train.batch_size": 16})


@pytest.mark.parametrize(
    "name",
    [
        "check_estimator_cloneable",
        "check_estimator_repr",
        "check_estimator_tags_renamed",
        "check_valid_tag_types",
        "check_mixin_order",
        "check_no_attributes_set_in_init",
        "check_do_not_raise_errors_in_init_or_set_params",
        "check_parameters_default_constructible",
        "check_get_params_invariance",
        "check_set_params",
        "check_estimators_unfitted",
    ],
)
def test_the_checks_that_need_no_numeric_features(name):
    getattr(estimator_checks, name)("TextClassifier", msdf.TextClassifier())


@pytest.mark.parametrize("classes", [["fruit", "tool", "weather"], [10, -1, 2], ["1", "01", "1.0"]])
def test_it_answers_in_the_callers_own_classes_and_survives_a_pickle(estimator, classes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    labels = np.array(classes)[np.unique(LABELS, return_inverse=True)[1]]
    assert estimator.fit(pd.Series(TEXTS, index=range(500, 800)), labels) is estimator and is_classifier(estimator)
    assert estimator.classes_.tolist() == sorted(classes) and estimator.score(TEXTS, labels) > 0.8
    probabilities = estimator.predict_proba(list(TEXTS))
    assert np.array_equal(estimator.classes_[probabilities.argmax(1)], estimator.predict(TEXTS))
    assert np.array_equal(pickle.loads(pickle.dumps(estimator)).predict_proba(TEXTS), probabilities)
    assert not any(tmp_path.iterdir())
    with pytest.raises(NotFittedError):
        clone(estimator).predict(TEXTS)


def test_it_works_in_a_pipeline_under_cross_validation(estimator):
    pipeline = make_pipeline(FunctionTransformer(lambda frame: frame[["body"]]), estimator)
    frame = pd.DataFrame({"id": range(300), "body": TEXTS})
    assert cross_val_score(pipeline, frame, LABELS, cv=2, scoring="roc_auc_ovr", error_score="raise").min() > 0.8


def test_a_search_and_a_second_fit_replace_the_model(estimator, in_process):
    estimator.fit(TEXTS, LABELS).predict(TEXTS)
    assert estimator.set_params(trials=2).fit(TEXTS, LABELS == "tool").predict_proba(TEXTS).shape == (300, 2)


@pytest.mark.parametrize(
    ("X", "y", "message"),
    [
        (TEXTS, np.linspace(0, 1, 300), "Unknown label type"),
        (TEXTS[:5], LABELS, "inconsistent numbers"),
        (np.arange(300), LABELS, "must be a string"),
        (TEXTS, ["a"] * 300, "class"),
    ],
)
def test_bad_input_is_a_value_error(estimator, X, y, message):
    with pytest.raises(ValueError, match=message):
        estimator.fit(X, y)
