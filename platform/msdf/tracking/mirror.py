"""Copies a study's record to MLflow in the background. An outage delays the copy and nothing else.

`Mirror` is the thread, which reconnects after any error. `_Writer` is one connection. It first reads what the store
already holds, so every write is safe to repeat.
"""

import json
import logging
import math
import platform
import tempfile
import threading
import time
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import msdf
from msdf.config.base import Settings
from msdf.config.schema import ModelConfig
from msdf.config.secrets import public, public_uri, redact
from msdf.errors import first_line
from msdf.files import write_json
from msdf.search.folder import StudyFolder
from msdf.search.plan import Plan
from msdf.search.storage import Storage
from msdf.search.view import Trial
from msdf.tracking.model import log_model, model_tag
from msdf.tracking.owner import Owner
from msdf.tracking.store import (
    OWN_STORE,
    artifacts_at,
    artifacts_beside,
    connect,
    import_mlflow,
    open_experiment,
    own_uri,
    registry_uri,
    tracking_uri,
)
from msdf.tracking.views import VARIANT_PARAM, WINNER_TAG, common_metric, trials_view, view_tag

log = logging.getLogger(__name__)

_INTERVAL_S, _RETRY_S = 2.0, 5.0
_LAST_TRIES = 3
# How long the end of a study waits for MLflow to take one more write.
_PATIENCE_S, _CONNECTING_S, _HURRY_S = 600.0, 60.0, 5.0

_LONGEST_VALUE = 5000

_NAME = "msdf.study_name"

_STATUS = {
    "running": "RUNNING",
    "complete": "FINISHED",
    "finished": "FINISHED",
    "pruned": "KILLED",
    "stopped": "KILLED",
    "failed": "FAILED",
}
_LIBRARIES = ("torch", "transformers", "tokenizers", "ray", "optuna", "mlflow", "numpy")

_Point = tuple[str, float, float, int]  # key, value, Unix time, step


class Mirror:
    def __init__(self, plan: Plan, folder: StudyFolder, record: Storage) -> None:
        self.plan, self.record, self.owner = plan, record, Owner.of(folder, plan.job.recovery.storage)
        self.folder = folder
        self._listed: dict[str, Any] | None = None
        self.uri = tracking_uri(plan.job.tracking.uri, folder.out)
        self.registry = registry_uri() if plan.job.tracking.register_as else None
        self._known: dict[str, Any] = {"experiment_id": None, "parent_run_id": None, "error": "not reached yet"}
        self._writer: _Writer | None = None
        self._ending: tuple[dict[str, Any], list[Path]] | None = None
        self._wake = threading.Event()
        self._given_up = False  # stops the thread's writes, as the next run may have begun
        self._progressed = time.monotonic()
        self._thread = threading.Thread(target=self._keep_up, name="msdf-mirror", daemon=True)

    def start(self) -> None:
        import_mlflow()  # in this thread: two threads that import at once can see half a module
        self._thread.start()

    def identifiers(self) -> dict[str, Any]:
        """The `mlflow` part of summary.json. Its `error` says why the copy is behind, if it is."""
        registry = {"registry_uri": public_uri(self.registry)} if self.registry else {}
        return {"tracking_uri": public_uri(self.uri), **registry, **self._known}

    def finish(self, summary: dict[str, Any], files: list[Path], hurry: threading.Event, at_once: bool = False) -> None:
        self._ending, self._progressed = (summary, files), time.monotonic()
        self._wake.set()
        # Giving up on a store inside the folder would leave the thread writing there.
        hurried_s = _CONNECTING_S if self.uri == own_uri(self.folder.out) and not at_once else _HURRY_S
        while self._thread.is_alive():
            limit = hurried_s if hurry.is_set() else _PATIENCE_S if self._writer else _CONNECTING_S
            if time.monotonic() - self._progressed > limit:
                self._known["error"], self._given_up = self._known["error"] or "it stopped answering", True
                return
            self._thread.join(0.1)

    def _keep_up(self) -> None:
        last_tries = _LAST_TRIES
        while last_tries and not self._given_up:
            ending = self._ending
            try:
                self._copy(ending)
                self._known["error"] = None
                if ending:
                    return
            except Exception as error:
                # A new connection finds out which writes arrived.
                self._writer, self._known["error"] = None, redact(first_line(error), self.uri)[:300]
                log.warning("MLflow is behind: %s", self._known["error"])
                last_tries -= bool(ending)
            self._wake.wait(_INTERVAL_S if self._writer else _RETRY_S)

    def _copy(self, ending: tuple[dict[str, Any], list[Path]] | None) -> None:
        if (writer := self._writer) is None:
            client = connect(self.uri, self.registry)
            if self._given_up:
                return
            writer = self._writer = _Writer(client, self.plan, self.owner, self.record.trials)
        self._known |= {"experiment_id": writer.experiment_id, "parent_run_id": writer.parent_id}
        for trial in (trials := self.record.trials):
            if self._given_up:
                return
            writer.mirror(trial, interrupted=ending is not None)
            self._progressed = time.monotonic()
        writer.mark(self.plan.searcher.winner(trials))
        if (listed := writer.listing()) != self._listed:
            with self.folder.still_held() as is_held:
                if not is_held:
                    return
                write_json(self.folder.mlflow_runs, listed)
            self._listed = listed
        if ending:
            self._known |= writer.conclude(*ending)


