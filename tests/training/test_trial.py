import io
import random

import numpy as np
import pytest
import torch

from msdf.training.distributed import DistributedContext
from msdf.training.learner import Learner
from msdf.training.trial import Diverged, TrialRun

CPU = DistributedContext(torch.device("cpu"))


def finished(job, inputs):
    run = TrialRun(job, inputs, CPU)
    return run, run.run_until(run.steps)


def predictions(run):
    return run.best_predictions(with_test=False)["validation"]


def moved(run, job, inputs, change=lambda state: None):
    """A new trial that has taken this one's state through a file."""
    torch.save(run.state_dict(), file := io.BytesIO())
    change(state := torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    (other := TrialRun(job, inputs, CPU)).load_state_dict(state)
    return other


def test_a_rung_close_to_an_evaluation_moves_there(prepared):
    run = TrialRun(*prepared({"train.epochs": 3, "train.batch_size": 2}), CPU)
    assert (run.steps, run.rung_steps([15, 33, 66])) == (360, {54: 15, 120: 33, 240: 66})


def test_a_seed_gives_one_result_whatever_ran_before(prepared):
    (first, curve), (other, _), (again, _) = (finished(*prepared({"train.seed": seed})) for seed in (0, 1, 0))
    assert np.array_equal(predictions(first), predictions(again))
    assert not np.array_equal(predictions(first), predictions(other))
    assert set(curve[-1]["signals"]) == {"fusion_weight", "gate_shift"}


@pytest.mark.parametrize("seed", range(3))
def test_paused_scored_and_moved_at_any_steps_it_gives_the_same_numbers(prepared, seed):
    job, inputs = prepared({"train.evals_per_epoch": 2, "train.remedy": ["none", "balanced_sampling", "focal"][seed]})
    whole, expected = finished(job, inputs)
    run, curve = TrialRun(job, inputs, CPU), []
    for step in [*sorted(random.Random(seed).sample(range(1, whole.steps), 5)), whole.steps]:
        run = moved(run, job, inputs)
        curve += run.run_until(step)
        run.score_sample()
        assert (run.step, run.done) == (step, step == whole.steps)
    assert curve == expected
    assert np.array_equal(predictions(run), predictions(whole))
    assert all(np.array_equal(value, whole.best_weights()[name]) for name, value in run.best_weights().items())


def test_it_learns_and_keeps_its_best_evaluation_not_its_last(prepared):
    settings = {"train.lr": 3e-3, "train.epochs": 12, "train.schedule": "constant", "search.metric": "loss"}
    job, inputs = prepared(settings | {"train.patience": 2})
    run, curve = finished(job, inputs)
    losses, result = [point["validation"]["loss"] for point in curve], run.best()
    assert run.done and len(losses) < 12 and np.argmin(losses) == len(losses) - 3
    assert (result["validation"]["loss"], result["best_epoch"]) == (min(losses), len(losses) - 2)
    assert result["validation"]["accuracy"] > 0.7

    fresh = Learner(job, inputs, CPU)
    fresh.model.load_state_dict({name: torch.tensor(value) for name, value in run.best_weights().items()})
    assert inputs.task.score(inputs.labels["validation"], fresh.predict("validation")[0]) == result["validation"]


@pytest.mark.parametrize(
    ("wrong_rows", "margin", "kept_epoch"),
    [([3, 7, 6], None, 3), ([3, 7, 11], None, 2), ([3, 9, 9], None, 1), ([3, 3, 4], 0, 1), ([9, 3, 4], 0, 2)],
)
def test_an_earlier_epoch_is_kept_only_if_it_leads_by_the_margin(prepared, wrong_rows, margin, kept_epoch):
    job, inputs = prepared({"train.epochs": 3, "train.epoch_margin": margin, "search.metric": "accuracy"})
    run, labels, classes = TrialRun(job, inputs, CPU), inputs.labels["validation"], inputs.task.outputs
    answers = ((labels + (np.arange(len(labels)) < wrong)) % classes for wrong in wrong_rows)
    run.learner.calibrate = lambda: (np.eye(classes)[next(answers)], {})
    run.run_until(run.steps)
    assert run.best()["best_epoch"] == kept_epoch


def test_evaluations_are_spread_evenly(prepared):
    _, curve = finished(*prepared({"train.evals_per_epoch": 3, "train.batch_size": 20}))
    assert [point["epoch"] for point in curve] == pytest.approx([n / 3 for n in range(1, 7)], abs=0.09)


def test_divergence_is_named(prepared):
    with pytest.raises(Diverged, match="became nan"):
        finished(*prepared({"train.lr": 1e30}))


def test_a_state_from_an_unfused_optimizer_goes_on_the_same(prepared):
    def unfuse(state):
        for group in state["optimizer"]["param_groups"]:
            group["fused"] = None

    (run := TrialRun(*prepared(), CPU)).run_until(10)
    (run := moved(run, *prepared(), unfuse)).run_until(run.steps)
    assert np.array_equal(predictions(run), predictions(finished(*prepared())[0]))
