"""The driver's bookkeeping: which trial runs next, and what each result or failure means for the record."""

import math
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypedDict

import numpy as np
from safetensors.numpy import save

from msdf.config.base import Settings
from msdf.config.schema import USUAL_TRIALS, Job
from msdf.config.secrets import redact
from msdf.files import replacing, write_json
from msdf.plugins import is_plugin
from msdf.search.folder import TRIAL_DIRECTORIES, Checkpoints, StudyFolder
from msdf.search.searcher import Searcher
from msdf.search.storage import Storage
from msdf.search.view import State, Trial, prediction_path
from msdf.search.weights import trial_weights

_FAILURES_TO_GIVE_UP = 4
_BEST = ("validation", "best_epoch", "inference_ms")
_ENDING_S = 10  # to save the winner, write the report and close MLflow's runs


class TrialSpec(TypedDict):
    """All that a worker needs to know of a trial."""

    number: int
    settings: Settings  # a job with nothing left open
    rungs: tuple[int, ...]  # percents of its steps at which the default scheduler looks at it
    predict_test: bool
    frozen_splits: list[str]  # those that it first predicts with the frozen encoder, for the study's baseline


class Controller:
    """Called from one thread. Other threads may read `wanted`, `total`, `live` and the storage's trials."""

    def __init__(
        self,
        job: Job,
        searcher: Searcher,
        storage: Storage,
        folder: StudyFolder,
        scrub: Callable[[str], str] = redact,
        started: float | None = None,
        trains_here: bool = False,
    ) -> None:
        self.job, self.searcher, self.storage, self.folder, self.scrub = job, searcher, storage, folder, scrub
        self.live: set[int] = set()  # handed to Tune, and running or paused there
        self.waiting = [trial.number for trial in searcher.relevant(storage.trials) if trial.state == "running"]
        self.resources: Settings = {}  # those that a rerun needs to give the same numbers
        self.wanted = 0  # trials that are not finished, started or not
        self.total = 0  # with the finished ones
        self.wants_refit = searcher.wants_refit(trains_here)
        self.groups = 1  # that share the driver's cores, which a refit has to itself
        self._started = (started or time.monotonic()) - folder.header()["seconds"]
        self._budget, closing = [job.search.minutes, searcher.budget], folder.header().get("closing", {})
        self._closing: dict[str, Any] = closing if closing.get("budget") == self._budget else {}
        self._failures = 0
        self._asked_for_frozen: int | None = None
        self._losses = Counter[tuple[int, int]]()  # by trial and checkpoint, so that progress forgives them
        self._memory_losses = Counter[int]()
        self._recount()
        storage.study.pruner = searcher.policy.pruner()
        # A killed driver leaves files that their trial no longer needs.
        for directory, state in {"checkpoints": "running", "weights": "complete", "predictions": "complete"}.items():
            folder.discard(directory, {trial.number for trial in storage.trials if trial.state != state})

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    def has_next(self, with_reruns: bool = True) -> bool:
        """Reruns repeat a search's best trials on fresh seeds, or extend them."""
        is_new = with_reruns or not self.searcher.only_reruns_left(self.storage.trials)
        return bool(self._next_waiting(with_reruns) is not None or (is_new and self._to_propose(with_reruns)))

    def next_trial(self, with_rungs: bool = True, with_reruns: bool = True) -> TrialSpec | None:
        """One that was interrupted, or else a new one. None if there is none to start now."""
        while (number := self._next_waiting(with_reruns)) is None:
            for directory in TRIAL_DIRECTORIES:  # a backup's files can be ahead of its record
                self.folder.discard(directory, [len(self.storage.trials)])
            if not self.has_next(with_reruns) or (trial := self._propose(with_reruns)) is None:
                self._recount()
                return None
            self.waiting += [trial.number] if trial.state == "running" else []
        self.waiting.remove(number)
        self.live.add(number)
        trial, metric = self.storage[number], {"search.metric": self.job.search.metric}
        settings: Settings = self.job.settings("seed", "data") | self.searcher.present_settings(trial) | metric
        if is_plugin(self.job.search.metric):
            settings["search.direction"] = self.job.search.direction
        if trial.continues is not None and not Checkpoints(self.folder.out).latest_step(number):
            self._take_up(self.storage[trial.continues], number)
        if halvings := self._memory_losses[number]:
            size = settings["train.micro_batch_size"] or settings["train.batch_size"]
            settings["train.micro_batch_size"] = max(size >> halvings, 1)
        self.folder.write_trial_job(number, settings | self.resources)
        corpus, keeps_all = self.searcher.tokenized.corpus, self.searcher.keeps_all_predictions and not trial.tuning
        return TrialSpec(
            number=number,
            settings=settings | {"recovery.checkpoint_minutes": self.job.recovery.checkpoint_minutes},
            rungs=self.searcher.rungs(trial) if with_rungs else (),
            predict_test=corpus.test is not None
            and (keeps_all or (self._is_rival(number) and corpus.has_labelled_test)),
            frozen_splits=self._frozen_splits(trial),
        )

    def should_prune(self, number: int, result: dict[str, Any]) -> bool:
        return "rung" in result and self.searcher.should_prune(
            self.storage, number, result["rung"], result["rung_score"]
        )

    def is_late(self, result: dict[str, Any]) -> bool:
        """Whether the trial cannot end within the budget."""
        return not result.get("done") and self._out_of_time(result.get("seconds_left", 0))

    def close(self) -> bool:
        """Ends the trials, and says whether to refit. Unless it was asked for, a refit gives way to the minutes.

        Both hold for as long as the budget does, whatever the clock says when the same command runs again.
        """
        if not self._closing:
            complete = [trial for trial in self.storage.trials if trial.state == "complete"]
            fits = self._refit_seconds(complete) < self._seconds_left(complete) + _ENDING_S
            self._closing = {"budget": self._budget, "refit_fits": fits}
            self.folder.update_header(closing=self._closing)
        return self.wants_refit and (self._closing["refit_fits"] or bool(self.job.search.refit))

    def report(self, number: int, result: dict[str, Any], fetch: Callable[[str], Any]) -> None:
        """Record a result. `fetch` gets bulky things from the trial's worker, by the name of `Worker`'s method."""
        point = {key: result[key] for key in ("step", "epoch", "train_loss")}
        if "rung" in result:
            point |= {"percent": result["rung"], "probe": result["rung_score"]}
        if result["evaluated"]:
            scores = {name: result[name] for name in self.searcher.tokenized.corpus.task.metric_names if name in result}
            point |= {"validation": scores, "signals": result["signals"]}
        self.storage.add_point(number, point, result["time_this_iter_s"])
        if result.get("has_frozen"):
            self.folder.save_predictions("frozen", frozen := fetch("frozen"))
            write_json(self.folder.frozen, self.searcher.tokenized.corpus.score(frozen))
        if best := result.get("best"):
            self._complete(number, best, fetch)

    def prune(self, number: int) -> None:
        self._finish(number, "pruned")

    def fail(self, number: int, cause: str) -> None:
        self._finish(number, "failed", error=self.scrub(cause))

    def retry(self, number: int, cause: str) -> None:
        """The trial lost its worker, or one of the processes between that and the driver."""
        self._losses[since := (number, Checkpoints(self.folder.out).latest_step(number))] += 1
        self._memory_losses[number] += "OutOfMemory" in cause or "low on memory" in cause
        if self._losses[since] > self.job.recovery.retries:
            self.fail(number, f"Its worker was lost {self._losses[since]} times, last with: {cause}")
        else:
            self.requeue(number)

    def requeue(self, number: int) -> None:
        self.live.remove(number)
        self.waiting.append(number)

    def recall(self) -> None:
        """Ray has died, with every trial that it had."""
        self.waiting, self.live = sorted([*self.waiting, *self.live]), set()

    def _next_waiting(self, with_reruns: bool) -> int | None:
        return next((number for number in self.waiting if with_reruns or self.storage[number].is_sampled), None)

    def _propose(self, with_reruns: bool) -> Trial | None:
        if not (with_reruns and (earlier := self._to_extend())):
            return self.searcher.propose(self.storage)
        return self.searcher.extend(self.storage, earlier)

    def _take_up(self, earlier: Trial, number: int) -> None:
        """Gives an extension its first checkpoint. Without one it trains from the start, to the same end."""
        from msdf.training.trial import paused_state

        weights = trial_weights(self.folder, self.searcher, earlier)
        predicted = prediction_path(self.folder.out, earlier.number, "validation")
        if weights and predicted.exists():
            step, best = earlier.curve[-1]["step"], {name: getattr(earlier, name) for name in _BEST}
            state = paused_state(step, best, weights, np.load(predicted))
            Checkpoints(self.folder.out).save(number, step, state)

    def _to_extend(self) -> Trial | None:
        if not (trial := self.searcher.to_extend(self.storage.trials, is_last_call=self._out_of_time())):
            return None
        needed = trial.restart_share * (trial.whole_seconds + self._refit_seconds([trial]))
        if self.folder.model.exists() and not self.folder.weights(trial.number).exists():
            needed += trial.whole_seconds  # the study's end dropped its weights, so it may start afresh
        return None if (self._closing and self.job.search.minutes) or self._out_of_time(needed) else trial

    def _is_rival(self, number: int) -> bool:
        """A search's gain is measured from its first trial."""
        return number == 0 and self.searcher.kind == "tune"

    def _frozen_splits(self, trial: Trial) -> list[str]:
        """One trial at a time is asked, until one has answered. It must read the study's first encoder as that does."""
        first = self.searcher.first.settings()
        if self.folder.frozen.exists() or self._asked_for_frozen in self.live - {trial.number}:
            return []
        if any(trial.settings[key] != first[key] for key in ("model.encoder", "model.layers")):
            return []
        self._asked_for_frozen = trial.number
        splits = self.searcher.tokenized.corpus.splits
        return [name for name, split in splits.items() if name != "train" and split.labels is not None]

    def _complete(self, number: int, best: dict[str, Any], fetch: Callable[[str], Any]) -> None:
        """A trial that leads is complete only once its weights are on the driver's disk."""
        others = [trial for trial in self.storage.trials if trial.number != number]
        kept = self.searcher.worth_keeping([*others, replace(self.storage[number], state="complete", **best)])
        if self.searcher.keeps_all_predictions and not self.storage[number].tuning:
            self.folder.save_predictions(number, fetch("predictions"))
        elif number in kept or self._is_rival(number):
            predictions = fetch("predictions")
            self.folder.save_predictions(number, {"validation": predictions["validation"]})
            if self._is_rival(number):
                self.folder.save_predictions("first", predictions)
        if number in kept:
            with replacing(self.folder.weights(number)) as scratch:
                scratch.write_bytes(save(fetch("weights")))
        self._finish(number, "complete", **best)
        beaten = {trial.number for trial in self.storage.trials} - kept
        self.folder.discard("weights", beaten)
        self.folder.discard("predictions", () if self.searcher.keeps_all_predictions else beaten)

    def _finish(self, number: int, state: State, **fields: Any) -> None:
        self.storage.finish(number, state, **fields)
        self.live.remove(number)
        self._failures += state == "failed"
        self.folder.discard("checkpoints", [number])
        self.folder.update_header(seconds=self.seconds)
        self._recount()

    def _has_model(self) -> bool:
        return any(trial.state == "complete" for trial in self.storage.trials)

    def _out_of_time(self, needed: float | None = None) -> bool:
        """Whether work of that many seconds, or else the quickest trial, would leave too little to end the study."""
        minutes = self.job.search.minutes if self.searcher.kind == "tune" else None
        if minutes is None or not (complete := [trial for trial in self.storage.trials if trial.state == "complete"]):
            return False
        if needed is None and self._closing:
            return True
        if needed is None:  # a rerun may be of the slowest
            pick = max if self.searcher.only_reruns_left(self.storage.trials) else min
            needed = pick(trial.whole_seconds for trial in complete)
        left, refit = self._seconds_left(complete), self._refit_seconds(complete)
        return needed > left - refit * (refit < left + _ENDING_S or bool(self.job.search.refit))

    def _seconds_left(self, complete: list[Trial]) -> float:
        """Until the winner must be saved and scored."""
        corpus = self.searcher.tokenized.corpus
        rows = len(corpus.test or ()) + len(corpus.validation) * ((self.job.search.average > 1) + self.wants_refit)
        ending = _ENDING_S + rows * max(trial.inference_ms or 0 for trial in complete) / 1000
        return 60 * (self.job.search.minutes or math.inf) - self.seconds - ending

    def _refit_seconds(self, complete: list[Trial]) -> float:
        corpus, leader = self.searcher.tokenized.corpus, self.searcher.best_of(complete)
        if not (self.wants_refit and leader):
            return 0
        return leader.whole_seconds * (1 + len(corpus.validation) / len(corpus.train)) / math.sqrt(self.groups)

    def _to_propose(self, with_reruns: bool = True) -> int:
        endless = self.searcher.by_time and len(self.storage.trials) >= USUAL_TRIALS  # the clock waits for a model
        hopeless = (endless or self._failures >= _FAILURES_TO_GIVE_UP) and not self._has_model()
        if hopeless or self._out_of_time():
            return int(with_reruns and self._to_extend() is not None)
        return self.searcher.unproposed(self.storage.trials)

    def _recount(self) -> None:
        trials = self.searcher.relevant(self.storage.trials)
        self.wanted = len(self.live) + len(self.waiting) + self._to_propose()
        self.total = self.wanted + sum(trial.state != "running" for trial in trials)
