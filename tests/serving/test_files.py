import csv
import io
import json
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import msdf
from msdf.serving.model import WINDOW
from tests.serving.studies import command, study
from tests.support.samples import sample_rows, write_rows

TEXTS = ["apple, pear", "", "null", 'the "old" saw', "fog\nand rain", "雪", "apple, pear"]
WRITERS = {
    "csv": lambda table, path: table.to_csv(path, index=False),
    "tsv": lambda table, path: table.to_csv(path, index=False, sep="\t", encoding="utf-16"),
    "json": lambda table, path: table.to_json(path, orient="records"),
    "jsonl": lambda table, path: table.to_json(path, orient="records", lines=True),
    "parquet": lambda table, path: table.to_parquet(path),
    "xlsx": lambda table, path: table.to_excel(path, index=False),
}


def cells(result, name):
    assert result.code == 0, result.err
    return [row[name] for row in result.rows]


@pytest.mark.parametrize("form", WRITERS)
def test_each_format_from_a_file_and_from_standard_input(trained, model, tmp_path, form):
    WRITERS[form](pd.DataFrame({"id": range(len(TEXTS)), "text": TEXTS}), path := tmp_path / f"new.{form}")
    result = command("predict", trained.folder, path, "--with-text")
    assert (cells(result, "text"), cells(result, "label")) == (TEXTS, model.predict(TEXTS))
    assert command("predict", trained.folder, "--with-text", stdin=path.read_bytes()).out == result.out


def test_probabilities_come_back_to_the_last_bit(trained, model):
    result = command("predict", trained.folder, trained.test, "--probabilities")
    assert result.out.startswith("label,confidence,p_fruit,p_tool,p_weather\n")
    chances = np.array([cells(result, f"p_{label}") for label in model.labels], np.float32).T
    assert (chances == model.predict_proba(trained.texts)).all()
    assert (np.array(cells(result, "confidence"), np.float32) == chances.max(1)).all()
    assert np.mean(np.array(cells(result, "label")) == trained.labels) == trained.summary["best"]["test"]["accuracy"]
    assert [row["label"] for row in msdf.predict(trained.folder, trained.test)] == cells(result, "label")


def test_order_and_count_hold_across_windows(trained, model):
    kinds = ["saw drill saw", "", "fog rain snow and wind"]
    picks = np.random.default_rng(0).integers(3, size=WINDOW + 50)
    result = command("predict", trained.folder, stdin="".join(f"{kinds[pick]}\n" for pick in picks).encode())
    expected = model.predict_proba(kinds).max(1)[picks]
    np.testing.assert_allclose(np.array(cells(result, "confidence"), float), expected, atol=1e-5)


def test_a_folder_of_documents_gives_one_prediction_a_file(trained, model, tmp_path):
    letters = {"=a.txt": "apple\n\npear, plum", "empty.txt": "", "old/b.TXT": "saw\ndrill", "test.txt": "fog\nrain"}
    for (name, text), encoding in zip(letters.items(), ["utf-8-sig", "ascii", "utf-16", "utf-8"], strict=True):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text, encoding, newline="\r\n")
    (tmp_path / "scan.pdf").write_bytes(b"%PDF")
    result, labels = command("predict", trained.folder, tmp_path, "--with-text"), model.predict(letters.values())
    assert (cells(result, "text"), cells(result, "label")) == (list(letters.values()), labels)
    assert cells(result, "file") == ["'=a.txt", "empty.txt", "old/b.TXT", "test.txt"]
    assert "'scan.pdf'" in result.err
    rows = msdf.predict(trained.folder, tmp_path)
    assert [(row["file"], row["label"]) for row in rows] == list(zip(letters, labels, strict=True))


def test_a_folder_of_splits_gives_the_rows_of_its_test_file(trained, tmp_path):
    for name in ("train.txt", "test.txt", "classes.txt"):
        (tmp_path / name).write_text(f"apple\n{name}\n")
    assert cells(command("predict", trained.folder, tmp_path, "--with-text"), "text") == ["apple", "test.txt"]


def test_no_rows_give_a_header_and_a_mistake_gives_none(trained):
    assert command("predict", trained.folder).out == "label,confidence\n"
    for arguments, cause in [(["no.csv"], "no such file"), ([trained.test, "data.text=body"], "no column 'body'")]:
        result = command("predict", trained.folder, *arguments)
        assert (result.code, result.out) == (2, "")
        assert cause in result.err