@dataclass
class _Run:
    id: str
    state: str | None = None
    last_step: int | None = -1  # None until it is looked up
    described: bool = False
    mirrored: Trial | None = None
    achieved: float | None = None  # its value of the common metric
    is_marked: bool = False


class _Writer:
    def __init__(self, client: Any, plan: Plan, owner: Owner, trials: list[Trial]) -> None:
        self.client, self.plan = client, plan
        self.common = common_metric(plan.job.metric)
        self.tags = _provenance(plan) | {"msdf.study": owner.study_id, _NAME: owner.out.name}
        experiment = open_experiment(client, plan.job.tracking.experiment)
        self.experiment_id = experiment.experiment_id
        found = self._search(f"tags.`msdf.study` = '{owner.study_id}'")
        started = {trial.number: _start_time(trial) for trial in trials}
        in_folder = (own_uri(owner.out), artifacts_beside(owner.out / OWN_STORE))
        parent = self._parent(owner, found, started, (client.tracking_uri, experiment.artifact_location) == in_folder)
        self.parent_id, self.parent_location = parent.info.run_id, parent.info.artifact_uri
        self._log(
            self.parent_id,
            params={} if parent.data.params else _study_params(plan),
            tags=_encoder_revision(plan, plan.searcher.first.settings()) | owner.tags | {"msdf.state": "running"},
        )
        self.runs: dict[int, _Run] = {}
        for number, run in _children(parent, found):
            if started.get(number) != run.info.start_time:  # the study was restored from a backup older than this run
                for tag in [tag for tag in parent.data.tags if tag.startswith(model_tag(""))]:
                    if str(number) in tag.removeprefix(model_tag("")).split("-"):
                        self.client.delete_tag(self.parent_id, tag)
                        del parent.data.tags[tag]
                self.client.delete_run(run.info.run_id)
            elif number in self.runs:  # a request that arrived twice
                self.client.delete_run(run.info.run_id)
            else:
                known = {"achieved": run.data.metrics.get(self.common), "is_marked": WINNER_TAG in run.data.tags}
                self.runs[number] = _Run(run.info.run_id, _settled_state(run), None, bool(run.data.params), **known)
        self.client.update_run(self.parent_id, "RUNNING")
        self.has_view = self._save_view(parent)

    def _save_view(self, parent: Any) -> bool:
        """Whether it could be saved. A shared server may let a user add runs, but not change the experiment."""
        searcher = self.plan.searcher
        keys = [VARIANT_PARAM, "train.seed"] * bool(searcher.variants) + _varied_keys(self.plan)
        view = trials_view(parent, searcher.metric, keys, has_winner=searcher.kind == "tune")
        try:
            self.client.set_experiment_tag(self.experiment_id, view_tag(self.parent_id), view)
        except import_mlflow().MlflowException as error:
            if error.error_code not in ("PERMISSION_DENIED", "INVALID_PARAMETER_VALUE"):
                raise
            return False
        return True

    def listing(self) -> dict[str, Any]:
        """What `msdf ui` needs for its addresses."""
        runs = {number: run.id for number, run in self.runs.items()}
        return {"experiment_id": self.experiment_id, "view": self.parent_id if self.has_view else None, "runs": runs}

    def mark(self, winner: Trial | None) -> None:
        """An ablation has none: its best run is one seed's luck."""
        chosen = winner and self.plan.searcher.kind != "ablate" and self.runs[winner.number]
        for run in sorted(self.runs.values(), key=lambda run: run is chosen):
            if run.is_marked and run is not chosen:
                self.client.delete_tag(run.id, WINNER_TAG)
            elif run is chosen and not run.is_marked:
                self._log(run.id, tags={WINNER_TAG: "true"})
            run.is_marked = run is chosen

    def _parent(self, owner: Owner, found: list[Any], started: dict[int, int], is_private: bool) -> Any:
        """The parent run to continue, or a new one. `is_private` means that the store is inside the study's folder."""

        def is_ours(parent: Any) -> bool:
            ahead = any(started.get(number) != run.info.start_time for number, run in _children(parent, found))
            return is_private or owner.may_continue(parent, ahead)

        parents = [run for run in reversed(found) if "msdf.trial" not in run.data.tags]
        # Created by an earlier connection that never got the server's reply.
        unused = [run for run in parents if owner.wrote(run) and not run.data.params]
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
        if run.described and run.achieved is None:  # a run of 0.1.0
            self._log(run.id, params=_variant_param(trial), tags={_NAME: self.tags[_NAME]})
        # Until it has a score, NaN: one run without the metric would take it out of a comparison of all.
        achieved = math.nan if (score := trial.last_score(self.plan.job.metric)) is None else score
        if repr(achieved) != repr(run.achieved):
            self._log(run.id, [(self.common, achieved, time.time(), 0)])
            run.achieved = achieved
        if run.state == state and (state != "running" or run.mirrored is trial):
            return
        if run.last_step is None:
            history = self.client.get_metric_history(run.id, "curve.train_loss")
            run.last_step = max((point.step for point in history), default=-1)
        points = _curve_points(trial, self.plan.job.metric, run.last_step)
        self._log(
            run.id,
            points + (_final_points(trial) if trial.state != "running" else []),
            {} if run.described else _trial_params(trial),
            {"msdf.state": state} | ({"msdf.error": trial.error} if trial.error else {}),
        )
        if state != "running":
            ended = int(1000 * (trial.started + trial.seconds))
            self.client.set_terminated(run.id, _STATUS[state], ended)
        elif run.state != state:
            self.client.update_run(run.id, "RUNNING")
        run.state, run.described, run.mirrored = state, True, trial
        run.last_step = max([run.last_step, *(step for *_, step in points)])

    def _create(self, trial: Trial) -> _Run:
        tags = self.tags | _encoder_revision(self.plan, trial.settings)
        tags |= {"mlflow.parentRunId": self.parent_id, "msdf.trial": str(trial.number)}
        tags |= {} if trial.variant is None else {"msdf.variant": trial.variant}
        tags |= {"msdf.stage": "tuning" if trial.tuning else "seeds"} if trial.planned else {}
        created = self.client.create_run(self.experiment_id, _start_time(trial), tags, _run_name(trial))
        self.runs[trial.number] = _Run(created.info.run_id)
        return self.runs[trial.number]

    def conclude(self, summary: dict[str, Any], files: list[Path]) -> dict[str, str]:
        """Close the parent run. Returns the URIs of the winner's model, if there is one."""
        status, best = summary["status"], summary.get("best")
        tags = {"msdf.state": status} | ({"mlflow.note.content": summary["finding"]} if "finding" in summary else {})
        tags |= {"msdf.best_trial": str(best["trial"])} if best else {}
        averaged = "-".join(map(str, best["average"]["trials"])) if best and best["average"] else ""
        if best and self.plan.searcher.kind == "tune":
            tags |= {"msdf.averaged_trials": averaged, "msdf.refit": str(best["refit"]).lower()}
        self._log(self.parent_id, _study_points(summary, time.time()), tags=tags)
        if files:
            with tempfile.TemporaryDirectory() as scratch:
                (copy := Path(scratch, "summary.json")).write_text(json.dumps(summary, indent=2))
                for path in (*files, copy):
                    artifacts_at(self.client, self.parent_location).log_artifact(str(path))
        uris = {}
        if best and status == "finished":
            trial, name = best["trial"], self.plan.job.tracking.register_as
            source = (averaged or str(trial)) + "-refit" * best["refit"], self.runs[trial].id, self.plan.out / "model"
            uris = log_model(self.client, self.parent_id, *source, name)
        self.client.set_terminated(self.parent_id, _STATUS[status])
        return uris

    def _log(
        self,
        run_id: str,
        points: list[_Point] | None = None,
        params: Settings | None = None,
        tags: dict[str, str] | None = None,
    ) -> None:
        """The client splits a batch that is over the server's limits."""
        entities = import_mlflow().entities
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
    """A run's state, or None if the write that set it was cut short."""
    state = run.data.tags.get("msdf.state")
    return state if _STATUS.get(state) == run.info.status else None


