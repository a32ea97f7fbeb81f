import os
from pathlib import Path

import numpy as np
import pytest

from msdf.config.request import make_request, parse_overrides, portable
from msdf.errors import UserError

JOB = """\
data:
  train: reviews.csv
  label_names: [no, yes]
model: {dropout: 0.4}
train:
  lr: 3e-5
  clip: null
search: {prune: false}
"""


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(path, text=""):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(text if isinstance(text, bytes) else text.encode())
    return str(path)


def job_of(*overrides, job=None):
    return make_request(job, parse_overrides(overrides)).job


def refusal(*overrides, job=None):
    with pytest.raises(UserError) as raised:
        job_of(*overrides, job=job)
    return str(raised.value)


@pytest.mark.parametrize(
    ("argument", "value"),
    [
        ("train.lr=3e-5", 3e-5),
        ("train.lr=.001", 0.001),
        ("train.epochs=3.0", 3),
        ("data.max_rows=10_000", 10000),
        ("search.prune=False", False),
        ("search.prune=off", False),
        ("train.clip=null", None),
        ("train.clip=", None),
        ("model.afm=none", "none"),
        ("data.label=no", "no"),
        ("data.label=007", "007"),
        ("data.text=1", ["1"]),
        ("data.text=[title, 正文]", ["title", "正文"]),
        ("data.separator=#", "#"),
        ("data.separator= ", " "),
        ("data.label_names={0: no, 1: yes}", {"0": "no", "1": "yes"}),
        ("data.test=year=2024/a: b.csv", "year=2024/a: b.csv"),
    ],
)
def test_an_override_gives_the_value_that_was_meant(argument, value):
    assert job_of("data.train=a.csv", argument).settings()[argument.partition("=")[0]] == value


def test_the_last_override_wins_over_earlier_ones_and_the_file():
    job = job_of("train={lr: 1e-4, epochs: 7}", "train.lr=2e-4", job=write("job.yaml", JOB))
    assert (job.train.lr, job.train.epochs, job.model.options.dropout) == (2e-4, 7, 0.4)


@pytest.mark.parametrize(
    "text",
    [
        JOB,
        JOB.encode("utf-8-sig"),
        JOB.encode("utf-16"),
        JOB.replace("\n", "\r\n"),
        f"---\n# 评论\n{JOB}tracking:\n...\n",
        JOB.replace("3e-5", "'0.00003'").replace("null", "NULL").replace("false", "No"),
        JOB.replace("model: {dropout: 0.4}", "model.dropout: 0.4"),
        JOB.replace("  lr: 3e-5", "  <<: {lr: 3e-5, clip: 5}"),
    ],
)
def test_a_job_file_reads_alike_however_it_is_saved(text):
    job = job_of(job=write("job.yaml", text))
    assert (job.train.lr, job.train.clip, job.search.prune) == (3e-5, None, False)
    assert (job.data.label_names, job.model.options.dropout) == (["no", "yes"], 0.4)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (JOB.replace("  lr", "\tlr"), "It has a tab"),
        (JOB.replace("lr: ", "lr:\xa0"), "It has a no-break space"),
        (JOB + "train: {epochs: 2}\n", "line 9 is not valid YAML: 'train' is set twice"),
        (JOB + "train.lr: 1e-4\n", "train.lr is set twice"),
        ("train.lr=1e-4\n", "`key: value` lines"),
        ("- data\n", "`key: value` lines"),
        ("data: reviews.csv\n", "such as data.train"),
        (JOB + "null: 1\n", "Unknown key 'null'"),
        (JOB + "out: !!python/object/apply:os.getcwd []\n", "not valid YAML"),
        (f"# 评论\n{JOB}".encode("gbk"), "not a text file in UTF-8"),
        ("", "There is no training data"),
    ],
)
def test_a_broken_job_file_is_refused_with_the_cause(text, said):
    assert said in refusal(job=write("job.yaml", text))


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("train.epoch", "'train.epochs'"),
        ("trian.lr", "'train.lr'"),
        ("Train.LR", "'train.lr'"),
        ("lr", "'train.lr'"),
        ("trails", "'search.trials'"),
        ("train.learning_rate", "'train.lr'"),
        ("train.batch-size", "'train.batch_size'"),
        ("train.dropout", "'model.dropout'"),
        ("model.max_len", "'train.max_length'"),
        ("model.heads", "'model.num_heads'"),
        ("search.metrics", "'search.metric'"),
        ("metric", "'ablation.metric' or 'search.metric'"),
        ("output_dir", "'out'"),
    ],
)
def test_an_unknown_key_names_the_nearest(typed, meant):
    assert refusal(f"{typed}=1") == f"Unknown key '{typed}'. Did you mean {meant}?"


