"""Other layouts of a table, and other kinds of label, each against the plain file's result."""

import bz2
import gzip
import io
import json
import lzma
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from msdf.config.schema import DataConfig, make_job
from msdf.data.corpus import load_corpus, load_labelled
from msdf.data.table import ReadOptions
from msdf.errors import UserError
from tests.support.samples import sample_rows, write_rows

ROWS = sample_rows(90)
SETS = [
    (text, [tag for bit, tag in enumerate(["late", "lost", "rude"]) if n >> bit & 1])
    for n, (text, _) in enumerate(ROWS)
]


def read(path, **data):
    return load_corpus(make_job({"data.train": str(path)} | {f"data.{key}": data[key] for key in data}).data, 0)


def rows_of(corpus, *splits):
    chosen = (split for name, split in corpus.splits.items() if name in (splits or corpus.splits))
    pairs = (pair for split in chosen for pair in zip(split.texts.to_pylist(), split.labels, strict=True))
    return sorted(
        (text, np.array(corpus.labels)[each > 0].tolist() if each.ndim else corpus.labels[each]) for text, each in pairs
    )


def zipped(content, *names):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name in ("__MACOSX/._rows.csv", "README.txt", *(names or ["data/rows.csv"])):
            archive.writestr(name, content)
    return buffer.getvalue()


PACKERS = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress, "zip": zipped}
PACKERS["zst"] = lambda content: pa.compress(content, "zstd", asbytes=True)


@pytest.mark.parametrize("suffix", PACKERS)
def test_a_compressed_file_is_the_plain_one_and_a_cut_one_is_refused(tmp_path, suffix):
    plain, packed = Path(write_rows(tmp_path / "rows.csv", ROWS)), tmp_path / f"rows.csv.{suffix}"
    packed.write_bytes(content := PACKERS[suffix](plain.read_bytes()))
    assert read(packed).fingerprint == read(plain).fingerprint
    packed.write_bytes(content[:-40])
    with pytest.raises(UserError, match="cannot be unpacked"):
        read(packed)


def test_a_file_that_unpacks_too_far_and_an_archive_of_several_are_refused(tmp_path):
    (path := tmp_path / "big.gz").write_bytes(gzip.compress(b"a,b\n" * 250_000) * 120)
    with pytest.raises(UserError, match="more than the limit of 100 MB"):
        read(path)
    path.write_bytes(zipped(b"text,label", "train.csv", "test.csv"))
    with pytest.raises(UserError, match=r"holds 'train\.csv', 'test\.csv'"):
        read(path)


def test_a_folder_for_each_class(tmp_path):
    for number, (text, label) in enumerate(ROWS):
        (folder := tmp_path / ("train" if number < 60 else "test") / label).mkdir(parents=True, exist_ok=True)
        (folder / f"{number}.txt").write_text(text + "\n")
    assert (rows_of(corpus := read(tmp_path)), rows_of(corpus, "test")) == (sorted(ROWS), sorted(ROWS[60:]))
    assert rows_of(read(tmp_path / "train")) == sorted(ROWS[:60])


def test_texts_and_labels_in_two_files(tmp_path):
    names = sorted({label for _, label in ROWS})
    (tmp_path / "mapping.txt").write_text("".join(f"{number}\t{name}\n" for number, name in enumerate(names)))
    for split, rows in (("train", ROWS[:60]), ("val", ROWS[60:])):
        (tmp_path / f"{split}_text.txt").write_text("\r\n".join(text for text, _ in rows))
        (tmp_path / f"{split}_labels.txt").write_text("".join(f"{names.index(label)}\n" for _, label in rows) + "\n")
    assert (rows_of(corpus := read(tmp_path)), rows_of(corpus, "validation")) == (sorted(ROWS), sorted(ROWS[60:]))
    (tmp_path / "val_labels.txt").write_text("1\n")
    with pytest.raises(UserError, match=r"has 30 lines and .* has 1"):
        read(tmp_path)


@pytest.mark.parametrize("as_record", [list, lambda row: {"text": row[0], "intent": row[1]}])
def test_splits_in_one_json_file(tmp_path, as_record):
    splits = {"test": ROWS[70:], "val": ROWS[50:70], "train": ROWS[:50]}
    (path := tmp_path / "all.json").write_text(
        json.dumps({name: list(map(as_record, rows)) for name, rows in splits.items()})
    )
    assert [rows_of(read(path), name) for name in ("test", "validation", "train")] == list(map(sorted, splits.values()))


def test_label_studios_export_and_half_an_emoji(tmp_path):
    def record(text, label):
        return {"annotations": [{"result": [{"value": {"choices": [label]}}]}], "data": {"text": text}, "project": 3}

    (path := tmp_path / "export.json").write_text(json.dumps([record(*row) for row in [*ROWS, ("so \ud83d", "tool")]]))
    assert rows_of(corpus := read(path)) == sorted([*ROWS, ("so \ufffd", "tool")])
    assert any("half of a character" in note for note in corpus.report.notes)


def test_fasttext_lines(tmp_path):
    (path := tmp_path / "rows.txt").write_text("".join(f"__label__{label} {text}\n" for text, label in ROWS))
    assert rows_of(read(path)) == sorted(ROWS)
    path.write_text("".join(f"{''.join(f'__label__{tag} ' for tag in tags)}{text}\n" for text, tags in SETS[1:]))
    assert rows_of(read(path)) == sorted(SETS[1:])


