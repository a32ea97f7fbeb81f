"""Tables in memory, and the user's own columns beside the answers."""

import datasets
import pandas as pd
import pytest

import msdf
from tests.serving.studies import command


def test_frames_series_and_datasets_give_the_files_result(trained, model):
    frame = pd.DataFrame({"id": range(len(trained.texts)), "text": trained.texts, "label": trained.labels})
    expected, scores = msdf.predict(trained.folder, trained.test), msdf.evaluate(trained.folder, trained.test)["scores"]
    for table in (frame.set_index(frame.index[::-1]), datasets.Dataset.from_pandas(frame)):
        assert msdf.predict(trained.folder, table) == expected
        assert model.predict(table) == [row["label"] for row in expected]
        assert msdf.evaluate(trained.folder, table)["scores"] == scores
    assert msdf.predict(trained.folder, frame["text"]) == msdf.predict(trained.folder, trained.texts) == expected
    row = msdf.predict(trained.folder, frame, keep=["id"], probabilities=True)[3]
    assert row["id"] == "3" and row[f"p_{row['label']}"] == pytest.approx(row["confidence"])


def test_kept_columns_stay_with_their_rows_and_stay_text(trained, tmp_path):
    frame = pd.DataFrame({"id": [f"{n:05}" for n in range(4200)], "text": ["rain snow fog", "apple pear plum"] * 2100})
    frame["label"], frame["date"] = "=1+1", "2026-01-31"
    frame.to_csv(file := tmp_path / "new.csv", index=False)
    rows = command("predict", trained.folder, file, "--keep", "id, date,label").rows
    assert list(rows[0]) == ["label", "confidence", "id", "date", "given_label"]
    assert [(row["id"], row["label"]) for row in rows] == list(
        zip(frame["id"], ["weather", "fruit"] * 2100, strict=True)
    )
    assert {(row["date"], row["given_label"]) for row in rows} == {("2026-01-31", "'=1+1")}
    refused = command("predict", trained.folder, file, "--keep", "idd")
    assert "has no column 'idd'" in refused.err and not refused.out
