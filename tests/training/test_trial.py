import io

import numpy as np
import pytest
import torch

from msdf.protocol import Order
from msdf.tasks.metrics import score
from msdf.training.distributed import DistributedContext
from msdf.training.learner import Learner
from msdf.training.trial import Diverged, TrialRun

CPU = DistributedContext(torch.device("cpu"))


class Listener:
    def __init__(self, job, inputs, stop_at=None, **order):
        self.heard, self.stop_at = [], stop_at
        TrialRun(Order(0, job, **order), inputs, CPU, self).run()

    def tell(self, message, parcel=None):
        self.heard.append((message, parcel))
        return self.stop_at is None or message.get("percent") != self.stop_at

    def heartbeat(self, share_done):
        pass

    def all(self, kind):
        return [(message, parcel) for message, parcel in self.heard if message["kind"] == kind]

    @property
    def evaluations(self):
        return [message for message, _ in self.all("point") if "validation" in message]

    @property
    def predictions(self):
        return self.all("finished")[0][1]["validation"]


def test_a_seed_gives_one_result_whatever_ran_before_or_looked_on(prepared):
    first = Listener(*prepared())
    other = Listener(*prepared({"train.seed": 1}))
    again = Listener(*prepared(), probes=(10, 50))
    assert np.array_equal(first.predictions, again.predictions)
    assert not np.array_equal(first.predictions, other.predictions)
    assert set(first.evaluations[-1]["signals"]) == {"fusion_weight", "gate_shift"}


def test_it_learns_and_keeps_its_best_evaluation_not_its_last(prepared):
    settings = {"train.lr": 3e-3, "train.epochs": 12, "train.schedule": "constant", "search.metric": "loss"}
    job, inputs = prepared(settings | {"train.patience": 2})
    run = Listener(job, inputs)
    losses = [point["validation"]["loss"] for point in run.evaluations]
    assert len(losses) < 12 and np.argmin(losses) == len(losses) - 3
    result = run.all("finished")[0][0]
    assert (result["validation"]["loss"], result["best_epoch"]) == (min(losses), len(losses) - 2)
    assert result["validation"]["accuracy"] > 0.7

    fresh = Learner(job, inputs, CPU)
    fresh.model.load_state_dict({name: torch.tensor(value) for name, value in run.all("weights")[0][1].items()})
    assert score(inputs.labels["validation"], fresh.predict("validation")[0]) == result["validation"]


def test_evaluations_are_spread_evenly(prepared):
    run = Listener(*prepared({"train.evals_per_epoch": 3, "train.batch_size": 20}))
    assert [point["epoch"] for point in run.evaluations] == pytest.approx([n / 3 for n in range(1, 7)], abs=0.09)


def test_a_pruned_trial_stops_there(prepared):
    run = Listener(*prepared(), probes=(20, 70), stop_at=20)
    assert [message["kind"] for message, _ in run.heard] == ["started", "point"]


def test_every_checkpoint_leads_to_the_same_result(prepared):
    job, inputs = prepared({"recovery.checkpoint_minutes": 1e-9})
    whole = Listener(job, inputs)
    assert len(whole.all("checkpoint")) >= 3
    for message, checkpoint in whole.all("checkpoint"):
        resumed = Listener(job, inputs, checkpoint=checkpoint)
        assert resumed.heard[0][0]["step"] == message["step"] > 0
        assert np.array_equal(resumed.predictions, whole.predictions)
        assert resumed.evaluations[-1] == whole.evaluations[-1]


def test_divergence_is_named(prepared):
    with pytest.raises(Diverged, match="became nan"):
        Listener(*prepared({"train.lr": 1e30}))


def test_a_checkpoint_from_an_unfused_optimizer_goes_on_the_same(prepared):
    job, inputs = prepared({"recovery.checkpoint_minutes": 1e-9})
    whole = Listener(job, inputs)
    saved, unfused = torch.load(io.BytesIO(whole.all("checkpoint")[0][1])), io.BytesIO()
    for group in saved["optimizer"]["param_groups"]:
        group["fused"] = None
    torch.save(saved, unfused)
    assert np.array_equal(Listener(job, inputs, checkpoint=unfused.getvalue()).predictions, whole.predictions)
