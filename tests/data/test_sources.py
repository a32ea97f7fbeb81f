import subprocess
import sys

import pandas as pd
import pyarrow as pa
import pytest

from msdf.data import sources
from msdf.data.formats import save_table
from msdf.errors import UserError
from tests.data.samples import ROWS, load, numbered, pairs, streamed


@pytest.fixture
def splits(datasets):
    features = datasets.Features({"text": datasets.Value("string"), "label": datasets.ClassLabel(names=["pos", "neg"])})

    def dataset(rows):
        return datasets.Dataset.from_list([{"text": text, "label": label} for text, label in rows], features)

    return datasets.DatasetDict(
        train=dataset([*ROWS, ("not labelled", -1)]),
        validation=dataset(numbered(4, (0, 1), "held out")),
        test=dataset(numbered(3, (-1,), "hidden")),
        extra=dataset(numbered(6, (0, 1), "extra")),
    )


@pytest.mark.parametrize(
    "table",
    [
        pd.DataFrame(ROWS, columns=["text", "label"], index=range(5, 45)),
        pd.DataFrame(ROWS),
        pd.DataFrame(ROWS, columns=["text", "label"]).astype({"label": "category"}),
        pd.DataFrame([*((x, str(y) if y else 0.0) for x, y in ROWS), (None, None)], columns=["text", "label"]),
        pa.table({"text": [x for x, _ in ROWS], "label": [y for _, y in ROWS]}),
    ],
)
def test_a_table_wins_over_the_path_and_can_be_saved(table, clean, tmp_path):
    assert load("absent.csv", tables={"train": table}).fingerprint == clean.fingerprint
    save_table(table, tmp_path / "saved")
    assert load(str(tmp_path / "saved")).fingerprint == clean.fingerprint


def test_a_dataset_dict_brings_its_splits_and_names(splits, tmp_path):
    corpus = load(tables={"train": splits})
    assert corpus.report.splits == {"train": 40, "validation": 4, "test": 3}
    assert (corpus.report.dropped, corpus.report.label_names) == ({"no label": 1}, {"0": "pos", "1": "neg"})
    assert (pairs(corpus, "train")[0], corpus.test.labels) == (("null", "pos"), None)
    splits.save_to_disk(tmp_path / "theirs")
    save_table(splits, tmp_path / "ours")
    for folder in (str(tmp_path / "theirs"), str(tmp_path / "ours")):
        assert load(folder).fingerprint == corpus.fingerprint
        assert load(folder, test="extra").report.splits["test"] == 6
        assert load(folder, test_share=0).test is None
        assert streamed(folder) == corpus.test.texts.to_pylist()


def test_a_split_is_not_used_twice(splits):
    assert load(tables={"train": splits}, test="validation").report.splits == {"train": 36, "validation": 4, "test": 4}
    with pytest.raises(UserError, match="Did you mean 'extra'"):
        load(tables={"train": splits}, test="extr")


def test_a_selection_of_a_dataset(splits):
    assert load(tables={"train": splits["train"].select(range(10, 30))}).report.read == 20


def test_a_folder_of_split_files(write, tmp_path):
    write(ROWS, "set/train.csv")
    write(numbered(6, (0, 1)), "set/dev.txt")
    write("not data", "set/notes.txt")
    assert load(str(tmp_path / "set")).report.splits == {"train": 36, "validation": 6, "test": 4}


def test_a_folder_laid_out_as_on_the_hub_with_configs(datasets, write, tmp_path, clean):
    write(ROWS, "set/one/train-0.csv")
    write(numbered(20), "set/two/train-0.csv")
    configs = "".join(f"- config_name: {name}\n  data_files: {name}/train-*\n" for name in ("one", "two"))
    write(f"---\nconfigs:\n{configs}---\n", "set/README.md")
    texts = {text for text, _ in pairs(load(str(tmp_path / "set"), config="one"))}
    assert texts == {text for text, _ in pairs(clean)}
    with pytest.raises(UserError, match="'one', 'two'"):
        load(str(tmp_path / "set"), config="three")


def test_a_hub_id_is_loaded_with_its_config(splits, monkeypatch):
    monkeypatch.setattr(
        sources, "_load_with_datasets", lambda *asked: splits if asked == ("owner/set", "small") else None
    )
    assert load("owner/set", config="small").labels == ["neg", "pos"]


@pytest.mark.parametrize("typed", ["data/reviews.cvs", "data/reviews", "dta/reviews.csv", "dta/reviews"])
def test_a_mistyped_file_never_goes_to_the_hub(typed, write, tmp_path, monkeypatch):
    write(ROWS, "data/reviews.csv")
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr(sources, "_load_with_datasets")
    with pytest.raises(UserError, match=r"no such file.*Did you mean 'data/reviews.csv'"):
        load(typed)


def test_reading_a_file_imports_nothing_heavy(write):
    script = (
        "import sys; from tests.data.samples import load, streamed; load(sys.argv[1]); streamed(sys.argv[1]);"
        "assert not {'torch', 'ray', 'mlflow', 'datasets', 'sklearn', 'scipy'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, write(ROWS)], check=True, cwd=__file__.rsplit("tests", 1)[0])


def test_a_named_index_is_a_column_and_a_dict_of_columns_is_no_set_of_splits(clean):
    frame = pd.DataFrame(ROWS, columns=["text", "label"])
    assert load(tables={"train": frame.set_index("label")}).fingerprint == clean.fingerprint
    with pytest.raises(UserError, match="Make columns a DataFrame"):
        load(tables={"train": frame.to_dict("list")})
