"""Plans, and their trials played out with made-up scores, for tests of what is proposed."""

import time

from msdf import api
from msdf.search.storage import Storage


def plan_of(command, *overrides, job=None, **sections):
    return api._plan(command, api._request(job, overrides, sections))


def play(plan, score=lambda trial: 0.5, record=None):
    """The record once every trial is done. A score that is a text fails its trial with that error."""
    searcher = plan.searcher
    record = record or Storage(None, searcher.metric)
    while searcher.unproposed(record.trials):
        if (trial := searcher.propose(record)).state != "running":
            continue
        if isinstance(value := score(trial), str):
            record.finish(trial.number, "failed", error=value, started=time.time())
        else:
            record.finish(trial.number, "complete", validation={searcher.metric: value})
    return record
