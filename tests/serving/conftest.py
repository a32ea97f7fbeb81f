import shutil
from types import SimpleNamespace

import pytest

import msdf
from tests.serving.studies import study
from tests.support.samples import sample_rows, write_rows


@pytest.fixture(scope="session")
def trained(tmp_path_factory, encoder):
    """A winner, moved out of its study. The study, the training data and the encoder are gone."""
    kept, gone = tmp_path_factory.mktemp("kept"), tmp_path_factory.mktemp("gone")
    rows = [*sample_rows(360), ("", "tool"), ("apple " * 300, "fruit")]
    summary = study(
        msdf.train,
        gone / "out",
        data={"train": write_rows(gone / "train.csv", rows[:300]), "test": write_rows(kept / "test.csv", rows[300:])},
        model={"encoder": shutil.copytree(encoder, gone / "encoder")},
        train={"epochs": 3, "batch_size": 16, "lr": 2e-3, "head_lr": 5e-3},
    )
    shutil.move(gone / "out" / "model", kept / "moved")
    shutil.rmtree(gone)
    texts, labels = map(list, zip(*rows[300:], strict=True))
    return SimpleNamespace(folder=kept / "moved", summary=summary, test=kept / "test.csv", texts=texts, labels=labels)


@pytest.fixture(scope="session")
def model(trained):
    return msdf.load(trained.folder)
