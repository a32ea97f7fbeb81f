"""The user's own metric: a function of the right answers and the model's, as scikit-learn's metrics are."""

from __future__ import annotations

import inspect
import math
import warnings
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from msdf import plugins
from msdf.errors import UserError, first_line

if TYPE_CHECKING:
    import numpy as np

    from msdf.tasks.intervals import Measurement
    from msdf.tasks.task import Mode, Task

OWN_PREFIX = "own_"  # so that its scores never take the place of a built-in one, or of a field beside them
_KEY = "search.metric"


def score_name(metric: str) -> str:
    """The name under which a metric's scores are recorded."""
    return OWN_PREFIX + metric.rpartition(":")[2] if plugins.is_plugin(metric) else metric


@dataclass(frozen=True)
class OwnMetric:
    given: str  # FILE.py:function or module:function
    source: str
    mode: Mode = "max"
    chance: float = math.nan  # its value for shuffled answers, which also stands for one that is not a number
    unit: float = 1.0  # how far that lies from its value for the right answers

    @classmethod
    def fitted(cls, given: str, direction: str | None, task: Task, targets: np.ndarray) -> OwnMetric:
        """Tries the function on right and on shuffled answers, which shows its mistakes, direction and scale."""
        import numpy as np

        untried = cls(given, plugins.source_of(given, _KEY))
        shuffles = (np.random.default_rng(seed).permutation(targets) for seed in range(5))
        right, *wrong = (untried.score(task, targets, task.ideal(each)) for each in (targets, *shuffles))
        if not math.isfinite(lead := right - (chance := float(np.mean(wrong)))):
            raise UserError(f"{_KEY}: '{given}' gives no finite number for the right answers, or for shuffled ones.")
        if not (lead or direction):
            raise UserError(
                f"{_KEY}: '{given}' scores the right answers and shuffled ones alike. "
                "Set search.direction to maximize or minimize."
            )
        rises = direction == "maximize" if direction else lead > 0
        plugins.trust(untried.source)
        return replace(untried, mode="max" if rises else "min", chance=chance, unit=abs(lead) or 1.0)

    @property
    def name(self) -> str:
        return score_name(self.given)

    def may_run(self, trust_code: bool) -> bool:
        return trust_code or plugins.is_trusted(self.source)

    def score(self, task: Task, targets: np.ndarray, predictions: np.ndarray) -> float:
        return self._call(*self._arguments(task, targets, predictions))

    def measure(self, task: Task, targets: np.ndarray, predictions: np.ndarray) -> Measurement:
        import numpy as np

        from msdf.tasks.intervals import bootstrap

        arguments, rows = self._arguments(task, targets, predictions), np.arange(len(targets))
        step = self.unit / (len(targets) + 1)

        def resampled(sample: np.ndarray, _: np.ndarray) -> float:
            try:
                return self._call(*(each[sample] for each in arguments))
            except UserError:  # as many do on a sample that lacks a class
                if sample is rows:
                    raise
                return math.nan

        return bootstrap(resampled, rows, rows, step, step)

    def _arguments(self, task: Task, targets: np.ndarray, predictions: np.ndarray) -> list[np.ndarray]:
        """Copies, as the function may change them."""
        answers = (task.decisions(task.ideal(targets)), task.decisions(predictions), predictions[:, : task.outputs])
        return [each.copy() for each in answers]

    def _call(self, truth: np.ndarray, answers: np.ndarray, probabilities: np.ndarray) -> float:
        function = plugins.import_object(self.given, _KEY, self.source)
        try:
            wants_more = "probabilities" in inspect.signature(function).parameters
            with warnings.catch_warnings(action="ignore"):  # or each resample would repeat them
                value = float(function(truth, answers, **({"probabilities": probabilities} if wants_more else {})))
        except ZeroDivisionError:  # as for a precision, while a model claims nothing
            return self.chance
        except Exception as error:  # the user's code may raise anything
            raise UserError(
                f"{_KEY}: '{self.given}' failed with {type(error).__name__}: {first_line(error).rstrip('.')}. "
                "It must take (y_true, y_pred), or (y_true, y_pred, probabilities), and return one number."
            ) from error
        return value if math.isfinite(value) else self.chance
