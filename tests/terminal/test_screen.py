import pytest
from rich.text import Text

import msdf
from msdf.terminal.screen import Screen
from tests.support.samples import sample_rows, write_rows


@pytest.fixture
def shown(capsys, quick):
    def plan(*overrides, job=None):
        Screen().plan(msdf.check(job, *quick, *overrides))
        return " ".join(capsys.readouterr().out.split())

    return plan


def test_the_plan_tells_pinned_keys_from_first_values(shown):
    text = shown("model.dropout=0.25", "search.minutes=5", job={"train": {"lr": "1e-6"}})
    assert "train.lr: 0.0002 to 0.0025, log scale; first 1e-06, from the job" in text
    assert "train.head_lr: 0.0003 to 0.004, log scale; first 0.001 " in text
    assert "Pinned model.dropout=0.25" in text and "model.dropout:" not in text
    assert "Trials as many as fit in 5 minutes" in text


def test_the_plan_accounts_for_the_rows_and_names_the_columns_once(shown, tmp_path):
    rows = [*sample_rows(), ("", "tool"), ("hammer", "")]
    text = shown(f"data.train={write_rows(tmp_path / 'rows.csv', rows)}")
    assert "302 rows read; text in column 'text'; label in column 'label'" in text
    assert "train 240, validation 30, test 30 Dropped 1: empty text; 1: no label" in text
    assert "Took column" not in text


def test_an_ablation_s_plan_names_its_split_and_metric(shown):
    text = shown("ablation.split=test", "ablation.metric=auc", "ablation.seeds=3")
    assert "18 by `msdf ablate` (6 variants x 3 seeds), judged by test auc" in text
    assert "dcu: model.branches=vcdm model.afm=none (from the job's settings)" in text


def test_labels_are_neither_markup_nor_terminal_commands(shown, tmp_path):
    names = {"fruit": "[/bold]", "tool": ":smile:", "weather": "\x1b[2J天气"}
    rows = [(text, names[label]) for text, label in sample_rows()]
    text = shown(f"data.train={write_rows(tmp_path / 'rows.csv', rows)}")
    assert "[/bold]" in text and ":smile:" in text and "[2J天气" in text and "\x1b" not in text


def test_a_narrow_terminal_wraps_between_words_and_under_the_text(monkeypatch, capsys):
    for name, value in {"TTY_COMPATIBLE": "1", "TERM": "xterm", "COLUMNS": "30"}.items():
        monkeypatch.setenv(name, value)
    Screen().fields([("Best", "train.lr=0.001 runs/reviews-tune-0123456789abcdef")])
    lines = Text.from_ansi(capsys.readouterr().out).plain.splitlines()
    assert lines == ["Best        train.lr=0.001", "            runs/reviews-tune-0123456789abcdef"]
