import re
import subprocess
import sys
from dataclasses import replace

import pytest

from msdf.analysis.finding import finding
from msdf.analysis.verdicts import judge
from tests.analysis.studies import ablation, empty_view, run, search, with_winner


def said(view):
    """The finding with N for each decimal number."""
    return re.sub(r"\d+\.\d+", "N", finding(view, judge(view)))


@pytest.mark.parametrize(
    ("skills", "seeds", "expected"),
    [
        (
            {"full": 2, "same": 2, "a": 1, "b": 0.5, "c": 3.2},
            5,
            "Against “full” (N% macro F1 on validation), “c” is better by N points, "
            "while “b” and “a” are worse by N and N points; “same” is unclear.",
        ),
        (
            {"full": 3, "a": 1, "b": 0.5, "c": 1, "d": 1},
            5,
            "Against “full” (N% macro F1 on validation), 4 variants are worse, “b” most of all, by N points.",
        ),
        (
            {"full": 2, "same": 2},
            3,
            "No variant differs clearly from “full” (N% macro F1 on validation); "
            "a gap of up to N points could have gone unseen.",
        ),
        ({"full": 2, "a": 1}, 1, "One seed gives no verdict: “full” scores N% macro F1 on validation and “a” N%."),
        ({"fu\x1bll": 2}, 2, "Only the reference has a result: “fu ll” scores N% macro F1 on validation."),
    ],
)
def test_ablations(tmp_path, skills, seeds, expected):
    assert said(ablation(tmp_path, skills, seeds)) == expected


def test_ablations_with_missing_results(tmp_path):
    view = ablation(tmp_path, {"full": 2, "a": 2, "b": 2}, settings={"split": "test"})

    def without(name):
        return replace(view, trials=[trial for trial in view.trials if trial.variant != name])

    assert said(without("full")) == "The reference, “full”, has no result, so nothing can be compared with it."
    assert said(without("b")).endswith("; 1 variant has too few runs to judge.")
    assert said(replace(view, rows={})) == "There is no result: the data has no labelled test split."


def test_a_search_gives_test_only_for_its_winner(tmp_path):
    view = search(tmp_path, 8)
    baseline = "N points ahead of TF-IDF with logistic regression."
    assert (
        said(replace(view, status="running"))
        == f"So far, the best of 8 trials scores N% macro F1 on validation, {baseline}"
    )
    assert (
        said(with_winner(view)) == f"The best of 8 trials scores N% macro F1 on test (95% interval N to N), {baseline}"
    )


def test_the_finding_names_the_stronger_baseline(tmp_path):
    view = search(tmp_path, 8)
    weak, strong = (replace(view, frozen={"validation": {"macro_f1": score}}) for score in (0.01, 0.9999))
    assert said(weak).endswith("ahead of TF-IDF with logistic regression.")
    assert said(strong).endswith("N points behind the frozen encoder with a linear probe.")


def test_a_higher_loss_than_the_baselines_is_behind_it(tmp_path):
    view = empty_view(tmp_path, "train", job={"search": {"metric": "loss"}})
    run(view, 0, 1.0)
    assert said(view) == "The model scores N loss on validation, N behind TF-IDF with logistic regression."


def test_studies_without_a_result(tmp_path):
    view = search(tmp_path, 3)
    assert said(replace(view, trials=[], status="running")) == "No trial has finished yet."
    failed = [replace(trial, state="failed", validation=None) for trial in view.trials]
    assert said(replace(view, trials=failed, status="failed")) == "There is no result: all 3 trials failed."


def test_slow_libraries_load_only_where_they_are_needed():
    program = """
import sys, msdf.analysis.finding
assert "matplotlib" not in sys.modules
import msdf.analysis.report
assert not {"sklearn", "scipy.stats", "torch", "ray", "mlflow"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", program], check=True)
