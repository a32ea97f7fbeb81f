"""Runs a study's trials with Ray Tune: its searcher, its default scheduler, and the callback that keeps the record."""

import contextlib
import logging
import os
import pickle
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import ray
from ray import tune
from ray.tune import schedulers
from ray.tune.experiment import Trial
from ray.tune.search import Searcher

from msdf.config.schema import USUAL_TRIALS
from msdf.environment import variables
from msdf.errors import Crowded, TrialFailed, UserError, WorkerLost, first_line
from msdf.runtime import pool, ray_private
from msdf.runtime.nodes import Cluster, this_machine, training_nodes
from msdf.runtime.session import connected, is_embedded
from msdf.runtime.sizing import size_for
from msdf.runtime.trainable import Trainable, call
from msdf.search.controller import Controller
from msdf.search.plan import Plan

log = logging.getLogger(__name__)

_TUNE_SETTINGS = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",  # the runner stops a study
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000000",  # a study resumes from its record, not from Tune's snapshots
    "TUNE_WARN_INSUFFICENT_RESOURCE_THRESHOLD_S": "1000000000",
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
}
_UNUSABLE = {
    schedulers.PopulationBasedTraining: "changes a running trial's settings",
    schedulers.PopulationBasedTrainingReplay: "changes a running trial's settings",
    schedulers.ResourceChangingScheduler: "changes a trial's resources, and every worker group has one size",
    schedulers.HyperBandForBOHB: "needs its own searcher, and msdf's is Optuna",
}
_UPDATE_S, _GRACE_S = 0.25, 20
_SAVING_S = 20  # Kubernetes and Slurm kill 30 seconds after their SIGTERM


@dataclass(frozen=True)
class TuneOptions:
    """The caller's own parts of Ray Tune."""

    scheduler: Any = None
    callbacks: Sequence[Any] = ()


def check(plan: Plan, options: TuneOptions) -> None:
    """Every mistake that can be told before Ray starts. A cluster's resources are checked on joining it."""
    if is_embedded(plan.job.resources.address):
        size_for(plan, this_machine())
    if not (isinstance(options.callbacks, Sequence) and all(isinstance(c, tune.Callback) for c in options.callbacks)):
        raise UserError("callbacks must be a list of ray.tune.Callback objects.")
    if (scheduler := options.scheduler) is None:
        return
    if not isinstance(scheduler, schedulers.TrialScheduler):
        raise UserError("scheduler must be one of Ray Tune's schedulers, as an object, such as ASHAScheduler().")
    name, train = type(scheduler).__name__, plan.searcher.first.train
    for kind, reason in _UNUSABLE.items():
        if isinstance(scheduler, kind):
            raise UserError(f"scheduler: {name} cannot work here, as it {reason}.")
    if scheduler.metric and scheduler.metric not in [*plan.tokenized.corpus.task.metric_names, "train_loss"]:
        raise UserError(f"scheduler: no result has the metric '{scheduler.metric}'. Leave metric and mode to msdf.")
    folds = plan.job.data.folds
    iterations = folds or train.cycle_ends[-1] * train.evals_per_epoch
    if (most := ray_private.most_iterations(scheduler)) < iterations and (folds or not train.patience):
        raise UserError(
            f"scheduler: {name}'s max_t={most} would stop every trial before its end. A trial has {iterations} "
            f"iterations, one for each {'fold' if folds else 'evaluation'}: raise max_t, or shorten the trials."
        )


