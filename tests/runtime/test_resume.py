"""The same command on the same folder."""

import resource
import shutil
import signal
from types import SimpleNamespace

import pytest
import torch

import msdf
from msdf.files import read_json, write_json
from msdf.runtime.process import stop_requests
from msdf.runtime.results import predict_test
from msdf.runtime.worker import Worker
from msdf.training.distributed import DistributedContext
from tests.support.faults import Faults, by_fault
from tests.support.in_process import at, interrupt
from tests.support.plans import plan_of
from tests.support.samples import sample_rows, write_rows
from tests.support.whole import assert_whole, finished_trials, runs_of, summary_of

pytestmark = pytest.mark.usefixtures("in_process")


@pytest.fixture(scope="module")
def job(quick):
    return [*quick, "model.arch=cls", "train.epochs=1", "search.trials=3", "search.prune=false"]


@pytest.fixture(scope="module")
def finished(job, tmp_path_factory):
    from tests.support.in_process import starting

    out = tmp_path_factory.mktemp("finished") / "out"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("msdf.runtime.runner.starting", starting)
        msdf.tune(*job, out=out)
    return out


@pytest.fixture
def out(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "out")


def results(out):
    return [(trial["params"], trial["validation"]) for trial in finished_trials(out).values()]


def test_a_finished_study_trains_nothing_and_more_trials_extend_it(job, out):
    before = finished_trials(out)
    msdf.tune(*job, out=out)
    assert finished_trials(out) == before
    msdf.tune(*job, "search.trials=5", "search.refit=false", out=out)  # for a new model, whichever trial wins
    assert_whole(out, 5)
    assert finished_trials(out).items() > before.items()
    assert not any(out.glob("weights/*"))
    assert any(path.samefile(out / "model/model.safetensors") for path in out.glob("mlartifacts/**/*.safetensors"))


def test_an_interrupted_study_ends_as_an_unbroken_one(job, finished, tmp_path):
    out = tmp_path / "out"
    for number, kind in [(0, "weights"), (2, "point")]:
        with at(number, kind, interrupt), pytest.raises(KeyboardInterrupt):
            msdf.tune(*job, out=out)
        assert summary_of(out)["status"] == "stopped"
    msdf.tune(*job, out=out)
    assert_whole(out, 3)
    assert results(out) == results(finished)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("seed=1", "seed was 0 and is now 1"),
        ("train.batch_size=8", "train.batch_size was 16 and is now 8"),
        ("search.metric=accuracy", "search.metric was macro_f1 and is now accuracy"),
        ("search.space={train.lr: [0.1, 0.2]}", "search.space has changed in train.lr"),
        ("data.train={other}", "the data's rows, labels or splits have changed"),
    ],
)
def test_a_change_that_makes_trials_incomparable_is_refused_by_name(job, out, tmp_path, change, named):
    other = write_rows(tmp_path / "other.csv", sample_rows(seed=1))
    header = (out / "study.json").read_text()
    with pytest.raises(msdf.UserError, match=named):
        msdf.tune(*job, change.replace("{other}", other), out=out)
    assert (out / "study.json").read_text() == header


def test_a_folder_of_other_files_or_of_a_newer_format_is_refused(job, out, tmp_path):
    with pytest.raises(msdf.UserError, match="holds other files"):
        msdf.tune(*job, out=tmp_path)
    write_json(out / "study.json", read_json(out / "study.json") | {"format": 2})
    with pytest.raises(msdf.UserError, match="from a newer msdf"):
        msdf.tune(*job, out=out)


def test_a_torn_checkpoint_costs_one_interval(quick, tmp_path):
    faults, out = Faults(tmp_path), tmp_path / "out"
    job = [*quick, *faults.search("none", "none-again")]
    with at(1, "finished", interrupt), pytest.raises(KeyboardInterrupt):
        msdf.tune(*job, out=out)
    older, newest = sorted(out.glob("checkpoints/*"))
    newest.write_bytes(newest.read_bytes()[:-1000])
    trials = by_fault(msdf.tune(*job, out=out))
    assert len(faults.calls("none-again")) == 30 + 30 - int(older.stem.partition("-")[2])
    assert trials["none-again"]["validation"] == trials["none"]["validation"]
    assert [point["step"] for point in finished_trials(out)[1]["curve"]] == [15, 30]


@pytest.mark.parametrize("kind", ["point", "finished"])
def test_a_disk_that_takes_no_more_is_a_clear_error_and_loses_nothing(job, finished, tmp_path, kind):
    out, limits = tmp_path / "out", resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        with (
            at(1, kind, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))),
            pytest.raises(msdf.UserError, match="Cannot write the study"),
        ):
            msdf.tune(*job, out=out, quiet=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(finished_trials(out)) == [0]
    msdf.tune(*job, out=out)
    assert_whole(out, 3)
    assert results(out) == results(finished)


def test_a_deleted_study_starts_afresh_in_the_same_process(job, out):
    msdf.tune(*job, out=out)
    old = runs_of(out)[0].info.run_id
    shutil.rmtree(out)
    msdf.tune(*job, "search.trials=1", out=out)
    assert assert_whole(out, 1)["mlflow"]["parent_run_id"] != old


def test_a_stop_during_the_test_scoring_is_heeded_and_the_next_run_scores(job, tmp_path, monkeypatch):
    def stopping(plan, folder, winner, stop):
        stop.set()
        return predict_test(plan, folder, winner, stop)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("msdf.runtime.runner.predict_test", stopping)
        msdf.tune(*job, "search.trials=1", out=tmp_path)
    assert (summary_of(tmp_path)["status"], summary_of(tmp_path)["best"]["test"]) == ("stopped", None)
    summary = msdf.tune(*job, "search.trials=1", out=tmp_path)
    assert summary["best"]["test"] and summary["model_trial"] == 0
    assert_whole(tmp_path, 1)


@pytest.mark.parametrize("settings", [[], ["data.folds=2"]])
def test_a_stop_at_any_step_loses_no_step_and_none_of_the_trials_time(quick, settings):
    plan = plan_of("train", *quick, *settings)
    inputs = {name: view.inputs() for name, view in plan.tokenized.encoders.items()}
    spec = {"settings": plan.searcher.first.settings(), "rungs": (), "predict_test": False, "frozen_splits": []}

    def train(stops):
        saved, seconds, result = [], 0, None
        worker = Worker(inputs, DistributedContext(torch.device("cpu")), lambda share: None)
        worker.is_stopping = lambda: worker.run.step in stops
        worker.start(spec, None)
        while not (result and result.get("done")):
            if result := worker.advance():
                seconds += result["time_this_iter_s"]
            else:
                worker._reported -= 1000  # as if its steps had taken that long
                step, checkpoint = worker.checkpoint()
                saved.append(step)
                worker.start(spec, checkpoint)
        return saved, seconds // 1000, worker.predictions()["validation"].tolist()

    stops = [1, 7, 15, 23]
    assert train(stops) == (stops, len(stops), train([])[2])


def test_a_signal_that_arrives_twice_at_once_is_one_request_to_stop(monkeypatch):
    now = [0.0]
    monkeypatch.setattr("msdf.runtime.process.time", SimpleNamespace(monotonic=lambda: now[0]))
    with stop_requests() as stop:
        signal.raise_signal(signal.SIGTERM)
        signal.raise_signal(signal.SIGTERM)
        assert stop.is_set()
        now[0] = 1.0
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGTERM)
