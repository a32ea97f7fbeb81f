"""The linear probe and the temperature, against scikit-learn, the plain encoder and known answers."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.preprocessing import normalize

from msdf.config.schema import TrainConfig
from msdf.tasks.classification import Classification
from msdf.training.distributed import DistributedContext
from msdf.training.learner import Learner
from msdf.training.trial import TrialRun
from msdf.training.warm_start import PENALTIES, fit_probe

CPU = DistributedContext(torch.device("cpu"))


def scikit_learns(train, validation):
    """Its probabilities for validation, at the penalty with the lowest loss there."""
    fitted, unseen = (normalize(means - train[0].mean(0)) for means in (train[0], validation[0]))
    models = (LogisticRegression(C=1 / penalty, tol=1e-8, max_iter=999).fit(fitted, train[1]) for penalty in PENALTIES)
    return min((model.predict_proba(unseen) for model in models), key=lambda each: log_loss(validation[1], each))


@pytest.mark.parametrize(("seed", "classes", "spread"), [(0, 3, 0.1), (1, 8, 0.5), (2, 20, 0.8)])
def test_the_probe_is_logistic_regression_with_the_best_penalty(seed, classes, spread):
    random, task = np.random.default_rng(seed), Classification(list(map(str, range(classes))))
    targets = np.arange(600) % classes
    means = (5 + spread * random.normal(size=(classes, 24))[targets] + random.normal(size=(600, 24))).astype("float32")
    splits = [(means[part], targets[part]) for part in (slice(400), slice(400, None))]
    train, validation = ((torch.tensor(x), torch.tensor(y)) for x, y in splits)
    probe = fit_probe(train, validation, classes, task.loss(targets, TrainConfig(), CPU.device), lambda: None)
    np.testing.assert_allclose(probe(validation[0]).softmax(1).detach(), scikit_learns(*splits), atol=0.03)


def test_the_frozen_baseline_reads_the_plain_encoders_mean_vectors(prepared):
    job, inputs = prepared()
    plain = transformers.BertModel.from_pretrained(job.model.encoder).eval()

    def split(name):
        texts = (
            inputs.tokens[name].take(np.array([row]), job.train.max_length)[0]
            for row in range(len(inputs.labels[name]))
        )
        means = [plain(torch.tensor(ids, dtype=torch.long)[None]).last_hidden_state[0].mean(0) for ids in texts]
        return torch.stack(means).detach().numpy(), inputs.labels[name]

    frozen = Learner(job, inputs, CPU).predict_frozen()
    np.testing.assert_allclose(frozen["validation"], scikit_learns(split("train"), split("validation")), atol=0.03)
    assert len(frozen["test"]) == len(inputs.tokens["test"])


def test_a_trial_starts_from_the_probe_and_still_trains_both_branches(prepared):
    job, inputs = prepared()
    run = TrialRun(job, inputs, CPU)
    frozen = run.learner.predict_frozen()["validation"]
    run.warm_start()
    assert (run.learner.predict("validation")[0].argmax(1) == frozen.argmax(1)).mean() > 0.8
    before = {name: value.clone() for name, value in run.learner.model.state_dict().items()}
    run.run_until(run.steps)
    moved = {name for name, value in run.learner.model.state_dict().items() if not value.equal(before[name])}
    assert {"head.vcdm.region.weight", "head.bmha.classify.weight", "probe.weight", "temperature"} <= moved


@pytest.mark.parametrize(
    "change",
    [{"train.max_length": 5}, {"train.imbalance": 4}, {"train.remedy": "focal"}, {"model.layers": "sum_all"}],
    ids=str,
)
def test_a_probe_is_reused_only_where_a_new_worker_would_fit_the_same(prepared, change):
    def weight(settings, inputs):
        (learner := Learner(prepared(settings)[0], inputs, CPU)).warm_start()
        return learner.model.probe.weight

    warm = replace(prepared()[1], probes={})
    first = weight({}, warm)
    assert weight({"train.lr": 0.1, "train.seed": 5}, warm).equal(first) and len(warm.probes) == 1
    assert weight(change, warm).equal(weight(change, replace(warm, probes={})))
    assert not weight(change, warm).equal(first)


@pytest.mark.parametrize("factor", [0.3, 1, 4])
def test_the_temperature_undoes_a_known_distortion(factor):
    random = np.random.default_rng(0)
    logits = 2 * random.normal(size=(5000, 6))
    targets = random.multinomial(1, softmax(logits, 1)).argmax(1)
    assert Classification(list("abcdef")).temperature(targets, factor * logits) == pytest.approx(factor, rel=0.05)


def test_a_few_rows_that_are_all_right_do_not_make_the_model_certain():
    logits = np.tile([1.0, 0.0], (10, 1))
    assert 0.73 < softmax(logits[0] / Classification(["a", "b"]).temperature(np.zeros(10, int), logits))[0] < 0.92
