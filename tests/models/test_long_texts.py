import numpy as np
import pytest

import msdf
from msdf.models.token_arrays import MOST_CHUNKS, TokenArrays
from tests.support.samples import FILLER, sample_rows, write_rows


@pytest.mark.parametrize("max_length", [3, 4, 9])
def test_what_each_way_keeps(max_length):
    texts = [[1, *range(10, 10 + size), 2] for size in range(40)]
    room, arrays = max_length - 2, (np.concatenate(texts), np.cumsum([0, *map(len, texts)]))

    def expected(way, inner):
        if way == "chunks":
            starts = range(0, max(len(inner), 1), room)[:MOST_CHUNKS]
            return [token for start in starts for token in (1, *inner[start : start + room], 2)]
        head = room if way == "start" or len(inner) <= room else max_length // 2 - 1
        return [1, *inner[:head], *inner[len(inner) - (room - head) :][: room - head], 2]

    for way in ("start", "start_and_end", "chunks"):
        ids, lengths = TokenArrays(*arrays, long_texts=way).take(np.arange(40)[::-1], max_length)
        found = [each.tolist() for each in np.split(ids, lengths.cumsum()[:-1])]
        assert found == [expected(way, text[1:-1]) for text in texts[::-1]]


@pytest.mark.slow
def test_a_search_finds_the_way_that_reads_what_matters(encoder_of, in_process, tmp_path):
    """The words that tell lie beyond what the encoder itself could take."""
    rows = [(" ".join(FILLER * 22) + f" {text}", label) for text, label in sample_rows(200)]
    job = [
        f"data.train={write_rows(tmp_path / 'long.csv', rows)}",
        f"model.encoder={encoder_of('bert')}",
        "train.max_length=24",
        "train.lr=3e-3",
    ]
    assert any("train.long_texts" in note for note in msdf.check(*job)["data"]["notes"])
    job += ["model.arch=cls", "model.linear_probe=true", "train.epochs=3", "search.prune=false", "search.average=0"]
    space = "search.space={train.long_texts: [start, start_and_end, chunks]}"
    summary = msdf.tune(*job, space, "search.refit=false", "data.validation_share=0.2", out=tmp_path / "out")
    scores = {line["params"]["train.long_texts"]: line["validation"]["accuracy"] for line in summary["history"]}
    assert scores["start"] < 0.5 and scores["start_and_end"] > 0.6 and scores["chunks"] > scores["start"]


def test_a_text_in_chunks_gets_the_mean_of_their_logits(quick, in_process, tmp_path):
    msdf.train(*quick, "train.epochs=1", "train.max_length=6", "train.long_texts=chunks", out=tmp_path)
    whole, *parts = np.log(msdf.load(tmp_path).predict_proba(["the old saw and rain", "the old saw and", "rain"]))
    np.testing.assert_allclose(np.diff(whole), np.diff((6 * parts[0] + 3 * parts[1]) / 9), atol=1e-4)
