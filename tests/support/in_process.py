"""Runs a study's trials in this process. Everything but Ray is real: the record, training, MLflow and the report."""

from contextlib import contextmanager
from types import SimpleNamespace

import torch

from msdf.training.team import Team
from msdf.training.trial import TrialRun


class Reporter:
    def __init__(self, conductor, number):
        self.conductor, self.number = conductor, number

    def tell(self, message, parcel=None):
        return self.conductor.hear(self.number, message, lambda: parcel)

    def heartbeat(self, share_done):
        pass


@contextmanager
def starting(plan, conductor, stop):
    inputs = {name: view.inputs() for name, view in plan.materials.encoders.items()}

    def run():
        while not stop.is_set() and (order := conductor.next_order()):
            reporter = Reporter(conductor, order.number)
            try:
                TrialRun(order, inputs[order.job.model.source], Team(torch.device("cpu")), reporter).run()
            except Exception as error:
                reporter.tell({"kind": "failed", "error": f"{type(error).__name__}: {error}"})

    yield SimpleNamespace(run=run, fleet=SimpleNamespace(slot="this process", status={}))
