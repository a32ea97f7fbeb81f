"""The verbs, for Python and for the command line. Each checks what it can before it imports anything slow.

A study's verb takes a job (a file, a shipped name or a dict), then overrides as "KEY=VALUE" strings or as keyword
sections: `msdf.tune("job.yaml", "search.trials=8", data={"train": frame})`.
"""

import os
import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msdf.config.request import WHOLE_FILE, JobSource, Request, is_job_file, make_request, parse_overrides
from msdf.config.schema import DataConfig, flatten, make_job
from msdf.environment import silence_telemetry
from msdf.errors import UserError
from msdf.search.ablation_plan import read_plan
from msdf.search.dimensions import read_space
from msdf.terminal.screen import Screen

if TYPE_CHECKING:
    import pandas as pd

    from msdf.search.plan import Plan
    from msdf.search.view import StudyView
    from msdf.serving.model import Model

Location = str | os.PathLike[str]
_MLFLOW_URI = re.compile(r"(models|runs|mlflow-artifacts):/")
_AUDIT_FOLDS = 5
_TRIAL_COLUMNS = ("number", "state", "variant", "tuning", "confirms", "continues", "seconds", "best_epoch", "error")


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
    if os.path.isdir(request.job.model.encoder):
        from msdf.search.lineage import inheriting

        request = inheriting(request)
    if kind == "tune":
        written = read_space(request)
        from msdf.search.search import Search

        searcher = partial(Search, written=written)
    elif kind == "ablate":
        read_plan(request)  # for its mistakes
        from msdf.search.ablation import Ablation, TunedAblation

        searcher = TunedAblation if request.job.ablation.tune else Ablation
    else:
        request.check_options([request.job.model.arch])
        from msdf.search.searcher import Single

        searcher = Single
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


def train_here(folder: Path, settings: dict[str, Any]) -> None:
    """One configuration in this process, with no study: only its model is saved."""
    plan = _plan("train", _request(None, (), settings))
    from msdf.search.weights import save_trained
    from msdf.training.distributed import device_for
    from msdf.training.folds import train_alone

    job = plan.searcher.first
    weights = train_alone(job, plan.tokenized.of(job.model).inputs(), device_for(job))
    save_trained(plan, folder, job, weights, trial=0)


def audit(job: JobSource = None, *overrides: str, **sections: Any) -> list[dict[str, Any]]:
    """The train file's rows, those whose labels are most likely wrong first. `job` may be that file, or a study."""
    if isinstance(job, str | os.PathLike) and os.path.isfile(Path(job, "study.json")):
        from msdf.search.folder import StudyFolder

        stored = StudyFolder(Path(job)).header()["job"]  # of which it takes nothing that could name code to run
        job = {"data": stored["data"], "model": {key: stored["model"][key] for key in ("encoder", "revision")}}
    elif isinstance(job, str | os.PathLike) and os.path.exists(job) and not is_job_file(job):
        job = {"data.train": os.fspath(job)}
    request = _request(job, overrides, sections)
    whole = flatten({"data": WHOLE_FILE}) | {"data.folds": _AUDIT_FOLDS, "out": None}
    chosen = {key: value for key, value in request.pinned.items() if key in ("data.max_rows", "data.folds")}
    plan = _plan("train", replace(request, pinned=request.pinned | whole | chosen, home=Path()))
    from msdf.data.splitting import folds_note
    from msdf.search.audit import audit
    from msdf.serving.files import note

    found = plan.tokenized.corpus.report
    for text in [*found.notes, *(f"Left out {rows:,}: {reason}." for reason, rows in found.dropped.items())]:
        if text != folds_note(plan.job.data.folds or 0):
            note(text)
    return audit(plan)


def _view(out: Location) -> "StudyView":
    from msdf.search.folder import StudyFolder

    folder = StudyFolder(Path(out).expanduser())
    status = folder.header()["status"]
    from msdf.search.snapshot import snapshot
    from msdf.search.storage import read_trials

    abandoned = status == "running" and not folder.is_live()
    return snapshot(folder, read_trials(folder.record), "stopped" if abandoned else status)


def report(out: Location, trust_code: bool = False) -> Path:
    """Write a study's report again, also while it runs. Returns the page's path."""
    view = _view(out)
    if (own := view.task.own) and not own.may_run(trust_code):
        raise UserError(f"This report runs the code of {own.name}, in study.json. If you trust it, add --trust-code.")
    from msdf.analysis.report import write_report

    return write_report(view)[0]


