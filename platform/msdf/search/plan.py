"""Everything that can be settled, and every mistake that can be found, before Ray starts."""

import json
import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from msdf.config.request import FILES_OF, WHOLE_TEXTS, Origin, Request, for_digest
from msdf.config.schema import Job
from msdf.config.secrets import public
from msdf.data.corpus import Corpus, load_corpus
from msdf.environment import lasting_directory
from msdf.errors import UserError
from msdf.models import saved
from msdf.plugins import digest, is_plugin, source_of
from msdf.search.folder import StudyFolder
from msdf.search.lineage import seen_by
from msdf.search.searcher import Searcher, trial_settings
from msdf.search.tokenized import TokenizedData
from msdf.search.view import refuse_namesakes
from msdf.tasks.own_metric import OwnMetric
from msdf.tasks.task import DEFAULT_TASK
from msdf.training.sampling import rung_rows

_MUCH_CUT = 0.2
_DECIDING = ("data.positive", "data.min_precision")
MakeSearcher = Callable[[Request, TokenizedData], Searcher]


@dataclass(frozen=True)
class Plan:
    request: Request
    tokenized: TokenizedData
    searcher: Searcher
    make_searcher: MakeSearcher

    @property
    def job(self) -> Job:
        return self.request.job

    @cached_property
    def head_sources(self) -> dict[str, str]:
        return {arch: source_of(arch) for arch in self.searcher.archs if is_plugin(arch)}

    @cached_property
    def identity(self) -> dict[str, Any]:
        """What must stay the same for a study to resume. The keys are quoted when a resume is refused."""
        comparable = self.searcher.identity()
        folders = [view.encoder.choice.encoder for view in self.tokenized.encoders.values()]
        refuse_namesakes([*self.head_sources, *filter(os.path.isdir, folders)])
        contents = {
            f"the code of {Path(arch).name}": digest(source)[:12] for arch, source in self.head_sources.items()
        } | {FILES_OF + Path(name).name: view.encoder.revision for name, view in self.tokenized.encoders.items()}
        if (own := self.tokenized.corpus.task.own) and own.name == self.job.metric:
            contents |= {"the code of search.metric": digest(own.source)[:12], "search.direction": own.mode}
        return {
            "the command": self.searcher.kind,
            "the data": self.tokenized.corpus.fingerprint,
            "seed": self.job.seed,
            "search.metric": self.job.metric,
            **{key: value for key, value in self.job.settings("data").items() if key in _DECIDING},
            WHOLE_TEXTS: any(view.is_whole for view in self.tokenized.encoders.values()) or None,
            **comparable,
            **contents,
        }

    @cached_property
    def out(self) -> Path:
        if named := _named_out(self.job):
            return named
        settings = public(self.job.settings("search", "ablation", "tracking")) | {"search.direction": None}
        settings |= self.identity
        for key in ("ablation.split", "ablation.metric", "ablation.margin"):  # changing these needs no new runs
            del settings[key]
        settings |= {"variants": [vars(variant) for variant in self.searcher.variants], "trials": self.searcher.budget}
        name = digest(json.dumps(for_digest(settings), sort_keys=True))[:8]
        return lasting_directory() / "runs" / f"{_stem(self.job)}-{self.searcher.kind}-{name}"

    @property
    def commits(self) -> dict[str, str]:
        """The commit of each encoder that comes from the hub."""
        encoders = (view.encoder for view in self.tokenized.encoders.values())
        return {each.choice.source: each.revision for each in encoders if not os.path.isdir(each.choice.encoder)}

    def continuing(self, origin: Origin) -> "Plan":
        """The plan for resuming a stored study. It is built again only if the study's origin changes it."""
        request, spent = self.request.continuing(origin), self.searcher.spent_seeds
        same_commits = all(origin.commit_of(source) in (None, commit) for source, commit in self.commits.items())
        same_settings = request.job == self.job and origin.recipes == self.request.origin.recipes
        same_settings = same_settings and origin.earlier in ([], self.searcher.earlier)
        if same_settings and same_commits and origin.spent_seeds in (None, spent):
            return self
        return _build(request, self.make_searcher)

    def outline(self) -> dict[str, Any]:
        """What `msdf check --json` prints."""
        first = self.searcher.first
        view = self.tokenized.of(first.model)
        report = asdict(self.tokenized.corpus.report)
        report["notes"] += [note for each in self.tokenized.encoders.values() for note in each.notes]
        report["notes"] += self._notes()
        lengths = view.describe_lengths(first.train.max_length or 0)
        if lengths["cut"] > _MUCH_CUT and not (view.is_whole or view.corpus.paired):
            report["notes"] += [
                f"{lengths['cut']:.0%} of the training texts lose their end. If it matters, try "
                "train.long_texts=start_and_end, or chunks to read all of each."
            ]
        return {
            "command": self.searcher.kind,
            "out": str(self.out),
            "data": report | {"source": self.job.data.train, "fingerprint": self.tokenized.corpus.fingerprint},
            "task": self.job.data.task or DEFAULT_TASK,
            "tokens": lengths,
            "trials": self.searcher.budget,
            "metric": self.job.metric,
            "first_trial": trial_settings(first),
            **self.searcher.outline(),
        }

    def _notes(self) -> list[str]:
        """Warnings about this study's scores."""
        notes, request = [], self.request
        if own := self.tokenized.corpus.task.own:
            notes += [
                f"{'Higher' if own.mode == 'max' else 'Lower'} is better for {own.given}, recorded as {own.name}."
            ]
        if self.job.data.same_text == "exact" and "data.same_text" not in request.written | request.pinned:
            notes += [
                "This study keeps the splits that it began with, which texts that differ only in case or spacing can "
                "cross (data.same_text=exact). A new out keeps them on one side."
            ]
        if self.searcher.spent_seeds == []:
            notes += [
                "This ablation began on its search's own seed, which flatters the reference, and gives the search's "
                "settings to every encoder. A new out does neither."
            ]
        return notes


