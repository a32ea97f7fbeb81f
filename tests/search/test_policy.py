"""A quick form of benchmarks/search/replay.py."""

from pathlib import Path

import numpy as np
import pytest

from benchmarks.search import replay
from msdf.search.searcher import Policy


@pytest.mark.parametrize(("data", "slack"), [("ag_news", 0.002), ("sms_spam", 0.002), ("banking77", 0.005)])
@pytest.mark.slow
def test_the_default_finds_as_good_a_winner_as_the_peers_for_less(data, slack):
    table = replay.Table(Path(replay.__file__).with_name("recorded") / f"{data}.jsonl")
    (our_score, our_cost), (their_score, their_cost) = (
        np.mean([replay.replay(table, player, seed) for seed in range(10)], 0)
        for player in (replay.from_policy(Policy()), replay.PEERS["tuned peer"])
    )
    assert our_score > their_score - slack
    assert our_cost < 0.8 * their_cost