def trials(out: Location) -> "pd.DataFrame":
    """A study's trials, a row for each, with their settings and validation scores. Also while it runs."""
    view = _view(out)
    import pandas as pd

    def row(trial: Any) -> dict[str, Any]:
        scores = {f"validation.{name}": value for name, value in (trial.validation or {}).items()}
        facts = {name: getattr(trial, name) for name in _TRIAL_COLUMNS}
        return facts | {"score": trial.last_score(view.job.metric)} | scores | trial.settings

    return pd.DataFrame(list(map(row, view.every_trial)) or {name: [] for name in (*_TRIAL_COLUMNS, "score")})


def ui(out: Location, port: int | None = None) -> None:
    """Serve MLflow's interface for a study on loopback, until interrupted."""
    from msdf.search.folder import StudyFolder
    from msdf.tracking.ui import open_ui

    open_ui(StudyFolder(Path(out).expanduser()), port, Screen().say)


@contextmanager
def _model_folder(model: Location) -> Iterator[Path]:
    if _MLFLOW_URI.match(str(model)):
        from msdf.tracking.model import downloaded

        with downloaded(str(model), os.environ.get("MLFLOW_TRACKING_URI")) as folder:
            yield folder
    else:
        from msdf.models.saved import find_model

        yield find_model(Path(model).expanduser())


def load(model: Location, trust_code: bool = False) -> "Model":
    """A saved or exported model, from its folder, its study's folder or an MLflow model URI."""
    with _model_folder(model) as folder:
        from msdf.models.saved import read_card

        _use_all_cpus_in_a_job()
        if read_card(folder).is_exported:
            from msdf.serving.exported import Exported

            return Exported(folder)
        from msdf.serving.predictor import Predictor

        return Predictor(folder, trust_code)


def export(
    model: Location,
    folder: Location,
    to: str = "onnx",
    int8: bool = False,
    rows: Any = None,
    trust_code: bool = False,
    cascade: Any = None,
    data: dict[str, Any] | None = None,
) -> dict[str, Any]:
    """Write a model for ONNX Runtime or for Transformers.

    `cascade` is a file of texts to teach one with, and `rows` a labelled file on which to measure it and `int8`.
    """
    with _model_folder(model) as source:
        from msdf.exporting.folder import export

        return export(source, Path(folder).expanduser(), to, int8, cascade, rows, reading_config((), data), trust_code)


def compare(
    *models: Location,
    rows: Any = None,
    metric: str | None = None,
    data: dict[str, Any] | None = None,
    trust_code: bool = False,
) -> dict[str, Any]:
    """Each model against the first, on labelled `rows` or else on the first one's test split."""
    config, names = reading_config((), data), [os.fspath(model) for model in models]
    from msdf.serving.compare import compare

    with ExitStack() as stack:
        folders = {name: stack.enter_context(_model_folder(name)) for name in names}
        return compare(names, lambda name: load(folders[name], trust_code), rows, config, metric, trust_code)


def reading_config(overrides: Iterable[str], data: dict[str, Any] | None = None) -> DataConfig:
    """How to read a file for `predict` or `evaluate`."""
    settings = parse_overrides(overrides) | flatten({"data": data or {}})
    if others := [key for key in settings if not key.startswith("data.")]:
        raise UserError(f"Only data.* keys, such as data.text, apply to a saved model's input; not '{others[0]}'.")
    return make_job(settings).data


def predict(
    model: Location,
    file: Any,
    *overrides: str,
    data: dict[str, Any] | None = None,
    keep: Sequence[str] = (),
    probabilities: bool = False,
    trust_code: bool = False,
) -> list[dict[str, Any]]:
    """A label and a confidence for each row of a file, a table or a column, with the columns to `keep`.

    A folder of text files gives a row for each, with its name as `file`.
    """
    config, predictor = reading_config(overrides, data), load(model, trust_code)
    from msdf.serving.files import file_texts, prediction_rows

    return prediction_rows(
        predictor, *file_texts(predictor, file, config, [keep] if isinstance(keep, str) else keep), probabilities
    )


def evaluate(
    model: Location, file: Any, *overrides: str, data: dict[str, Any] | None = None, trust_code: bool = False
) -> dict[str, Any]:
    """A saved model's scores on a labelled file or table, overall and for each class."""
    config, predictor = reading_config(overrides, data), load(model, trust_code)
    from msdf.serving.files import evaluate_file

    return evaluate_file(predictor, file, config, trust_code)
