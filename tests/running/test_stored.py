"""format_1/ was written by msdf 0.1.0, from tests/support/samples.py and a one-layer encoder. Never remake it."""

import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import msdf
from msdf.study.record import read_trials
from tests.support.whole import summary_of


@pytest.fixture
def out(tmp_path):
    return shutil.copytree(Path(__file__).with_name("format_1"), tmp_path / "out")


def test_a_study_of_format_1_gives_its_trials_and_its_report(out):
    summary, trials = summary_of(out), read_trials(out / "study.db")
    assert [(trial.state, trial.validation) for trial in trials] == [
        (line["state"], line["validation"]) for line in summary["history"]
    ]
    assert f"{100 * summary['best']['test']['macro_f1']:.2f}" in msdf.report(out).read_text()


def test_its_model_predicts_what_it_did_when_it_was_saved(out):
    texts = [row["text"] for row in pq.read_table(out / "rows.parquet").to_pylist() if row["split"] == "test"]
    then = np.load(out / "predictions" / f"{summary_of(out)['best']['trial']}-test.npy")
    np.testing.assert_allclose(msdf.load(out).predict_proba(texts), then, atol=1e-5)