@contextlib.contextmanager
def starting(plan: Plan, controller: Controller, options: TuneOptions, stop: threading.Event) -> Iterator["Tuning"]:
    """Worker groups start in the background, so the caller can do other work before it calls `run`."""
    resources = plan.job.resources
    machine = this_machine() if is_embedded(resources.address) else None
    with (
        tempfile.TemporaryDirectory(prefix="msdf-", ignore_cleanup_errors=True) as scratch,
        connected(resources.address) as check_ray,
    ):
        cluster = Cluster.embedded(machine) if machine else Cluster.joined()
        size = size_for(plan, cluster.largest(cluster.present()))
        controller.resources = {"resources.workers_per_trial": size.workers, "resources.cpus_per_worker": size.cpus}
        if machine and not size.gpus:
            controller.groups = size.count_on(machine)
        worker = {
            "head_sources": plan.head_sources,
            "pretend_gpus": os.environ.get("MSDF_PRETEND_GPUS") == "1",
            "rendezvous": f"file://{scratch}/rendezvous" if machine and size.workers > 1 else None,
        }
        config = pool.PoolConfig(size, cluster, worker, scratch, plan.job.recovery.stall_minutes)
        trials = USUAL_TRIALS if plan.searcher.by_time else plan.searcher.budget
        most = trials if resources.concurrent_trials == "auto" else resources.concurrent_trials
        tuning = Tuning(controller, options, config, most, stop, check_ray)
        try:
            yield tuning
        finally:
            if not machine:  # a private Ray ends whole
                with contextlib.suppress(ray.exceptions.RayError):
                    ray.get(tuning.pool.close.remote(_GRACE_S), timeout=2 * _GRACE_S)
                ray.kill(tuning.pool)


