"""One connection to MLflow. It learns what the store holds when it opens, so every write is safe to repeat."""

import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msdf.config.base import Settings
from msdf.environment import variables
from msdf.errors import UserError
from msdf.files import replacing
from msdf.study.plan import Plan
from msdf.study.view import Trial
from msdf.tracking import entries
from msdf.tracking.model import log_model
from msdf.tracking.store import import_mlflow, own_uri

mlflow = import_mlflow()
_LONGEST_VALUE = 5000
_CREATING = threading.Lock()  # Alembic's state is global


@dataclass
class _Run:
    id: str
    state: str | None = None
    last_step: int | None = -1  # None until it is looked up
    described: bool = False
    mirrored: Trial | None = None


class Writer:
    def __init__(self, client: Any, plan: Plan, study_id: str, trials: list[Trial]) -> None:
        self.client, self.uri, self.plan = client, client.tracking_uri, plan
        self.tags = entries.provenance(plan) | {"msdf.study": study_id}
        self.experiment_id = self._experiment()
        found = self._search(f"tags.`msdf.study` = '{study_id}'")
        self.runs: dict[int, _Run] = {}
        started = {trial.number: _start_time(trial) for trial in trials}
        for run in (run for run in found if "msdf.trial" in run.data.tags):
            number = int(run.data.tags["msdf.trial"])
            if number not in self.runs and started.get(number) == run.info.start_time:
                self.runs[number] = _Run(run.info.run_id, _settled_state(run), None, bool(run.data.params))
            else:  # a request that arrived twice, or a trial that is newer than the backup from which the study came
                self.client.delete_run(run.info.run_id)
        parent, *repeats = [run for run in reversed(found) if "msdf.trial" not in run.data.tags] or [None]
        for run in filter(None, repeats):
            self.client.delete_run(run.info.run_id)
        parent = parent or self.client.create_run(self.experiment_id, tags=self.tags, run_name=plan.out.name)
        self.parent_id, self.parent_tags = parent.info.run_id, parent.data.tags
        self._log(
            self.parent_id,
            params={} if parent.data.params else entries.study_params(plan),
            tags=entries.encoder_revision(plan, plan.proposer.first.settings()) | {"msdf.state": "running"},
        )
        self.client.update_run(self.parent_id, "RUNNING")

    def _experiment(self) -> str:
        name = self.plan.job.tracking.experiment
        if found := self.client.get_experiment_by_name(name):
            if found.lifecycle_stage != "active":
                raise UserError(f"the experiment '{name}' is deleted; restore it, or set tracking.experiment")
            return found.experiment_id
        beside = (self.plan.out.resolve() / "mlartifacts").as_uri() if self.uri == own_uri(self.plan.out) else None
        # Without this tag the interface opens on its pages for generative models.
        return self.client.create_experiment(name, beside, {"mlflow.experimentKind": "custom_model_development"})

    def _search(self, condition: str) -> list[Any]:
        runs, token = [], None
        while True:
            page = self.client.search_runs([self.experiment_id], condition, page_token=token)
            runs += page
            if not (token := page.token):
                return runs

    def mirror(self, trial: Trial, interrupted: bool) -> None:
        state = "stopped" if interrupted and trial.state == "running" else trial.state
        run = self.runs.get(trial.number) or self._create(trial)
        if run.state == state and (state != "running" or run.mirrored is trial):
            return
        if run.last_step is None:
            history = self.client.get_metric_history(run.id, "curve.train_loss")
            run.last_step = max((point.step for point in history), default=-1)
        points = entries.curve_points(trial, self.plan.job.search.metric, run.last_step)
        self._log(
            run.id,
            points + (entries.final_points(trial) if trial.state != "running" else []),
            {} if run.described else {key: value for key, value in trial.settings.items() if value is not None},
            {"msdf.state": state} | ({"msdf.error": trial.error} if trial.error else {}),
        )
        if state != "running":
            ended = int(1000 * (trial.started + trial.seconds))
            self.client.set_terminated(run.id, entries.STATUS[state], ended)
        elif run.state != state:
            self.client.update_run(run.id, "RUNNING")
        run.state, run.described, run.mirrored = state, True, trial
        run.last_step = max([run.last_step, *(step for *_, step in points)])

    def _create(self, trial: Trial) -> _Run:
        tags = self.tags | entries.encoder_revision(self.plan, trial.settings)
        tags |= {"mlflow.parentRunId": self.parent_id, "msdf.trial": str(trial.number)}
        tags |= {} if trial.variant is None else {"msdf.variant": trial.variant}
        created = self.client.create_run(self.experiment_id, _start_time(trial), tags, entries.run_name(trial))
        self.runs[trial.number] = _Run(created.info.run_id)
        return self.runs[trial.number]

    def conclude(self, summary: dict[str, Any], files: list[Path]) -> dict[str, str]:
        """Close the parent run. Returns the URIs of the winner's model, if there is one."""
        status, best = summary["status"], summary.get("best")
        tags = {"msdf.state": status} | ({"mlflow.note.content": summary["finding"]} if "finding" in summary else {})
        tags |= {"msdf.best_trial": str(best["trial"])} if best else {}
        self._log(self.parent_id, entries.study_points(summary, time.time()), tags=tags)
        for path in files:
            self.client.log_artifact(self.parent_id, str(path))
        if files:
            self.client.log_dict(self.parent_id, summary, "summary.json")
        uris = log_model(self, best["trial"]) if best and status == "finished" else {}
        self.client.set_terminated(self.parent_id, entries.STATUS[status])
        return uris

    def _log(
        self,
        run_id: str,
        points: list[entries.Point] | None = None,
        params: Settings | None = None,
        tags: dict[str, str] | None = None,
    ) -> None:
        """The client splits a batch that is over the server's limits."""
        entities = mlflow.entities
        self.client.log_batch(
            run_id,
            [entities.Metric(key, value, int(1000 * when), step) for key, value, when, step in points or []],
            [entities.Param(key, str(value)[:_LONGEST_VALUE]) for key, value in (params or {}).items()],
            [entities.RunTag(key, value[:_LONGEST_VALUE]) for key, value in (tags or {}).items()],
        )


def connect(uri: str, out: Path) -> Any:
    if uri != own_uri(out):
        return mlflow.MlflowClient(uri, uri)
    store = out.resolve() / "mlflow.db"
    # A pooled connection would outlive the file, which a later study in this process may replace.
    with _CREATING, variables({"MLFLOW_SQLALCHEMYSTORE_POOLCLASS": "NullPool"}):
        if not store.exists():  # made under another name, as MLflow cannot open one whose creation was cut short
            with replacing(store) as scratch:
                mlflow.MlflowClient(uri.removesuffix(store.name) + scratch.name).search_experiments()
        return mlflow.MlflowClient(uri, uri)


def _start_time(trial: Trial) -> int:
    return int(1000 * trial.started)


def _settled_state(run: Any) -> str | None:
    """A run's state, unless the write that set it was cut short."""
    state = run.data.tags.get("msdf.state")
    return state if entries.STATUS.get(state) == run.info.status else None