def _named_out(job: Job) -> Path | None:
    return lasting_directory() / os.path.expanduser(job.out) if job.out else None


def _stem(job: Job) -> str:
    return re.sub(r"[^\w-]+", "-", Path(job.data.train or "").stem).strip("-")[:40]


def _own_metric(given: str, direction: str | None, corpus: Corpus) -> OwnMetric:
    """Tried on the labels of every part that it will score, so that it cannot fail on one after the training."""
    task, labels = corpus.task, corpus.validation.labels
    assert labels is not None
    own = OwnMetric.fitted(given, direction, task, labels)
    parts = [] if corpus.folds is None else [labels[corpus.folds == fold] for fold in np.unique(corpus.folds)]
    for part in [*parts, labels[rung_rows(task.strata(labels))], corpus.test.labels if corpus.test else None]:
        if part is not None:
            own.score(task, part, task.ideal(part))
    return own


def _build(request: Request, make_searcher: MakeSearcher) -> Plan:
    job, earlier = request.job, saved.model_in(Path(request.job.model.encoder))
    corpus = load_corpus(job.data, job.seed, request.tables, seen_by(earlier) if earlier else None)
    if (task := corpus.task.variant_of or corpus.task.name()) != DEFAULT_TASK:
        request = replace(request, detected={"data.task": task})
    request.job.check_metrics(type(corpus.task))
    if job.own_metric:
        corpus = replace(
            corpus, task=replace(corpus.task, own=_own_metric(job.own_metric, job.search.direction, corpus))
        )
    tokenized = TokenizedData(corpus, request.origin)
    return Plan(request, tokenized, make_searcher(request, tokenized), make_searcher)


def make_plan(request: Request, make_searcher: MakeSearcher) -> Plan:
    """A command that resumes a stored study, or reruns one of its trials, is planned with that study's origin."""
    named = _named_out(request.job)
    if named and (origin := StudyFolder(named).origin()):
        return _build(request.continuing(origin), make_searcher)
    with suppress(UserError):
        if request.home.name == "trials" and (origin := StudyFolder(request.home.parent).origin()):
            request = request.continuing(replace(origin, spent_seeds=None))
    if named:
        return _build(request, make_searcher)
    # A default folder is named by a digest of the plan, which depends on the origin. So try each stored origin.
    try:
        plan = _build(request, make_searcher)
    except UserError:
        if stored := _stored_plan(request, lambda origin: _build(request.continuing(origin), make_searcher)):
            return stored
        raise
    if origin := StudyFolder(plan.out).origin():
        return plan.continuing(origin)
    return _stored_plan(request, plan.continuing) or plan


def _stored_plan(request: Request, plan_from: Callable[[Origin], Plan]) -> Plan | None:
    """The plan of the study in a default folder that this same command began, if there is one."""
    tried = []
    for out in sorted((lasting_directory() / "runs").glob(f"{_stem(request.job)}-*")):
        with suppress(UserError):
            if (origin := StudyFolder(out).origin()) and origin not in tried:
                tried.append(origin)
                if StudyFolder((plan := plan_from(origin)).out).origin() == origin:
                    return plan
    return None