def test_an_endless_pipe_is_answered_and_a_closed_one_ends_it_quietly_without_ray_or_mlflow(trained, tmp_path):
    endless = [sys.executable, "-S", "-c", "while True: print('fog' + ' ' * 200)"]
    predict = [sys.executable, "-X", "importtime", "-m", "msdf", "predict", trained.folder]
    with (
        (tmp_path / "log").open("w") as log,
        subprocess.Popen(endless, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as source,
        subprocess.Popen(predict, stdin=source.stdout, stdout=subprocess.PIPE, stderr=log) as process,
    ):
        try:
            lines = [process.stdout.readline() for _ in range(2)]
            process.stdout.close()
            process.wait(120)
        finally:
            process.kill()
            source.kill()
    said = (tmp_path / "log").read_text().splitlines()
    assert lines[0] == b"label,confidence\n"
    assert lines[1].startswith(b"weather,")
    assert [line for line in said if not line.startswith(("import time:", "Note:"))] == []
    imported = {line.rpartition("|")[2].strip() for line in said}
    assert "torch" in imported
    assert not imported & {"ray", "mlflow", "optuna", "datasets"}


def test_evaluating_the_test_file_gives_exactly_the_summarys_scores(trained):
    result, best = json.loads(command("evaluate", trained.folder, trained.test, "--json").out), trained.summary["best"]
    assert (result["rows"], result["scores"]) == (len(trained.texts), best["test"])
    assert (result["interval"], result["per_class"]) == (best["test_interval"], best["per_class"]["test"])
    shown = command("evaluate", trained.folder, stdin=trained.test.read_bytes()).out
    assert f"{best['test']['macro_f1']:.4f}" in shown
    assert f"{best['per_class']['test']['tool']['recall']:.4f}" in shown


def test_an_unknown_label_is_a_mistake_and_a_missing_one_is_dropped(trained, tmp_path):
    rows = [("apple pear plum", "fruit"), ("saw drill saw", "tool"), ("fog rain snow", "climate"), ("wind", "")]
    rows += [("fog rain snow", "weather")]
    result = msdf.evaluate(trained.folder, write_rows(tmp_path / "new.csv", rows))
    assert (result["scores"]["accuracy"], result["data"]["dropped"]) == (3 / 4, {"no label": 1})
    assert result["per_class"]["climate"] == {"precision": 0, "recall": 0, "f1": 0, "support": 1}
    assert msdf.evaluate(trained.folder, write_rows(tmp_path / "one.csv", rows[:1]))["scores"]["accuracy"] == 1
    with pytest.raises(msdf.UserError, match="msdf predict"):
        msdf.evaluate(trained.folder, write_rows(tmp_path / "none.csv", [("fog", ""), ("saw", "")]))


NAMES = {"fruit": "=1+1", "tool": "-1", "weather": "@天气"}


@pytest.fixture(scope="module")
def odd(tmp_path_factory, encoder):
    """A from-scratch model on files that need settings, with labels like formulas and an unlabelled test file."""
    folder, rows = tmp_path_factory.mktemp("odd"), sample_rows(240)
    lines = [f"{text}, 好_!_{label}" for text, label in rows]
    files = {"train": lines[:200], "validation": lines[200:], "test": ["=saw_!_", "_!_", "天气 fog_!_"]}
    for split, content in files.items():
        numbered = (f"{number}_!_{line}\n" for number, line in enumerate(content))
        (folder / split).write_text("".join(numbered), encoding="gbk")
    reading = {"separator": "_!_", "encoding": "gbk", "header": False, "text": 1, "label": 2, "label_names": NAMES}
    data = {split: folder / split for split in files} | reading
    model = {"arch": "lstm", "encoder": encoder}
    summary = study(msdf.train, folder / "out", data=data, model=model, train={"epochs": 3, "batch_size": 16})
    return SimpleNamespace(out=folder / "out", summary=summary, **data)


def test_files_are_read_as_in_training_and_an_ordinary_one_still_is(odd, tmp_path):
    result = msdf.evaluate(odd.out, odd.validation)
    assert result["scores"] == pytest.approx(odd.summary["best"]["validation"], abs=1e-5)
    ordinary = write_rows(
        tmp_path / "new.csv", [(f"{text}, 好", NAMES[label]) for text, label in sample_rows(240)[200:]]
    )
    assert msdf.evaluate(odd.out, ordinary)["scores"] == result["scores"]


def test_an_unlabelled_test_file_is_predicted_and_not_scored(odd):
    written = (odd.out / "test_predictions.csv").read_text(encoding="utf-8")
    assert [row["text"] for row in csv.DictReader(io.StringIO(written))] == ["'=saw", "", "天气 fog"]
    assert written == command("predict", odd.out, odd.test, "--with-text").out
    assert odd.summary["best"]["test"] is None


def test_texts_and_labels_stay_text_in_a_spreadsheet(odd):
    texts = ["=apple pear plum grape", "+saw drill saw hammer", "@fog rain snow wind"]
    result = command("predict", odd.out, "--with-text", "--probabilities", stdin=json.dumps(texts).encode())
    assert cells(result, "label") == ["'=1+1", "-1", "'@天气"]
    assert cells(result, "text") == [f"'{text}" for text in texts]
    assert {"p_=1+1", "p_-1", "p_@天气"} < set(result.rows[0])
    assert msdf.load(odd.out).predict(texts) == list(NAMES.values())
