"""Runs a study's trials in this process. Everything but Ray is real: the record, training, MLflow and the report."""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import torch

from msdf.search.controller import Controller
from msdf.training.distributed import DistributedContext
from msdf.training.trial import TrialRun


class _DriverFailed(BaseException):
    """Carries the driver's own error past the trial's handlers, as if they were in another process."""


class Reporter:
    def __init__(self, controller, number):
        self.controller, self.number = controller, number

    def tell(self, message, parcel=None):
        try:
            return self.controller.hear(self.number, message, lambda: parcel)
        except Exception as error:
            raise _DriverFailed(error) from None

    def heartbeat(self, share_done):
        pass


@contextmanager
def starting(plan, controller, stop):
    inputs = {name: view.inputs() for name, view in plan.tokenized.encoders.items()}

    def run():
        while not stop.is_set() and (order := controller.next_order()):
            reporter = Reporter(controller, order.number)
            try:
                TrialRun(order, inputs[order.job.model.source], DistributedContext(torch.device("cpu")), reporter).run()
            except _DriverFailed as failure:
                raise failure.args[0] from failure.args[0].__cause__
            except Exception as error:
                reporter.tell({"kind": "failed", "error": f"{type(error).__name__}: {error}"})

    yield SimpleNamespace(run=run, fleet=SimpleNamespace(slot="this process", status={}))


@contextmanager
def at(number, kind, action):
    """Calls `action` once, just before the driver hears that kind of message from that trial."""
    hear, pending = Controller.hear, [action]

    def hooked(controller, trial, message, parcel):
        if (trial, message["kind"]) == (number, kind) and pending:
            pending.pop()()
        return hear(controller, trial, message, parcel)

    with mock.patch.object(Controller, "hear", hooked):
        yield
    assert not pending, f"trial {number} never said {kind}"


def interrupt():
    raise KeyboardInterrupt