class Tuning:
    """What Tune's searcher, scheduler, stopper and callback share. All of them run in Tune's one thread."""

    def __init__(
        self,
        controller: Controller,
        options: TuneOptions,
        config: pool.PoolConfig,
        most: int,
        stop: threading.Event,
        check_ray: Callable[[], None],
    ) -> None:
        self.controller, self.options, self.config, self.most = controller, options, config, most
        self.stop, self.check_ray, self.size = stop, check_ray, config.size
        self.groups: list[dict[str, Any]] = []
        self.trials: dict[int, Trial] = {}  # those that have started and not ended, by their number in the record
        self.error: Exception | None = None
        self.callers_scheduler = False
        self._saving_since: float | None = None
        self.pool_name, self.node = f"msdf-{uuid.uuid4().hex}", config.cluster.drivers_node()
        actor: Any = ray.remote(num_cpus=0, resources=self.node, max_restarts=-1)(pool.WorkerPool)
        options_ = {"name": self.pool_name, "max_concurrency": 10_000, "runtime_env": {"env_vars": pool.SETTINGS}}
        self.pool = actor.options(**options_).remote(config)
        self.inputs = {name: ray.put(view.inputs()) for name, view in controller.searcher.tokenized.encoders.items()}
        self._ask_for_update()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(None), ()  # Tune pickles its parts, and must not take the study along

    def run(self) -> None:
        if self.options.scheduler:
            self.callers_scheduler = True
            self._fit(self.options.scheduler)
            self.callers_scheduler = False
        self._fit(PruningScheduler(self))  # after the caller's scheduler, the reruns on fresh seeds, which none prunes

    def is_over(self) -> bool:
        controller = self.controller
        more = controller.wanted if not self.callers_scheduler else controller.live or controller.has_next(False)
        return self.stop.is_set() or self.error is not None or not more

    def is_saving(self) -> bool:
        """After a request to stop, whether to wait for running trials' checkpoints. The first call asks for them."""
        if not self.stop.is_set() or self.error:
            return False
        if self._saving_since is None:
            self._saving_since = time.monotonic()
            self.pool.wind_down.remote()
        running = any(trial.status == Trial.RUNNING for trial in self.trials.values())
        return running and time.monotonic() - self._saving_since < _SAVING_S

    def _fit(self, scheduler: Any) -> None:
        if self.is_over():
            return
        controller, metric = self.controller, self.controller.job.metric
        task = controller.searcher.tokenized.corpus.task
        objective: dict[str, Any] = {} if scheduler.metric else {"metric": metric, "mode": task.mode(metric)}
        # The caller's callbacks may write logs, which must outlast the study.
        folder = controller.folder.out.absolute() / "tune" if self.options.callbacks else self.config.scratch
        tuner = tune.Tuner(
            tune.with_resources(Trainable, tune.PlacementGroupFactory([self.node])),
            tune_config=tune.TuneConfig(
                search_alg=_Searcher(self),
                scheduler=scheduler,
                num_samples=-1,
                reuse_actors=True,
                trial_name_creator=_name,
                trial_dirname_creator=lambda trial: f"{_name(trial)}_{trial.trial_id}",
                **objective,
            ),
            run_config=tune.RunConfig(
                name=f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{type(scheduler).__name__}",
                storage_path=str(folder),
                stop=_Stopper(self),
                callbacks=[_Recorder(self), *self.options.callbacks],
                verbose=0,
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            ),
        )
        try:
            with variables(_TUNE_SETTINGS | {"TUNE_MAX_PENDING_TRIALS_PG": str(self.most + 1)}):
                tuner.fit()
        except tune.TuneError as error:  # which wraps what a scheduler or a callback raised
            raise self.error or error.__context__ or error from None
        if self.error:
            raise self.error

    def poll_pool(self) -> None:
        """Never waits: the pool may be starting, or starting again."""
        self.check_ray()
        if time.monotonic() - self._updated < _UPDATE_S or not ray.wait([self._update], timeout=0)[0]:
            return
        try:
            status = ray.get(self._update)
            self.groups, fatal = status["groups"], status["fatal"]
        except ray.exceptions.RayError as error:
            is_restarting = isinstance(error, ray.exceptions.ActorUnavailableError)
            self.groups, fatal = [], None if is_restarting else f"The worker pool failed: {error}"
        if fatal:
            self.error = UserError(f"{fatal}. Nothing is lost: the same command goes on from here.")
        self._ask_for_update()

    def _ask_for_update(self) -> None:
        self._update = self.pool.update.remote(min(self.controller.wanted, self.most), self.inputs)
        self._updated = time.monotonic()

    def has_room(self) -> bool:
        """A trial is sampled only when a group can take it, so that the sampler has seen all that it can."""
        paused = sum(trial.status == Trial.PAUSED for trial in self.trials.values())
        ahead = ray_private.trials_ahead(self.options.scheduler) if self.callers_scheduler else 0
        return len(self.controller.live) - paused < max(min(len(self.groups), self.most), 1) + ahead

    def thin_out(self) -> bool:
        """From now on runs one group fewer, unless that would leave a GPU without one."""
        cluster = training_nodes(self.config.cluster.present())
        groups = min(self.most, self.controller.wanted, self.size.count_on(cluster))
        if groups <= replace(self.size, gpus=1).count_on(cluster):
            return False
        self.most = groups - 1
        log.warning("A shared GPU ran out of memory. At most %d at once from here on.", self.most)
        return True

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Tune would log the driver's own error, such as a full disk, and carry on."""
        try:
            yield
        except Exception as error:
            self.error = self.error or error


def _number(trial: Trial) -> int:
    return trial.config["msdf"]["number"]


def _name(trial: Trial) -> str:
    return f"trial_{_number(trial)}"


class PruningScheduler(schedulers.FIFOScheduler):
    """The default: stops a trial at a rung if Optuna's pruner finds it behind the complete ones there."""

    def __init__(self, tuning: Tuning) -> None:
        super().__init__()
        self.tuning = tuning

    def on_trial_result(self, tune_controller: Any, trial: Trial, result: dict[str, Any]) -> str:
        with self.tuning.recording():
            if self.tuning.controller.should_prune(_number(trial), result):
                return self.STOP
        return self.CONTINUE

    def choose_trial_to_run(self, tune_controller: Any) -> None:
        """Tune then starts its pending trials in turn, without a pass over every finished one."""


