"""The command line."""

import gc
import io
import json
import os
import signal
import sys
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, TextIO

import typer

import msdf
from msdf.errors import UserError

app = typer.Typer(
    help="Hyperparameter search and ablation for fine-tuning text classifiers. `msdf tune` alone runs a demo.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

cluster = typer.Typer(help="Work with cluster files.", no_args_is_help=True)
app.add_typer(cluster, name="cluster")

# So that a setting written as an option, such as --train.lr, is told how to write it.
job_command = partial(app.command, context_settings={"ignore_unknown_options": True})

MISTAKE, FAILED, STOPPED = 2, 1, 130

Job = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[JOB.yaml] [KEY=VALUE ...]",
        help="A job file, then settings such as data.train=reviews.csv search.trials=8.",
        show_default=False,
    ),
]
Out = Annotated[str, typer.Argument(metavar="OUT", help="The study's folder.")]
Model = Annotated[
    str, typer.Argument(metavar="MODEL", help="A study's folder, a model's folder or an MLflow model URI.")
]
File = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[FILE] [data.KEY=VALUE ...]",
        help="The file (without one, standard input), then settings such as data.text=review.",
        show_default=False,
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
TrustCode = Annotated[bool, typer.Option("--trust-code", help="Run the code that the model brings, such as a head.")]


def _study(verb: Callable[..., dict[str, Any]], arguments: list[str] | None) -> None:
    if verb(*arguments or [])["status"] == "stopped":
        raise typer.Exit(STOPPED)


def _file_and_settings(arguments: list[str] | None) -> tuple[str, list[str]]:
    named = arguments and ("=" not in arguments[0] or os.path.exists(arguments[0]))
    if not named and sys.stdin.isatty():
        raise UserError("Give a file, or pipe texts to standard input.")
    return (arguments[0], arguments[1:]) if arguments and named else ("-", arguments or [])


def _csv_output() -> TextIO:
    sys.stdout.reconfigure(encoding="utf-8", newline="")  # type: ignore[union-attr]
    return sys.stdout


def _print_json(document: Any) -> None:
    print(json.dumps(document, indent=2, ensure_ascii=sys.stdout.encoding.lower() != "utf-8"))


@job_command()
def tune(arguments: Job = None) -> None:
    """Search for the best settings, and score the winner on test."""
    _study(msdf.tune, arguments)


@job_command()
def train(arguments: Job = None) -> None:
    """Train one configuration. OUT/trials/N.yaml reruns trial N of a study."""
    _study(msdf.train, arguments)


@job_command()
def ablate(arguments: Job = None) -> None:
    """Run variants over seeds, and say which differences are real."""
    _study(msdf.ablate, arguments)


@job_command()
def check(
    arguments: Job = None,
    as_json: AsJson = False,
    command: Annotated[
        str | None, typer.Option("--for", metavar="COMMAND", help="tune, train or ablate. Default: by the keys set.")
    ] = None,
) -> None:
    """Read the data and show the plan, without training."""
    from msdf.terminal.screen import Screen

    (_print_json if as_json else Screen().plan)(msdf.check(*arguments or [], command=command))


@app.command()
def report(out: Out, trust_code: TrustCode = False) -> None:
    """Write a study's HTML report again, also while it runs."""
    print(msdf.report(out, trust_code))


@app.command()
def ui(out: Out, port: Annotated[int | None, typer.Option(help="Default: 5000, or any free one.")] = None) -> None:
    """Open a study's trials in MLflow."""
    msdf.ui(out, port)


@app.command()
def predict(
    model: Model,
    arguments: File = None,
    probabilities: Annotated[bool, typer.Option("--probabilities", help="Add every class's probability.")] = False,
    with_text: Annotated[bool, typer.Option("--with-text", help="Add the text that was classified.")] = False,
    keep: Annotated[str, typer.Option(metavar="COLUMNS", help="Add these columns of the file, such as id,date.")] = "",
    trust_code: TrustCode = False,
) -> None:
    """Print CSV with a label and a confidence for each row, or for each text file of a folder."""
    from msdf.api import reading_config

    file, settings = _file_and_settings(arguments)
    config, predictor = reading_config(settings), msdf.load(model, trust_code)
    from msdf.serving.files import file_texts, write_predictions

    texts, kept = file_texts(predictor, file, config, [name.strip() for name in keep.split(",") if name.strip()])
    write_predictions(predictor, texts, _csv_output(), probabilities, with_text, kept)


