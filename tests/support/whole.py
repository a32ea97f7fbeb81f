"""What must hold of any study that has ended, read through each library's own client."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import optuna

from msdf.tracking.store import import_mlflow

_OPTUNA = {"complete": "COMPLETE", "pruned": "PRUNED", "failed": "FAIL"}
_MLFLOW = {"complete": "FINISHED", "pruned": "KILLED", "failed": "FAILED"}


def summary_of(out):
    return json.loads(Path(out, "summary.json").read_text())


def select(database, query):
    """From an SQLite file that another process may be writing, or may not have made yet."""
    try:
        with closing(sqlite3.connect(f"file:{database}?mode=rw", uri=True)) as connection:
            return connection.execute(query).fetchall()
    except sqlite3.OperationalError:
        return []


def finished_trials(out):
    """All that the record says of each finished trial. A trial that ran again would differ in its times."""
    rows = select(Path(out, "study.db"), "select value_json from trial_user_attributes where key = 'msdf'")
    return {trial["number"]: trial for trial in (json.loads(row[0]) for row in rows) if trial["state"] != "running"}


def runs_of(out, uri=None):
    """The study's parent run, and its children in the order of their trials."""
    mirror, study = summary_of(out)["mlflow"], json.loads(Path(out, "study.json").read_text())["id"]
    client = import_mlflow().MlflowClient(uri or mirror["tracking_uri"])
    runs = client.search_runs([mirror["experiment_id"]], f"tags.`msdf.study` = '{study}'", max_results=5000)
    parent, *children = sorted(runs, key=lambda run: int(run.data.tags.get("msdf.trial", -1)))
    return parent, children


def assert_whole(out, trials, uri=None):
    summary = summary_of(out)
    assert (summary["status"], summary["mlflow"]["error"]) == ("finished", None)
    assert [line["number"] for line in summary["history"]] == list(range(trials))
    study = optuna.load_study(study_name="msdf", storage=f"sqlite:///{out}/study.db")
    parent, children = runs_of(out, uri)
    assert (parent.info.run_id, parent.info.status) == (summary["mlflow"]["parent_run_id"], "FINISHED")
    for line, told, run in zip(summary["history"], study.trials, children, strict=True):
        score = line["validation"] and line["validation"][summary["metric"]]
        assert (told.state.name, told.params) == (_OPTUNA[line["state"]], line["params"])
        assert line["state"] == "pruned" or told.value == score
        assert (run.info.status, run.data.tags["msdf.state"]) == (_MLFLOW[line["state"]], line["state"])
        assert run.data.tags["msdf.trial"] == str(line["number"])
        assert run.data.tags["mlflow.parentRunId"] == parent.info.run_id
        assert run.data.metrics.get(f"validation.{summary['metric']}") == score
        assert run.data.tags.get("msdf.error") == line["error"]
        assert all(run.data.params[key] == str(value) for key, value in line["params"].items())
    assert not [*Path(out).glob("checkpoints/*"), *Path(out).rglob(".partial-*")]
    return summary


def files_holding(secret, *folders):
    return [
        path
        for top in folders
        for path in Path(top).rglob("*")
        if path.is_file() and secret.encode() in path.read_bytes()
    ]