class _Searcher(Searcher):
    """Gives Tune the controller's trials: those to run again, then Optuna's next."""

    def __init__(self, tuning: Tuning) -> None:
        super().__init__()
        self.tuning = tuning

    def suggest(self, trial_id: str) -> Any:
        tuning, controller = self.tuning, self.tuning.controller
        with tuning.recording():
            if not tuning.is_over() and tuning.has_room():
                own = tuning.options.scheduler is None
                if spec := controller.next_trial(with_rungs=own, with_reruns=not tuning.callers_scheduler):
                    where = {"pool": tuning.pool_name, "out": str(controller.folder.out.absolute())}
                    return controller.storage[spec["number"]].params | {"msdf": spec | where}
        return None if controller.live else Searcher.FINISHED

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        """The recorder tells Optuna."""

    def save(self, checkpoint_path: str) -> None:
        """The record is the searcher's state."""


class _Stopper(tune.Stopper):
    def __init__(self, tuning: Tuning) -> None:
        self.tuning = tuning

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return self.tuning.controller.is_late(result)

    def stop_all(self) -> bool:
        tuning = self.tuning
        tuning.poll_pool()
        if not tuning.is_over() or tuning.is_saving():
            return False
        if tuning.stop.is_set() or tuning.error or not tuning.controller.wanted:
            tuning.pool.close.remote()  # or Tune would wait for the trials' steps
        return True


class _Recorder(tune.Callback):
    """Writes what Tune sees and decides to the study's record."""

    def __init__(self, tuning: Tuning) -> None:
        self.tuning = tuning

    def on_trial_start(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        self.tuning.trials[_number(trial)] = trial

    def on_trial_result(self, iteration: int, trials: list[Trial], trial: Trial, result: Any, **info: Any) -> None:
        number, controller = _number(trial), self.tuning.controller
        with self.tuning.recording():
            if any(trial.config.get(key) != value for key, value in controller.storage[number].params.items()):
                raise UserError("scheduler: it changed a running trial's settings, which cannot work here.")
            try:
                controller.report(number, result, partial(call, self.tuning.pool, number))
            except ray.exceptions.RayError as error:  # in a fetch from its worker
                if result.get("done"):  # or else its next step fails, and it is retried then
                    self._retry(number, error)

    def on_trial_complete(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        number, controller = _number(trial), self.tuning.controller
        self.tuning.trials.pop(number, None)
        with self.tuning.recording():
            # A caller's scheduler may drop paused trials when a stop takes the rest of their bracket away.
            is_stopping = self.tuning.callers_scheduler and self.tuning.stop.is_set()
            if number in controller.live and self.tuning.error is None and not is_stopping:
                controller.prune(number)
            if number not in controller.waiting:
                self.tuning.pool.release.remote(number, for_good=True)

    def on_trial_error(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        number, tuning = _number(trial), self.tuning
        tuning.trials.pop(number, None)
        if number not in tuning.controller.live or tuning.is_over():
            return
        with tuning.recording():
            tuning.check_ray()
            file = trial.pickled_error_file
            error = pickle.loads(Path(file).read_bytes()) if file else WorkerLost("Ray Tune could not run it")
            cause = getattr(error, "cause", error)
            if isinstance(cause, OSError) and not isinstance(cause, ray.exceptions.RayError):
                raise cause  # in writing a checkpoint
            if isinstance(cause, TrialFailed):
                tuning.controller.fail(number, str(cause))
                tuning.pool.release.remote(number, for_good=True)
            else:
                self._retry(number, error)

    def _retry(self, number: int, error: BaseException) -> None:
        with contextlib.suppress(ray.exceptions.RayError):
            ray.get(self.tuning.pool.release.remote(number))
        cause = error
        while inner := getattr(cause, "cause", None):
            cause = inner
        if isinstance(cause, Crowded) and self.tuning.thin_out():
            self.tuning.controller.requeue(number)
        else:
            self.tuning.controller.retry(number, first_line(cause))
