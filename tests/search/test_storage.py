import itertools
import shutil

import pytest
import sqlalchemy

from msdf.search.storage import Storage
from tests.support.plans import plan_of


class Killed(BaseException):
    pass


def finish_all(searcher, record):
    for _ in range(searcher.unproposed(record.trials)):
        searcher.propose(record)
    for trial in record.trials:
        if trial.state == "running":
            record.finish(trial.number, "complete", validation={"macro_f1": trial.number / 10})


def test_a_driver_killed_before_any_commit_leaves_a_record_that_goes_on(quick, tmp_path):
    searcher = plan_of("tune", *quick, "search.trials=2", "search.space={train.lr: {low: 0.1, high: 0.2}}").searcher
    Storage(tmp_path / "empty.db", "macro_f1")
    for fatal in itertools.count():
        path, commits = shutil.copy(tmp_path / "empty.db", tmp_path / f"{fatal}.db"), itertools.count()
        record = Storage(path, "macro_f1")

        def kill(connection, fatal=fatal, commits=commits):
            if connection.connection.dbapi_connection.in_transaction and next(commits) == fatal:
                connection.connection.dbapi_connection.rollback()
                raise Killed

        sqlalchemy.event.listen(record.study._storage._backend.engine, "commit", kill)
        try:
            finish_all(searcher, record)
            break
        except Killed:
            finish_all(searcher, record := Storage(path, "macro_f1"))
        told = [(trial.state.name, trial.value, trial.params) for trial in record.study.trials]
        assert told == [("COMPLETE", number / 10, record[number].params) for number in range(2)]
    assert fatal > 10


@pytest.mark.parametrize(("steps", "whole"), [([30], 101), ([10, 20, 30], 3)], ids=["taken up", "afresh"])
def test_an_extension_counts_each_steps_seconds_once(steps, whole):
    storage = Storage(None, "accuracy")
    past = {"continues": 0, "curve": [{"step": 10}, {"step": 20}], "earlier_seconds": 100}
    storage.describe(storage.ask().number, params={}, settings={}, **past)
    for step in steps:
        storage.add_point(0, {"step": step}, seconds=1)
    assert storage[0].whole_seconds == whole