@app.command()
def evaluate(model: Model, arguments: File = None, as_json: AsJson = False, trust_code: TrustCode = False) -> None:
    """Score a saved model on a labelled file, overall and for each class."""
    from msdf.terminal.screen import Screen

    file, settings = _file_and_settings(arguments)
    (_print_json if as_json else Screen().evaluation)(msdf.evaluate(model, file, *settings, trust_code=trust_code))


@app.command()
def compare(
    arguments: Annotated[
        list[str], typer.Argument(metavar="MODEL MODEL ... [data.KEY=VALUE ...]", help="The first is the reference.")
    ],
    rows: Annotated[
        str | None, typer.Option(metavar="FILE", help="A labelled file. Default: the first study's test split.")
    ] = None,
    metric: Annotated[str | None, typer.Option(help="Default: the first study's.")] = None,
    as_json: AsJson = False,
    trust_code: TrustCode = False,
) -> None:
    """Say which of several finished models are really better or worse, on the same unseen rows."""
    from msdf.api import reading_config
    from msdf.terminal.screen import Screen

    models = [each for each in arguments if "=" not in each or os.path.exists(each)]
    data = reading_config(each for each in arguments if each not in models).model_dump(exclude_unset=True)
    result = msdf.compare(*models, rows=rows or data.get("test"), metric=metric, data=data, trust_code=trust_code)
    (_print_json if as_json else Screen().comparison)(result)


@app.command()
def export(
    model: Model,
    folder: Annotated[str, typer.Argument(metavar="FOLDER", help="An empty or a new folder.")],
    settings: Annotated[
        list[str] | None, typer.Argument(metavar="[data.KEY=VALUE ...]", help="How to read --rows and --cascade.")
    ] = None,
    to: Annotated[str, typer.Option(help="onnx, or transformers for its text-classification pipeline.")] = "onnx",
    int8: Annotated[bool, typer.Option("--int8", help="Quantize, and report the change in score and speed.")] = False,
    cascade: Annotated[
        str | None,
        typer.Option(
            metavar="FILE", help="Texts from which a linear model learns to answer the easy ones in its place."
        ),
    ] = None,
    rows: Annotated[
        str | None, typer.Option(metavar="FILE", help="Labelled rows for that report. Default: the study's validation.")
    ] = None,
    as_json: AsJson = False,
    trust_code: TrustCode = False,
) -> None:
    """Write a model as a folder that runs without msdf."""
    from msdf.api import reading_config
    from msdf.terminal.screen import Screen

    data = reading_config(settings or []).model_dump(exclude_unset=True)
    (_print_json if as_json else Screen().export)(msdf.export(model, folder, to, int8, rows, trust_code, cascade, data))


@job_command()
def audit(
    arguments: Job = None,
    top: Annotated[int | None, typer.Option(min=1, help="Print only this many rows. Default: all.")] = None,
) -> None:
    """Print the training rows as CSV, those whose labels are most likely wrong first."""
    rows = msdf.audit(*arguments or [])[:top]
    from msdf.serving.files import write_csv

    write_csv([rows[0], *(row.values() for row in rows)], _csv_output())


@cluster.command("check")
def check_cluster(
    file: Annotated[str, typer.Argument(metavar="FILE", help="A Ray cluster.yaml, or a KubeRay RayJob.")],
    arguments: Job = None,
) -> None:
    """Validate a cluster file offline, and say whether a job's trials fit its nodes."""
    from msdf.runtime.cluster_check import check_cluster
    from msdf.terminal.screen import Screen

    Screen().fields(check_cluster(file, arguments or []))


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    gc.set_threshold(100_000)  # importing torch and its kin makes a million objects, and no garbage
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a label that the terminal's encoding lacks
    try:
        app(prog_name="msdf")
    except UserError as error:
        from msdf.terminal.screen import printable

        print(f"Error: {printable(str(error))}", file=sys.stderr)
        sys.exit(FAILED if isinstance(error, msdf.StudyFailed) else MISTAKE)
    finally:
        gc.freeze()  # or Python spends two seconds on those objects as it exits
