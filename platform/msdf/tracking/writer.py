"""One connection to MLflow. It learns what the store holds when it opens, so every write is safe to repeat."""

import json
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msdf.config.base import Settings
from msdf.search.plan import Plan
from msdf.search.view import Trial
from msdf.tracking import entries
from msdf.tracking.connection import artifacts_at, open_experiment
from msdf.tracking.model import log_model, model_tag
from msdf.tracking.ownership import Owner
from msdf.tracking.sqlite import artifacts_beside
from msdf.tracking.store import OWN_STORE, import_mlflow, own_uri

mlflow = import_mlflow()
_LONGEST_VALUE = 5000


@dataclass
class _Run:
    id: str
    state: str | None = None
    last_step: int | None = -1  # None until it is looked up
    described: bool = False
    mirrored: Trial | None = None


class Writer:
    def __init__(self, client: Any, plan: Plan, owner: Owner, trials: list[Trial]) -> None:
        self.client, self.uri, self.plan = client, client.tracking_uri, plan
        self.tags = entries.provenance(plan) | {"msdf.study": owner.study_id}
        experiment = open_experiment(client, plan.job.tracking.experiment)
        self.experiment_id = experiment.experiment_id
        found = self._search(f"tags.`msdf.study` = '{owner.study_id}'")
        started = {trial.number: _start_time(trial) for trial in trials}
        inside = (own_uri(owner.out), artifacts_beside(owner.out / OWN_STORE))
        parent = self._parent(owner, found, started, (self.uri, experiment.artifact_location) == inside)
        self.parent_id, self.parent_tags = parent.info.run_id, dict(parent.data.tags)
        self.parent_location = parent.info.artifact_uri
        self._log(
            self.parent_id,
            params={} if parent.data.params else entries.study_params(plan),
            tags=entries.encoder_revision(plan, plan.searcher.first.settings())
            | owner.tags
            | {"msdf.state": "running"},
        )
        self.runs: dict[int, _Run] = {}
        for number, run in _children(parent, found):
            if started.get(number) != run.info.start_time:  # newer than the backup from which the study came
                if self.parent_tags.pop(model_tag(number), None):
                    self.client.delete_tag(self.parent_id, model_tag(number))
                self.client.delete_run(run.info.run_id)
            elif number in self.runs:  # a request that arrived twice
                self.client.delete_run(run.info.run_id)
            else:
                self.runs[number] = _Run(run.info.run_id, _settled_state(run), None, bool(run.data.params))
        self.client.update_run(self.parent_id, "RUNNING")

    def _parent(self, owner: Owner, found: list[Any], started: dict[int, int], is_private: bool) -> Any:
        """The one that this folder goes on with, or a new one. A private store was copied with the folder."""

        def is_ours(parent: Any) -> bool:
            ahead = any(started.get(number) != run.info.start_time for number, run in _children(parent, found))
            return is_private or owner.may_continue(parent, ahead)

        parents = [run for run in reversed(found) if "msdf.trial" not in run.data.tags]
        unused = [run for run in parents if owner.wrote(run) and not run.data.params]  # their replies were lost
        parent = next(filter(is_ours, owner.candidates(parents) + unused), None)
        for run in unused:
            if run is not parent:
                self.client.delete_run(run.info.run_id)
        parent = parent or self.client.create_run(self.experiment_id, None, self.tags | owner.tags, self.plan.out.name)
        owner.last_parent = parent.info.run_id
        return parent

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
        if files:
            with tempfile.TemporaryDirectory() as scratch:
                (copy := Path(scratch, "summary.json")).write_text(json.dumps(summary, indent=2))
                for path in (*files, copy):
                    artifacts_at(self.client, self.parent_location).log_artifact(str(path))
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


def _children(parent: Any, runs: list[Any]) -> list[tuple[int, Any]]:
    return [
        (int(run.data.tags["msdf.trial"]), run)
        for run in runs
        if "msdf.trial" in run.data.tags and run.data.tags.get("mlflow.parentRunId") == parent.info.run_id
    ]


def _start_time(trial: Trial) -> int:
    return int(1000 * trial.started)


def _settled_state(run: Any) -> str | None:
    """A run's state, unless the write that set it was cut short."""
    state = run.data.tags.get("msdf.state")
    return state if entries.STATUS.get(state) == run.info.status else None
