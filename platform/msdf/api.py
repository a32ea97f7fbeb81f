"""The verbs, for Python and for the command line. Each checks what it can before it imports anything slow.

A study's verb takes a job (a file, a shipped name or a dict), then overrides as "KEY=VALUE" strings or as keyword
sections: `msdf.tune("job.yaml", "search.trials=8", data={"train": frame})`.
"""

import os
import re
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msdf.config.request import JobSource, Request, make_request, parse_overrides
from msdf.config.schema import DataConfig, flatten, make_job
from msdf.environment import silence_telemetry
from msdf.errors import UserError
from msdf.search.ablation_plan import read_plan
from msdf.search.dimensions import read_space
from msdf.terminal.screen import Screen

if TYPE_CHECKING:
    from msdf.search.plan import Plan
    from msdf.serving.predictor import Predictor

Location = str | os.PathLike[str]
_MLFLOW_URI = re.compile(r"(models|runs|mlflow-artifacts):/")


def _request(job: JobSource, overrides: Iterable[str], sections: dict[str, Any]) -> Request:
    if isinstance(job, str) and ("=" in job or job.startswith("-")) and not os.path.isfile(job):
        return _request(None, [job, *overrides], sections)
    return make_request(job, parse_overrides(overrides) | flatten(sections))


def _use_all_cpus_in_a_job() -> None:
    if "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ:
        from msdf.runtime.nodes import use_the_nodes_cpus

        use_the_nodes_cpus()


def _plan(kind: str, request: Request) -> "Plan":
    silence_telemetry()
    _use_all_cpus_in_a_job()
    searcher: Callable[..., Any]
    if kind == "tune":
        written = read_space(request)
        from msdf.search.searcher import Search

        searcher = partial(Search, written=written)
    elif kind == "ablate":
        read_plan(request)  # for its mistakes
        from msdf.search.searcher import Ablation as searcher
    else:
        request.check_options([request.job.model.arch])
        from msdf.search.searcher import Single as searcher
    from msdf.tracking.store import check_uris

    check_uris(request.job.tracking)
    from msdf.search.plan import make_plan

    return make_plan(request, searcher)


def _study(kind: str, request: Request, quiet: bool, callbacks: Sequence[Any], scheduler: Any = None) -> dict[str, Any]:
    started = time.monotonic()
    plan, screen = _plan(kind, request), Screen(quiet)
    screen.plan(plan.outline())
    from msdf.runtime.runner import run_study
    from msdf.runtime.tuning import TuneOptions

    return run_study(plan, TuneOptions(scheduler, callbacks or ()), screen, started)


def tune(
    job: JobSource = None,
    *overrides: str,
    quiet: bool = False,
    scheduler: Any = None,
    callbacks: Sequence[Any] = (),
    **sections: Any,
) -> dict[str, Any]:
    """Search for the best settings. Returns what summary.json holds.

    `scheduler` and `callbacks` are Ray Tune's own, such as `ASHAScheduler()`. msdf supplies the metric and the mode.
    """
    return _study("tune", _request(job, overrides, sections), quiet, callbacks, scheduler)


def train(
    job: JobSource = None, *overrides: str, quiet: bool = False, callbacks: Sequence[Any] = (), **sections: Any
) -> dict[str, Any]:
    """Train one configuration. Returns what summary.json holds."""
    return _study("train", _request(job, overrides, sections), quiet, callbacks)


def ablate(
    job: JobSource = None, *overrides: str, quiet: bool = False, callbacks: Sequence[Any] = (), **sections: Any
) -> dict[str, Any]:
    """Run variants over seeds and say which differences are real. Returns what summary.json holds."""
    return _study("ablate", _request(job, overrides, sections), quiet, callbacks)


def check(job: JobSource = None, *overrides: str, command: str | None = None, **sections: Any) -> dict[str, Any]:
    """Read the data and return the plan of `command`: tune, train or ablate. Without one, the keys decide."""
    if command not in (None, "tune", "train", "ablate"):
        raise UserError(f"A plan is for tune, train or ablate, not for '{command}'.")
    request = _request(job, overrides, sections)
    return _plan(command or _command_meant(request), request).outline()


def _command_meant(request: Request) -> str:
    for settings in (request.pinned, request.written):
        if settings.keys() & {"search.space", "search.trials", "search.minutes"}:
            break
        if any(key.startswith("ablation.") for key in settings):
            return "ablate"
    return "tune" if read_space(request).keys() - request.pinned.keys() else "train"


def report(out: Location) -> Path:
    """Write a study's report again, also while it runs. Returns the page's path."""
    from msdf.search.folder import StudyFolder

    folder = StudyFolder(Path(out).expanduser())
    status = folder.header()["status"]
    from msdf.analysis.report import write_report
    from msdf.search.snapshot import snapshot
    from msdf.search.storage import read_trials

    abandoned = status == "running" and not folder.is_live()
    return write_report(snapshot(folder, read_trials(folder.record), "stopped" if abandoned else status))[0]


def ui(out: Location, port: int | None = None) -> None:
    """Serve MLflow's interface for a study on loopback, until interrupted."""
    from msdf.search.folder import StudyFolder
    from msdf.tracking.ui import open_ui

    open_ui(StudyFolder(Path(out).expanduser()), port, Screen().say)


def load(model: Location, trust_code: bool = False) -> "Predictor":
    """A saved model, from its folder, its study's folder or an MLflow model URI."""
    if _MLFLOW_URI.match(str(model)):
        from msdf.tracking.model import downloaded

        with downloaded(str(model), os.environ.get("MLFLOW_TRACKING_URI")) as folder:
            return load(folder, trust_code)
    from msdf.serving.saved import find_model

    folder = find_model(Path(model).expanduser())
    from msdf.serving.predictor import Predictor

    _use_all_cpus_in_a_job()
    return Predictor(folder, trust_code)


def reading_config(overrides: Iterable[str], data: dict[str, Any] | None = None) -> DataConfig:
    """How to read a file for `predict` or `evaluate`."""
    settings = parse_overrides(overrides) | flatten({"data": data or {}})
    if others := [key for key in settings if not key.startswith("data.")]:
        raise UserError(f"Only data.* keys, such as data.text, apply to a saved model's input; not '{others[0]}'.")
    return make_job(settings).data


def predict(
    model: Location, file: Location, *overrides: str, data: dict[str, Any] | None = None, trust_code: bool = False
) -> list[dict[str, Any]]:
    """A label and a confidence for each row of a file, or for each text file of a folder, with its name as `file`.

    For texts in memory, use `load(model).predict(texts)`.
    """
    config, predictor = reading_config(overrides, data), load(model, trust_code)
    from msdf.serving.predictor import file_texts

    texts, files = file_texts(predictor, os.fspath(file), config)
    answers = predictor.answers(texts)
    rows = [dict(zip(answers, row, strict=True)) for row in zip(*answers.values(), strict=True)]
    return [row | {"file": name} for row, name in zip(rows, files, strict=True)] if files else rows


def evaluate(
    model: Location, file: Location, *overrides: str, data: dict[str, Any] | None = None, trust_code: bool = False
) -> dict[str, Any]:
    """A saved model's scores on a labelled file, overall and for each class."""
    config, predictor = reading_config(overrides, data), load(model, trust_code)
    from msdf.serving.predictor import evaluate_file

    return evaluate_file(predictor, os.fspath(file), config)