def _versions() -> dict[str, str]:
    found = {"msdf": msdf.__version__, "python": platform.python_version()}
    for name in _LIBRARIES:
        try:
            found[name] = version(name)
        except PackageNotFoundError:  # mlflow-skinny, for one, goes by another name
            continue
    return found


def _provenance(plan: Plan) -> dict[str, str]:
    tags = {"data.fingerprint": plan.tokenized.corpus.fingerprint, "mlflow.source.name": f"msdf {plan.searcher.kind}"}
    return tags | {f"version.{name}": number for name, number in _versions().items()}


def _encoder_revision(plan: Plan, settings: Settings) -> dict[str, str]:
    source = ModelConfig.model_construct(encoder=settings["model.encoder"], revision=settings["model.revision"]).source
    view = plan.tokenized.encoders.get(source)  # missing if the ablation's plan has dropped this encoder
    return {"encoder.revision": view.encoder.revision} if view else {}


def _varied_keys(plan: Plan) -> list[str]:
    changed = (key for variant in plan.searcher.variants for key in variant.changes)
    tuned = (key for space in plan.searcher.spaces.values() for key in space.dimensions)
    extended = ["train.restarts"] * plan.searcher.extends
    return list(dict.fromkeys([*changed, *tuned, *plan.searcher.outline().get("searched", {}), *extended]))


