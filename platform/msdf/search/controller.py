"""The driver's decisions: which trial starts next, and what follows from each thing that a worker reports."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from safetensors.numpy import save

from msdf.config.base import Settings
from msdf.config.schema import Job, make_job
from msdf.config.secrets import redact
from msdf.files import replacing
from msdf.protocol import Message, Order
from msdf.search.checkpoints import Checkpoints
from msdf.search.folder import TRIAL_DIRECTORIES, StudyFolder
from msdf.search.searcher import Searcher
from msdf.search.storage import Storage
from msdf.search.view import State

_FAILURES_TO_GIVE_UP = 4


class Controller:
    """Called from one thread. Other threads may read `wanted`, `total` and the record's trials."""

    def __init__(
        self, job: Job, searcher: Searcher, record: Storage, folder: StudyFolder, scrub: Callable[[str], str] = redact
    ) -> None:
        self.job, self.searcher, self.record, self.folder, self.scrub = job, searcher, record, folder, scrub
        self.checkpoints = Checkpoints(folder.out)
        self.live: dict[int, float] = {}  # trials handed out, with the time from which their seconds count
        self.waiting = [trial.number for trial in searcher.relevant(record.trials) if trial.state == "running"]
        self.worker_settings: Settings = {}  # the resources that a rerun needs to give the same numbers
        self._started = time.monotonic() - folder.header()["seconds"]
        self._failures = 0
        self._losses = Counter[int]()
        self._memory_losses = Counter[int]()
        self._results: dict[int, dict[str, Any]] = {}
        self.wanted = 0  # trials that are not finished, started or not
        self.total = 0  # with the finished ones
        self._recount()
        record.study.pruner = searcher.policy.pruner()
        # A killed driver leaves files that their trial no longer needs.
        for directory, state in {"checkpoints": "running", "weights": "complete", "predictions": "complete"}.items():
            folder.discard(directory, {trial.number for trial in record.trials if trial.state != state})

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    def next_order(self) -> Order | None:
        while not self.waiting and self._to_propose():
            for directory in TRIAL_DIRECTORIES:  # a backup's files can be ahead of its record
                self.folder.discard(directory, [len(self.record.trials)])
            if (trial := self.searcher.propose(self.record)) is None:
                break
            self.waiting += [trial.number] if trial.state == "running" else []
        if not self.waiting:
            self._recount()
            return None
        trial = self.record[self.waiting.pop(0)]
        self.live[trial.number] = time.monotonic() - trial.seconds
        settings: Settings = self.job.settings("seed", "data") | trial.settings
        settings["search.metric"] = self.job.search.metric
        if halvings := self._memory_losses[trial.number]:
            size = settings["train.micro_batch_size"] or settings["train.batch_size"]
            settings["train.micro_batch_size"] = max(size >> halvings, 1)
        self.folder.write_trial_job(trial.number, settings | self.worker_settings)
        return Order(
            trial.number,
            make_job(settings | {"recovery.checkpoint_minutes": self.job.recovery.checkpoint_minutes}),
            self.searcher.probes(trial),
            self.searcher.keeps_all_predictions and self.searcher.tokenized.corpus.test is not None,
            self.checkpoints.latest(trial.number),
        )

    def hear(self, number: int, message: Message, parcel: Callable[[], Any]) -> bool:
        """Whether the trial goes on. protocol.py lists the messages."""
        fields = dict(message)
        if "error" in fields:
            fields["error"] = self.scrub(fields["error"])
        match fields.pop("kind"):
            case "started":
                self.live[number] = time.monotonic() - self.record[number].seconds
                self.record.restart(number, fields["step"])
            case "point":
                self.record.add_point(number, fields, time.monotonic() - self.live[number])
                late = self._out_of_time() and fields["epoch"] < self.record[number].settings["train.epochs"]
                if late or ("probe" in fields and self.record.should_prune(number)):
                    self._finish(number, "pruned")
            case "checkpoint":
                self.checkpoints.save(number, fields["step"], parcel())
                del self._losses[number]  # a long trial on spot nodes may be lost any number of times, if it gets on
            case "finished":
                self._judge(number, fields, parcel)
            case "weights":
                with replacing(self.folder.weights(number)) as scratch:
                    scratch.write_bytes(save(parcel()))
                self._finish(number, "complete", **self._results.pop(number))
            case "failed":
                self._finish(number, "failed", error=fields["error"])
            case "lost":
                self._retry(number, fields["error"])
        return number in self.live

    def _judge(self, number: int, result: dict[str, Any], parcel: Callable[[], Any]) -> None:
        """A trial that leads is complete only once its weights are on the driver's disk."""
        others = [trial for trial in self.record.trials if trial.number != number]
        leads = number in self.searcher.worth_keeping(
            [*others, replace(self.record[number], state="complete", **result)]
        )
        if leads or self.searcher.keeps_all_predictions:
            self.folder.save_predictions(number, parcel())
        if leads:
            self._results[number] = result
        else:
            self._finish(number, "complete", **result)

    def _retry(self, number: int, cause: str) -> None:
        self._losses[number] += 1
        self._memory_losses[number] += "OutOfMemory" in cause or "low on memory" in cause
        if self._losses[number] > self.job.recovery.retries:
            self._finish(
                number, "failed", error=f"Its worker was lost {self._losses[number]} times, last with: {cause}"
            )
        else:
            del self.live[number]
            self.waiting.append(number)

    def _finish(self, number: int, state: State, **fields: Any) -> None:
        self.record.finish(number, state, seconds=time.monotonic() - self.live.pop(number), **fields)
        self._failures += state == "failed"
        self.folder.discard("checkpoints", [number])
        if state == "complete":
            kept = self.searcher.worth_keeping(self.record.trials) | set(self.live)
            beaten = {trial.number for trial in self.record.trials} - kept
            self.folder.discard("weights", beaten)
            if not self.searcher.keeps_all_predictions:
                self.folder.discard("predictions", beaten)
        self.folder.update_header(seconds=self.seconds)
        self._recount()

    def _has_model(self) -> bool:
        return any(trial.state == "complete" for trial in self.record.trials)

    def _out_of_time(self) -> bool:
        minutes = self.job.search.minutes if self.searcher.kind == "tune" else None
        return minutes is not None and self.seconds > 60 * minutes and self._has_model()

    def _to_propose(self) -> int:
        hopeless = self._failures >= _FAILURES_TO_GIVE_UP and not self._has_model()
        return 0 if hopeless or self._out_of_time() else self.searcher.unproposed(self.record.trials)

    def _recount(self) -> None:
        self.wanted = len(self.live) + len(self.waiting) + self._to_propose()
        self.total = self.wanted + sum(trial.state != "running" for trial in self.searcher.relevant(self.record.trials))
