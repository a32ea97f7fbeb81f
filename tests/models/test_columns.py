"""Several text columns, each of which keeps a share of the length."""

import json
import random

import numpy as np
import pandas as pd
import pytest
from tokenizers import Tokenizer

import msdf
from msdf.marks import COLUMN_MARK
from msdf.models.token_arrays import tokenize
from tests.support.samples import FILLER, WORDS, sample_rows


@pytest.mark.parametrize("limit", [3, 9, 30, 500])
def test_a_cut_takes_one_token_at_a_time_from_the_longest_column(encoder, limit):
    draw, tokenizer = random.Random(limit), Tokenizer.from_file(f"{encoder}/tokenizer.json")
    rows = [[draw.choices(WORDS, k=draw.choice([1, 3, 10, 60])) for _ in range(draw.randint(1, 4))] for _ in range(60)]
    tokens = tokenize(tokenizer, [COLUMN_MARK.join(map(" ".join, row)) for row in rows], limit)
    joined = tokens.select(np.arange(20)).followed_by(tokens.select(np.arange(20, 60)))
    ids, lengths = joined.take(np.arange(60), limit)
    for row, found in zip(rows, np.split(ids, lengths.cumsum()[:-1]), strict=True):
        kept = list(map(len, row))
        while sum(kept) > limit - 2:
            kept[min(range(len(row)), key=lambda at: (-kept[at], min(len(row[at]), limit - 2)))] -= 1
        words = [word for column, count in zip(row, kept, strict=True) for word in column[:count]]
        assert found.tolist() == tokenizer.encode(" ".join(words)).ids


@pytest.mark.slow
def test_a_short_column_after_a_long_one_is_learnt_and_a_stored_study_keeps_its_cut(encoder, tmp_path, in_process):
    frame, draw = pd.DataFrame(sample_rows(), columns=["short", "label"]), random.Random(0)
    frame["long"] = [" ".join(draw.choices(FILLER, k=60)) for _ in frame.index]
    job = {"data": {"train": frame, "text": ["long", "short"]}, "model": {"encoder": encoder, "arch": "cnn"}}
    job["train"] = {"max_length": 24, "epochs": 4, "lr": 2e-3, "head_lr": 5e-3, "batch_size": 16}
    assert msdf.train(job, out=tmp_path / "new")["best"]["test"]["accuracy"] > 0.7
    assert msdf.evaluate(tmp_path / "new", frame)["scores"]["accuracy"] > 0.7

    before = msdf.train(job, "data.long_columns=start", "train.epochs=1", out=tmp_path / "old")
    for name in ("study.json", "model/msdf.json"):
        stored = json.loads((tmp_path / "old" / name).read_text())
        del stored["job"]["data"]["long_columns"]
        (tmp_path / "old" / name).write_text(json.dumps(stored))
    assert msdf.train(job, "train.epochs=1", out=tmp_path / "old")["best"] == before["best"]
    model = msdf.load(tmp_path / "old")
    assert np.array_equal(model.predict_proba(frame), model.predict_proba(frame["long"]))
