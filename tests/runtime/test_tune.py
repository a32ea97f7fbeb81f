"""Ray Tune's own schedulers and callbacks, unchanged, on real workers."""

import signal

import pytest
from ray import tune
from ray.tune import schedulers
from ray.tune.logger import CSVLoggerCallback

import msdf
from tests.support.faults import Faults, by_fault
from tests.support.whole import assert_whole, finished_trials

ONE_GROUP = ["resources.concurrent_trials=1", "resources.cpus_per_worker=1"]
SIX_ALIKE = "search.space={model.fault: [none, none-a, none-b, none-c, none-d, none-e]}"


class Spy(tune.Callback):
    def __init__(self):
        self.results, self.starts = {}, []

    def on_trial_start(self, iteration, trials, trial, **info):
        self.starts.append(str(trial))

    def on_trial_result(self, iteration, trials, trial, result, **info):
        self.results.setdefault(str(trial), []).append(result)


def test_asha_stops_trials_and_callbacks_see_what_the_record_holds(quick, tmp_path):
    spy, out = Spy(), tmp_path / "out"
    job = [*quick, *ONE_GROUP, "train.epochs=4", "search.trials=6", "search.metric=loss"]
    job += ["search.confirm_top=1", "search.confirm_seeds=1", "search.space={train.head_lr: {low: 1e-5, high: 1e-2}}"]
    scheduler = schedulers.ASHAScheduler(max_t=4, reduction_factor=2)
    summary = msdf.tune(*job, out=out, scheduler=scheduler, callbacks=[spy, CSVLoggerCallback()], quiet=True)

    assert_whole(out, 7)
    assert summary["trials"]["pruned"] and not summary["trials"]["failed"]
    for number, trial in finished_trials(out).items():
        results = spy.results[f"trial_{number}"]
        assert [result["training_iteration"] for result in results] == list(range(1, len(results) + 1))
        assert [result["macro_f1"] for result in results] == [each["validation"]["macro_f1"] for each in trial["curve"]]
        assert results[0]["config"]["train.head_lr"] == trial["params"]["train.head_lr"]
        assert (trial["state"], len(results)) in {("complete", 4), ("pruned", 1), ("pruned", 2)}
    # The mode is the metric's: a trial is stopped for a loss that is too high.
    first_losses = [trial["curve"][0]["validation"]["loss"] for trial in finished_trials(out).values()]
    for number, trial in finished_trials(out).items():
        assert len(trial["curve"]) > 1 or first_losses[number] > min(first_losses[:number])
    assert len(list(out.glob("tune/*/trial_*/progress.csv"))) == 7


@pytest.mark.slow
def test_a_tuned_ablation_with_folds_and_an_own_metric_runs_on_real_workers(quick, tmp_path):
    (tmp_path / "mine.py").write_text("def misses(y_true, y_pred):\n    return (y_true != y_pred).mean()")
    job = [*quick, "data.folds=2", f"search.metric={tmp_path}/mine.py:misses", "ablation.tune=2", "ablation.seeds=2"]
    summary = msdf.ablate(*job, "ablation.plan={full: {}, plain: {model.arch: cls}}", out=tmp_path / "out")
    assert len(summary["history"]) == 8 and not summary["trials"]["failed"] and summary["mlflow"]["error"] is None
    assert [each["mean"] for each in summary["variants"]] == pytest.approx(
        [1 - each["scores"]["accuracy"] for each in summary["variants"]]
    )


@pytest.mark.slow
def test_hyperband_pauses_trials_and_they_go_on_to_the_same_numbers(quick, tmp_path):
    spy, out, faults = Spy(), tmp_path / "out", Faults(tmp_path)
    job = [*quick, *ONE_GROUP, faults.head, SIX_ALIKE, "train.epochs=4"]
    scheduler = schedulers.HyperBandScheduler(max_t=4, reduction_factor=2)
    msdf.tune(*job, out=out, scheduler=scheduler, callbacks=[spy], quiet=True)

    lines = by_fault(assert_whole(out, 6))
    assert {line["state"] for line in lines.values()} == {"complete", "pruned"}
    resumed = [line for line in lines.values() if spy.starts.count(f"trial_{line['number']}") > 1]
    straight = [line for line in lines.values() if line["state"] == "complete" and line not in resumed]
    assert any(line["state"] == "complete" for line in resumed) and straight
    for line in (line for line in resumed if line["state"] == "complete"):
        assert line["validation"] == straight[0]["validation"]
        assert len(faults.calls(line["params"]["model.fault"])) == 4 * 15  # no step ran twice


class StopWhileOneIsPaused(tune.Callback):
    asked = False

    def on_trial_result(self, iteration, trials, trial, result, **info):
        if not self.asked and any(each.status == each.PAUSED for each in trials):
            self.asked = True
            signal.raise_signal(signal.SIGTERM)


@pytest.mark.slow
def test_a_stop_under_hyperband_keeps_the_paused_trials_and_the_running_one(quick, tmp_path):
    out, faults = tmp_path / "out", Faults(tmp_path)
    job = [*quick, *ONE_GROUP, faults.head, SIX_ALIKE, "train.epochs=4", "search.refit=false"]

    def search(*callbacks):
        scheduler = schedulers.HyperBandScheduler(max_t=4, reduction_factor=2)
        return msdf.tune(*job, out=out, scheduler=scheduler, callbacks=callbacks, quiet=True)

    stopped = search(StopWhileOneIsPaused())
    assert stopped["status"] == "stopped"
    under_way = [fault for fault, line in by_fault(stopped).items() if line["state"] == "running"]
    assert sum(bool(faults.calls(fault)) for fault in under_way) >= 2
    assert {trial["state"] for trial in finished_trials(out).values()} <= {"complete"}

    search()
    lines, record = by_fault(assert_whole(out, 6)), finished_trials(out)
    assert {line["state"] for line in lines.values()} <= {"complete", "pruned"}
    for fault, line in lines.items():
        assert len(faults.calls(fault)) == record[line["number"]]["curve"][-1]["step"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"scheduler": schedulers.PopulationBasedTraining(hyperparam_mutations={"a": [1]})}, "changes a running trial"),
        ({"scheduler": schedulers.ResourceChangingScheduler()}, "changes a trial's resources"),
        ({"scheduler": schedulers.HyperBandForBOHB()}, "needs its own searcher"),
        ({"scheduler": schedulers.ASHAScheduler(max_t=1)}, "max_t=1 would stop every trial"),
        ({"scheduler": schedulers.ASHAScheduler(metric="f2", mode="max")}, "no result has the metric 'f2'"),
        ({"scheduler": schedulers.ASHAScheduler}, "as an object"),
        ({"callbacks": [print]}, "ray.tune.Callback"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(quick, tmp_path, options, cause):
    with pytest.raises(msdf.UserError, match=cause):
        msdf.tune(*quick, out=tmp_path / "out", quiet=True, **options)
    assert not (tmp_path / "out").exists()