def _variant_param(trial: Trial) -> Settings:
    """The variant is a param as well as a tag, since a comparison has no axes for tags."""
    return {} if trial.variant is None else {VARIANT_PARAM: trial.variant}


def _trial_params(trial: Trial) -> Settings:
    return _variant_param(trial) | {key: value for key, value in trial.settings.items() if value is not None}


def _study_params(plan: Plan) -> Settings:
    """The settings that hold for the whole study. A param cannot change, so budgets are left out."""
    varied = _varied_keys(plan)
    settings = plan.job.settings("seed", "data") | plan.searcher.first.settings("model", "train")
    kept = {key: value for key, value in public(settings).items() if key not in varied and value is not None}
    return kept | {"search.metric": plan.job.metric}


def _run_name(trial: Trial) -> str:
    if trial.variant is not None:
        return trial.variant_run
    origins = {"repeats": trial.confirms, "extends": trial.continues}
    return f"trial {trial.number}" + "".join(f" ({how} {of})" for how, of in origins.items() if of is not None)


def _curve_points(trial: Trial, metric: str, after_step: int) -> list[_Point]:
    points = []
    for point in trial.curve:
        values = {"train_loss": point["train_loss"], **point.get("signals", {})}
        if "probe" in point:
            values[f"probe_{metric}"] = point["probe"]
        if scores := point.get("validation"):
            values |= {f"validation_{name}": scores[name] for name in (metric, "accuracy", "loss") if name in scores}
        if point["step"] > after_step:
            points += [(f"curve.{name}", value, point["time"], point["step"]) for name, value in values.items()]
    return points


def _scores(prefix: str, scores: dict[str, float] | None) -> dict[str, float]:
    return {f"{prefix}.{name}": value for name, value in (scores or {}).items()}


def _final_points(trial: Trial) -> list[_Point]:
    costs = {"duration_s": trial.seconds, "best_epoch": trial.best_epoch, "inference_ms": trial.inference_ms}
    values = _scores("validation", trial.validation) | {key: value for key, value in costs.items() if value is not None}
    return [(key, value, trial.started + trial.seconds, 0) for key, value in values.items()]


def _study_points(summary: dict[str, Any], now: float) -> list[_Point]:
    best = summary.get("best") or {}
    values = _scores("best.validation", best.get("validation")) | _scores("best.test", best.get("test"))
    return [(key, value, now, 0) for key, value in (values | _scores("trials", summary.get("trials"))).items()]
