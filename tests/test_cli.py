import gc
import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from msdf import cli

HEAVY = {"datasets", "mlflow", "numpy", "optuna", "pandas", "pyarrow", "ray", "sklearn", "torch", "transformers"}


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(gc, "set_threshold", lambda *_: None)

    def command(*arguments):
        monkeypatch.setattr(sys, "argv", ["msdf", *arguments])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        return ended.value.code or 0, *capsys.readouterr()

    return command


@pytest.mark.parametrize(
    ("arguments", "code", "said"),
    [
        (["--help"], 0, "ablate"),
        (["train", "job.yaml"], 2, "'train.epochs'"),
        (["tune", "search.space={model.dropuot: [0.1]}"], 2, "'model.dropout'"),
        (["ablate", "ablation.plan={a: {}, b: {model.fusoin: sum}}"], 2, "'model.fusion'"),
    ],
)
def test_help_and_mistyped_keys_import_nothing_heavy(arguments, code, said, tmp_path):
    (tmp_path / "job.yaml").write_text("train: {epohcs: 3}")
    command = [sys.executable, "-X", "importtime", "-m", "msdf", *arguments]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == code and said in done.stdout + done.stderr
    assert "typer" in imported and not imported & HEAVY


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["tune", "--search.trials", "8"], "no dashes"),
        (["tune", "missing.yaml"], "no job file"),
        (["tune", "x" * 300 + "/job.yaml"], "no job file"),
        (["tune", "QUICK", "data.train=missing.csv"], "no such file"),
        (["tune", "QUICK", "data.label=stars"], "stars"),
        (["tune", "QUICK", "model.encoder=."], "model.encoder"),
        (["tune", "QUICK", "model.arch=missing.py:Head"], "missing.py"),
        (["tune", "QUICK", "resources.cpus_per_worker=9999"], "A trial needs"),
        (["train", "QUICK", "model.filters=8"], "option of cnn"),
        (["train", "QUICK", "out=notes.txt"], "is a file"),
        (["train", "QUICK", "out=."], "holds other files"),
        (["check", "--for", "search"], "tune, train or ablate"),
        (["report", "."], "not a study's folder"),
        (["ui", "missing"], "not a study's folder"),
        (["predict", "missing", "notes.txt"], "missing"),
        (["evaluate", "missing", "notes.txt", "train.lr=1"], "Only data.* keys"),
    ],
)
def test_a_mistake_gets_one_line_before_ray_starts(run, quick, monkeypatch, arguments, said):
    monkeypatch.setattr("msdf.runtime.runner.starting", None)
    Path("notes.txt").write_text("mine")
    code, _, error = run(*(each for argument in arguments for each in (quick if argument == "QUICK" else [argument])))
    assert (code, error.count("\n")) == (2, 1) and error.startswith("Error: ") and said in error
    assert [path.name for path in Path().iterdir()] == ["notes.txt"]


def test_check_prints_json_and_nothing_else(run, quick):
    code, output, _ = run("check", *quick, "--json", "--for", "train", "data.max_rows=200")
    plan = json.loads(output)
    assert (code, plan["command"], plan["trials"]) == (0, "train", 1)
    assert plan["data"]["read"] == sum(plan["data"]["labels"].values()) == 300
    assert plan["data"]["splits"] == {"train": 200, "validation": 30, "test": 30}
    assert plan["data"]["dropped"] == {"beyond max_rows": 40}


def test_a_study_without_a_model_exits_with_1_and_the_cause(run, quick, in_process):
    code, _, error = run("train", *quick, "train.lr=1e30", "train.head_lr=1e30", "out=study")
    assert code == 1 and "try lower learning rates" in error and "Traceback" not in error
    assert json.loads(Path("study/summary.json").read_text())["status"] == "failed"
