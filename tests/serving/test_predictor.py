import itertools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.numpy import load_file
from sklearn import metrics

import msdf
from msdf.models.saved import save_model
from msdf.serving.model import WINDOW


def test_the_moved_model_gives_the_test_score(trained, model):
    predicted, test = model.predict(trained.texts), trained.summary["best"]["test"]
    assert metrics.accuracy_score(trained.labels, predicted) == test["accuracy"] > 0.7
    assert metrics.f1_score(trained.labels, predicted, average="macro") == pytest.approx(test["macro_f1"], abs=1e-12)


def test_each_text_gets_what_it_would_get_alone(trained, model):
    alone = np.concatenate([model.predict_proba([text]) for text in trained.texts[-12:]])
    np.testing.assert_allclose(model.predict_proba(trained.texts)[-12:], alone, atol=1e-5)


def test_texts_in_any_container(model):
    expected = model.predict_proba(["fog", "", ""])
    for texts in (
        pd.Series(["fog", None, np.nan], [7, 3, 5]),
        np.array([" fog\r\n", "", " "]),
        iter(["fog", None, pd.NA]),
    ):
        assert (model.predict_proba(texts) == expected).all()
    assert (model.predict([]), model.predict_proba([]).shape) == ([], (0, 3))


@pytest.mark.parametrize(
    ("texts", "cause"),
    [
        ("one text", "a list, a column"),
        ({"text": ["fog"]}, "a list, a column"),
        ([["fog"]], "not list"),
        (["cut \ud83d"], "half of a character"),
    ],
)
def test_what_is_not_a_list_of_texts_is_refused(model, texts, cause):
    with pytest.raises(msdf.UserError, match=cause):
        model.predict(texts)


def test_texts_are_taken_a_window_at_a_time(model):
    numbers = itertools.count()
    window, chances = next(model.windows("" for _ in numbers))
    assert len(window) == len(chances) == next(numbers) == WINDOW


def test_loading_and_predicting_leave_the_callers_random_numbers(trained):
    torch.manual_seed(5)
    state = torch.get_rng_state()
    msdf.load(trained.folder).predict(["fog"])
    assert torch.equal(torch.get_rng_state(), state)


@pytest.fixture
def resaved(trained, model, tmp_path):
    def resaved(dropped=(), **changes):
        weights = load_file(trained.folder / "model.safetensors")
        weights = {name: value for name, value in weights.items() if not name.startswith(dropped)}
        save_model(tmp_path / "model", replace(model.card, **changes), weights, model.tokenizer, None)
        return msdf.load(tmp_path / "model")

    return resaved


@pytest.mark.parametrize(("labels", "given"), [(["-1", "0", "5"], [-1, 0, 5]), (["01", "2", "3"], ["01", "2", "3"])])
def test_labels_are_integers_where_nothing_is_lost(resaved, labels, given):
    assert resaved(labels=labels).predict(["apple pear plum", "saw drill saw", "fog rain snow"]) == given


def test_threads_can_share_a_model(resaved, model, trained):
    # Reading the first token alone is the pass that sets a hook on the model.
    job = model.card.job | {"model": model.card.job["model"] | {"branches": "vcdm"}}
    shared = resaved(("head.bmha", "head.fusion"), job=job)
    batches = [trained.texts[start : 2 * start + 1] for start in range(24)]
    with ThreadPoolExecutor(4) as pool:
        for batch, chances in zip(batches, list(pool.map(shared.predict_proba, batches)), strict=True):
            np.testing.assert_allclose(chances, shared.predict_proba(batch), atol=1e-5)
