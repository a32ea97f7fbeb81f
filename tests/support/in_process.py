"""Runs a study's trials in this process, in Tune's place. The record, training, MLflow and the report are real."""

from contextlib import contextmanager
from types import SimpleNamespace

import torch

from msdf.runtime.worker import Worker
from msdf.search.folder import Checkpoints
from msdf.training.distributed import DistributedContext

_pending = {}


def _reach(number, moment):
    _pending.pop((number, moment), lambda: None)()


def _run_trial(spec, worker, controller):
    number, checkpoints = spec["number"], Checkpoints(controller.folder.out)

    def fetch(what):
        _reach(number, what)
        return getattr(worker, what)()

    try:
        _reach(number, "started")
    except RuntimeError as error:
        return controller.fail(number, str(error))
    worker.start(spec, checkpoints.latest(number))
    while number in controller.live:
        try:
            result = worker.advance()
        except Exception as error:
            return controller.fail(number, f"{type(error).__name__}: {error}")
        if result is None:
            checkpoints.save(number, *worker.checkpoint())
            continue
        _reach(number, "point")
        if result.get("done"):
            _reach(number, "finished")
        stops = controller.is_late(result) or controller.should_prune(number, result)
        controller.report(number, result, fetch)
        if stops:
            controller.prune(number)


@contextmanager
def starting(plan, controller, options, stop):
    inputs = {name: view.inputs() for name, view in plan.tokenized.encoders.items()}
    worker = Worker(inputs, DistributedContext(torch.device("cpu")), lambda share_done: None)

    def run():
        while not stop.is_set() and (spec := controller.next_trial()):
            _run_trial(spec, worker, controller)

    yield SimpleNamespace(run=run, size="this process", groups=[])


@contextmanager
def at(number, moment, action):
    """Calls `action` once, just before the trial has started, gives a point, has finished or gives its weights."""
    _pending[number, moment] = action
    try:
        yield
        assert (number, moment) not in _pending, f"trial {number} never reached {moment}"
    finally:
        _pending.pop((number, moment), None)


def interrupt():
    raise KeyboardInterrupt
