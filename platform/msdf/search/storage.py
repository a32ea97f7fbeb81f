"""The truth about a study's trials: an Optuna study in SQLite. Only the driver writes it."""

import time
import warnings
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import optuna
from optuna.trial import TrialState

from msdf.config.base import Settings
from msdf.search.view import State, Trial
from msdf.tasks.task import find_metric

STUDY_NAME = "msdf"
_ATTRIBUTE = "msdf"
_TOLD = {"complete": TrialState.COMPLETE, "pruned": TrialState.PRUNED, "failed": TrialState.FAIL}


def _storage(path: Path) -> optuna.storages.RDBStorage:
    from sqlalchemy import URL

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    url = URL.create("sqlite", database=str(path)).render_as_string()
    return optuna.storages.RDBStorage(url, engine_kwargs={"connect_args": {"timeout": 60}})


def _decode(study: optuna.Study) -> dict[int, Trial]:
    stored = (trial.user_attrs.get(_ATTRIBUTE) for trial in study.get_trials(deepcopy=False))
    return {fields["number"]: Trial(**fields) for fields in stored if fields}


def read_trials(path: Path) -> list[Trial]:
    """The trials so far. Safe beside a running driver."""
    if not path.exists():
        return []
    return list(_decode(optuna.load_study(study_name=STUDY_NAME, storage=_storage(path))).values())


class Storage:
    def __init__(self, path: Path | None, metric: str) -> None:
        """With no path the record is in memory, for replays."""
        self.metric = metric
        self.study = optuna.create_study(
            storage=_storage(path) if path else None,
            study_name=STUDY_NAME,
            direction="maximize" if find_metric(metric).mode == "max" else "minimize",
            load_if_exists=True,
        )
        self._trials = _decode(self.study)
        self._handles: dict[int, optuna.Trial] = {}
        # A driver that was killed may have left a trial asked for but not described, or finished but not told.
        for frozen in self.study.get_trials(deepcopy=False, states=[TrialState.RUNNING]):
            self._handles[frozen.number] = optuna.Trial(self.study, frozen._trial_id)
            if frozen.number in self._trials and self._trials[frozen.number].state != "running":
                self._tell(self._trials[frozen.number])

    @property
    def trials(self) -> list[Trial]:
        """A snapshot that other threads may keep: a trial that changes is a new object."""
        return list(self._trials.values())

    def __getitem__(self, number: int) -> Trial:
        return self._trials[number]

    def ask(self, params: Settings | None = None) -> optuna.Trial:
        """A new trial to describe, which will take `params` if they are given."""
        for number, handle in self._handles.items():
            if number not in self._trials:
                return handle
        if params and not self.study.get_trials(deepcopy=False, states=[TrialState.WAITING]):
            self.study.enqueue_trial(params)
        handle = self.study.ask()
        self._handles[handle.number] = handle
        return handle

    def describe(self, number: int, **fields: Any) -> Trial:
        return self._store(Trial(number, "running", started=time.time(), **fields))

    def add_point(self, number: int, point: dict[str, Any], seconds: float) -> None:
        """It replaces what an earlier attempt recorded from that step on."""
        trial = self[number]
        curve = [*(kept for kept in trial.curve if kept["step"] < point["step"]), point | {"time": time.time()}]
        earlier = trial.earlier_seconds if len(curve) > 1 else 0.0  # an extension that starts afresh continues nothing
        self._store(replace(trial, curve=curve, seconds=trial.seconds + seconds, earlier_seconds=earlier))

    def should_prune(self, number: int, rung: int, score: float) -> bool:
        with warnings.catch_warnings(action="ignore"):  # that an earlier attempt has reported this rung
            self._handles[number].report(score, rung)
        return self._handles[number].should_prune()

    def finish(self, number: int, state: State, **fields: Any) -> Trial:
        trial = self._store(replace(self[number], state=state, **fields))
        self._tell(trial)
        return trial

    def _store(self, trial: Trial) -> Trial:
        self._handles[trial.number].set_user_attr(_ATTRIBUTE, asdict(trial))
        self._trials[trial.number] = trial
        return trial

    def _tell(self, trial: Trial) -> None:
        value = trial.validation[self.metric] if trial.validation else None
        self.study.tell(self._handles.pop(trial.number), value, _TOLD[trial.state])
