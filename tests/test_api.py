import json
from pathlib import Path

import datasets
import pandas as pd
import pytest

import msdf
from msdf.search.controller import Controller
from tests.support.samples import sample_rows


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def frame():
    return pd.DataFrame(sample_rows(), columns=["text", "label"])


def test_a_table_in_memory_is_the_same_data_as_its_file(quick, frame):
    tables = [frame, frame.set_index(frame.index[::-1]), datasets.Dataset.from_pandas(frame)]
    found = {msdf.check(*quick, data={"train": table})["data"]["fingerprint"] for table in tables}
    assert found == {msdf.check(*quick)["data"]["fingerprint"]}


def test_a_trial_on_tables_in_memory_is_rerun_from_its_job_file(encoder, frame, in_process, tmp_path, monkeypatch):
    data = {"train": frame[:240], "test": datasets.Dataset.from_pandas(frame[240:])}
    job = {"data": data, "model": {"encoder": encoder}, "train": {"epochs": 1}}
    summary = msdf.tune(job, search={"trials": 2, "prune": False}, quiet=True)
    assert summary == json.loads(Path(summary["out"], "summary.json").read_text())
    assert summary["data"]["splits"]["test"] == 60

    (tmp_path / "other").mkdir()
    monkeypatch.chdir(tmp_path / "other")
    moved = (tmp_path / summary["out"]).rename(tmp_path / "moved")
    rerun = msdf.train(moved / "trials/1.yaml", quiet=True)
    assert rerun["best"]["validation"] == summary["history"][1]["validation"] != summary["history"][0]["validation"]


def test_the_report_is_there_mid_run_and_the_same_command_goes_on(quick, in_process, monkeypatch, capsys):
    command, pages, next_trial = [*quick, "search.trials=2", "search.prune=false"], [], Controller.next_trial

    def report_and_interrupt(controller):
        if controller.storage.trials and not pages:
            pages.append(msdf.report(controller.folder.out).read_text())
            raise KeyboardInterrupt
        return next_trial(controller)

    monkeypatch.setattr(Controller, "next_trial", report_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        msdf.tune(*command)
    assert "So far, the model scores" in pages[0] and "on test" not in pages[0]

    summary = msdf.tune(*command)
    printed = capsys.readouterr().out
    assert [line["state"] for line in summary["history"]] == ["complete"] * 2
    assert list(Path("runs").iterdir()) == [Path(summary["out"])]
    assert printed.count("trial 0   complete") == printed.count("trial 1   complete") == 1
    assert f"macro_f1 {summary['best']['test']['macro_f1']:.4f} (95% interval" in printed
    assert f"msdf ui {summary['out']}" in printed
    with pytest.raises(msdf.UserError, match=r"train\.epochs was 2 and is now 3"):
        msdf.tune(*command, "train.epochs=3", out=summary["out"])


@pytest.mark.parametrize(
    ("job", "overrides", "command"),
    [
        (None, [], "tune"),
        (None, ["ablation.seeds=2"], "ablate"),
        ({"ablation": {"plan": "layers"}}, [], "ablate"),
        ({"ablation": {"plan": "layers"}}, ["search.trials=2"], "tune"),
        ({"search": {"trials": 2}}, ["ablation.plan=layers"], "ablate"),
        ({"search": {"space": {"train.epochs": [1, 2]}}}, [], "train"),
    ],
)
def test_check_plans_the_command_that_the_keys_suggest(deep, job, overrides, command):
    assert msdf.check(job, *deep, *overrides)["command"] == command
    assert not Path("runs").exists()


def test_python_s_own_slips_are_told_the_right_call(frame):
    with pytest.raises(msdf.UserError, match=r"not a DataFrame\. Give data as data="):
        msdf.tune(frame)
    with pytest.raises(msdf.UserError, match="by section"):
        msdf.tune("demo", {"train.lr": 1})
    with pytest.raises(msdf.UserError, match=r"Did you mean 'search\.trials'"):
        msdf.tune(trials=3)