@pytest.mark.parametrize(
    ("cell", "data"),
    [
        (json.dumps, {}),
        (str, {}),
        (lambda tags: str(np.array(tags)), {}),
        (", ".join, {}),
        ("|".join, {}),
        ("#".join, {"task": "multi_label"}),
        (" ".join, {"label_separator": "space"}),
        (lambda tags: [["late", "lost", "rude"].index(tag) for tag in tags], {"label_names": ["late", "lost", "rude"]}),
        (
            lambda tags: [int(tag in tags) for tag in ("late", "lost", "rude")],
            {"label_names": ["late", "lost", "rude"]},
        ),
    ],
)
def test_several_labels_in_a_cell(tmp_path, cell, data):
    corpus = read(write_rows(tmp_path / "rows.csv", [(text, cell(tags)) for text, tags in SETS]), **data)
    assert rows_of(corpus) == sorted(SETS)
    assert corpus.report.labels == {tag: sum(tag in tags for _, tags in SETS) for tag in ("late", "lost", "rude")}


@pytest.mark.parametrize("data", [{}, {"label": ["rude", "late", "lost"]}])
def test_a_column_for_each_label(tmp_path, data):
    frame = pd.DataFrame(
        {"id": n, "body": text} | {tag: int(tag in tags) for tag in ("late", "lost", "rude")}
        for n, (text, tags) in enumerate(SETS)
    )
    frame[:60].to_csv(tmp_path / "a.csv", index=False)
    frame[60:].iloc[:, ::-1].to_csv(tmp_path / "b.csv", index=False)
    frame[60:][["id", "body"]].to_csv(tmp_path / "c.csv", index=False)
    assert rows_of(read(tmp_path / "a.csv", test=str(tmp_path / "b.csv"), **data)) == sorted(SETS)
    assert read(tmp_path / "a.csv", test=str(tmp_path / "c.csv"), **data).test.labels is None


@pytest.mark.parametrize("spelt", ["{:.2f}".format, lambda value: f"{value:.2f}".replace(".", ","), "{:.3e}".format])
def test_decimal_scores_are_a_regression_however_many_differ(tmp_path, spelt):
    rows = [(text, number / 100 - 2) for number, (text, _) in enumerate(sample_rows(1100))]
    corpus = read(
        write_rows(tmp_path / "rows.csv", [("no score", "NA"), *((text, spelt(value)) for text, value in rows)])
    )
    found = {
        text: value
        for split in corpus.splits.values()
        for text, value in zip(split.texts.to_pylist(), split.labels, strict=True)
    }
    assert found == pytest.approx(dict(rows)) and corpus.report.dropped == {"no label": 1}
    assert abs(corpus.test.labels.mean() - corpus.train.labels.mean()) < 0.15


def test_whole_numbers_stay_classes_and_a_score_that_is_no_number_is_named(tmp_path):
    rows = [(text, number % 5) for number, (text, _) in enumerate(ROWS)]
    path = write_rows(tmp_path / "rows.csv", rows)
    assert read(path).task.name() == "classification"
    assert read(path, task="regression").task.mean == 2
    with pytest.raises(UserError, match="data row 91, has '1,250'"):
        read(write_rows(path, [*rows, ("dear", "1,250")]), task="regression")


@pytest.mark.parametrize(
    "labels", [["[Billing, refunds]", "[Shipping]"], ["[0,2.5]", "(2.5,5]"], ["__label__very good", "__label__bad"]]
)
def test_class_names_that_resemble_other_layouts_stay_classes(tmp_path, labels):
    (path := tmp_path / "rows.tsv").write_text(
        "".join(f"{labels[n % 2]}\t{text}\n" for n, (text, _) in enumerate(ROWS))
    )
    assert set(read(path).labels) == set(labels)


@pytest.mark.parametrize("flags", [lambda row: json.dumps(row.tolist()), str, lambda row: str(row.astype(float))])
def test_lists_of_flags_however_they_are_written(tmp_path, flags):
    names = ["late", "lost", "rude"]
    rows = [(text, flags(np.isin(names, tags)) if tags else "[]") for text, tags in SETS]
    assert rows_of(read(write_rows(tmp_path / "rows.csv", rows), label_names=names)) == sorted(SETS)


def test_blank_flags_are_a_file_without_labels_and_a_text_column_is_no_flag(tmp_path):
    frame = pd.DataFrame(
        {"text": text, "late": int("late" in tags), "lost": int("lost" in tags)} for text, tags in SETS
    )
    frame[:60].to_csv(tmp_path / "a.csv", index=False)
    frame[60:].assign(late="", lost="").to_csv(tmp_path / "b.csv", index=False)
    assert read(tmp_path / "a.csv", test=str(tmp_path / "b.csv")).test.labels is None
    assert read(tmp_path / "a.csv", text=["text", "late"]).labels == ["0", "1"]


def test_a_saved_model_is_scored_on_the_test_rows_of_a_file_of_splits(tmp_path):
    (path := tmp_path / "all.json").write_text(json.dumps({"train": ROWS[:70], "test": ROWS[70:]}))
    task = read(path).task
    assert len(load_labelled(str(path), ReadOptions(DataConfig(), ["0"], "1", task.labels), task)[0]) == 20
    with pytest.raises(UserError, match="Give it as data"):
        read(write_rows(tmp_path / "rows.csv", ROWS), test=str(path))


def test_a_total_is_no_score_and_a_label_takes_its_commonest_spelling(tmp_path):
    rows = [(text, number + 0.5) for number, (text, _) in enumerate(ROWS)]
    assert read(write_rows(tmp_path / "rows.csv", [*rows, ("Total", 4050)])).task.mean == 45
    rows = [("shouted", "LATE|lost"), *((text, "|".join(tags)) for text, tags in SETS)]
    assert read(write_rows(tmp_path / "rows.csv", rows)).labels == ["late", "lost", "rude"]