@pytest.mark.parametrize(
    ("argument", "said"),
    [
        ("train.lr=fast", "train.lr is 'fast', but it should be a valid number."),
        ("train.lr=nan", "finite"),
        ("train.lr=[1e-5, 1e-4]", "put the key in search.space"),
        ("train.patience=None", "write null"),
        ("train.batch_size=", "train.batch_size is empty"),
        ("model.dropout=1.5", "model.dropout is '1.5', but it should be less than 1."),
        ("model.arch=MSDF", "Did you mean 'msdf'?"),
        ("search.metric=f2", "'macro_f1'"),
        ("resources.gpus_per_worker=2", "or should be 'auto'"),
        ("tracking.uri=localhost:5000", "http://localhost:5000"),
        ("data.text=[a, b", "The value of data.text, line 1 is not valid YAML"),
        ("train=reviews.csv", "A training file is data.train."),
        ("--train.lr=1e-4", "no dashes"),
        ("train.lr", "no spaces"),
        ("job.yaml", "Only the first argument"),
    ],
)
def test_a_wrong_setting_is_refused_with_its_rule(argument, said):
    assert said in refusal(argument)


def test_a_data_file_in_place_of_a_job_is_told_its_key():
    write("reviews.csv")
    assert "data.train=reviews.csv" in refusal(job="reviews.csv")
    assert "data.train=reviews.csv" in refusal("reviews.csv")


def test_a_missing_job_names_the_nearest_file_or_shipped_job():
    write("jobs/reviews2.yaml")
    assert "Did you mean 'jobs/reviews2.yaml'?" in refusal(job="jobs/review2.yml")
    assert "Did you mean 'thucnews'?" in refusal(job="thuc_news")


def test_no_data_means_the_demo_unless_a_data_key_says_otherwise():
    assert Path(job_of("search.trials=2").data.train).name == "support_messages.csv"
    assert "no training data" in refusal("data.test=test.csv")


def test_paths_are_sought_beside_the_job_file_then_in_the_working_directory():
    for name in ("project/a.csv", "a.csv", "b.csv", "project/c.csv", "project/msdf/x", "project/bert/config.json"):
        write(name)
    text = "data: {train: a.csv, test: b.csv}\nmodel: {encoder: bert}\nsearch: {space: msdf}\nout: runs/a"
    job = job_of("data.validation=c.csv", job=write("project/job.yaml", text))
    assert (job.data.train, job.data.test, job.data.validation) == ("project/a.csv", "b.csv", "c.csv")
    assert (job.model.encoder, job.search.space, job.out) == ("project/bert", "msdf", "runs/a")
    assert portable(job.settings())["data.train"] == os.path.abspath("project/a.csv")


def test_a_job_s_files_come_from_data_folder_and_not_from_namesakes(tmp_path):
    for name in ("corpus/train.txt", "corpus/other.txt", "train.txt", "test.txt"):
        write(name)
    job = write("job.yaml", "data: {folder: nowhere, train: train.txt, validation: dev, test: test.txt}")
    data = job_of("data.folder=corpus", job=job).data
    assert (data.train, data.test) == (str(tmp_path / "corpus/train.txt"), str(tmp_path / "corpus/test.txt"))
    assert data.validation == "dev"
    assert job_of("data.folder=corpus", "data.test=other.txt", job=job).data.test == str(tmp_path / "corpus/other.txt")
    assert job_of("data.folder=corpus", "data.test=test.txt", job=job).data.test == "test.txt"
    assert "no folder 'nowhere'" in refusal(job=job)
    assert job_of("data.train=train.txt", job=job).data.train == "train.txt"


def test_a_tilde_is_the_home_folder(monkeypatch):
    monkeypatch.setenv("HOME", "/home/ada")
    assert job_of("data.train=~/a.csv").data.train == "/home/ada/a.csv"


def test_another_architecture_leaves_the_file_s_options_behind_but_not_the_command_line_s():
    job = write("job.yaml", "data: {train: a.csv}\nmodel: {fusion_init: 0.3}")
    make_request(job, {"model.arch": "cls"}).check_options(["cls"])
    with pytest.raises(UserError, match=r"model.fusion is an option of msdf, and model.arch is cls"):
        make_request(job, {"model.arch": "cls", "model.fusion": "sum"}).check_options(["cls"])


def test_python_s_own_values_are_taken():
    space = {"train.lr": np.array([0.1, 0.2]), "train.epochs": range(1, 3)}
    job = make_request({"data": {"train": Path("a.csv")}, "search": {"space": space}}, {"seed": np.int64(4)}).job
    assert (job.data.train, job.seed) == ("a.csv", 4)
    assert job.settings()["search.space"] == {"train.lr": [0.1, 0.2], "train.epochs": [1, 2]}
