"""The plan before a study and the outcome after it. Users' text is never read as markup."""

import re
import shlex
import sys
import textwrap
from collections.abc import Iterable
from typing import Any

from rich.console import Console
from rich.table import Table

from msdf.config.schema import TRIALS_BY_TIME

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_MOST_CLASSES, _MARGIN = 12, 12
_FIRST_TRIAL = (
    "model.arch",
    "model.linear_probe",
    "model.dropout",
    "train.lr",
    "train.head_lr",
    "train.epochs",
    "train.batch_size",
)


def printable(text: str) -> str:
    return _CONTROL.sub("\ufffd", text)


def show(value: Any) -> str:
    return f"{value:.3g}" if isinstance(value, float) else str(value)


def pairs(settings: dict[str, Any], short: bool = False) -> str:
    return " ".join(f"{key.rpartition('.')[2] if short else key}={show(value)}" for key, value in settings.items())


def _counts(counts: dict[str, int], most: int = 100) -> str:
    shown = [f"{name} {count:,}" for name, count in list(counts.items())[:most]]
    return ", ".join(shown) + (f" and {len(counts) - most} more" if len(counts) > most else "")


class Screen:
    def __init__(self, quiet: bool = False) -> None:
        # Bound to the present stream, which stays the user's while libraries' output goes to the log.
        # A notebook gets plain lines too: Rich would give each piece of a line a block of its own.
        plain: dict[str, Any] = {"markup": False, "highlight": False, "emoji": False, "force_jupyter": False}
        self.in_notebook = type(sys.stdout).__module__.startswith("ipykernel") and not quiet
        self.console = Console(
            file=sys.stdout, quiet=quiet, force_terminal=False if self.in_notebook else None, **plain
        )
        if not self.console.is_terminal:
            self.console.width = 200

    def say(self, text: str = "", style: str | None = None) -> None:
        self.console.print(self._wrapped(printable(text)), style=style, soft_wrap=True)

    def line(self, text: str) -> None:
        """One of many like it: what wraps is indented."""
        self.console.print(self._wrapped(printable(text), rest=_MARGIN), soft_wrap=True)

    def _wrapped(self, text: str, first: int = 0, rest: int = 0) -> str:
        """On a terminal, at spaces only, so that a path or an address can be copied."""
        if not self.console.is_terminal:
            return text
        wrapper = textwrap.TextWrapper(
            self.console.width, " " * first, " " * rest, break_long_words=False, break_on_hyphens=False
        )
        return wrapper.fill(text)[first:]

    def fields(self, rows: Iterable[tuple[str, str]]) -> None:
        previous = None
        for name, text in rows:
            self.console.print(f"{'' if name == previous else name:<{_MARGIN}}", style="bold", end="")
            self.console.print(self._wrapped(printable(text), _MARGIN, _MARGIN), soft_wrap=True)
            previous = name

    def table(self, header: list[str], rows: Iterable[list[str]]) -> None:
        table = Table(*header, box=None, pad_edge=False)
        for row in rows:
            table.add_row(*map(printable, row))
        self.console.print(table)

    def plan(self, plan: dict[str, Any]) -> None:
        self.fields([*_data_rows(plan["data"], plan["tokens"]), *_trial_rows(plan), ("Out", plan["out"])])

    def outcome(self, summary: dict[str, Any]) -> None:
        out, best, mlflow = summary["out"], summary["best"], summary["mlflow"]
        self.say()
        if summary["status"] == "stopped":
            self.say(f"Stopped. The study is kept in {out}. Run the same command again to go on.", "bold")
            return
        self.say(summary["finding"], "bold")
        if variants := summary.get("variants"):
            self.table(["variant", "mean", "std", "difference", "interval", "verdict"], map(_verdict_row, variants))
        rows = [("Trials", _counts(summary["trials"]))]
        if best:
            chosen = "" if summary["command"] == "train" else pairs(best["params"])
            rows += [("Best", f"trial {best['trial']}" + (chosen and f": {chosen}"))]
            rows += [("Validation", _scores(best["validation"], summary["metric"]))]
            if average := best["average"]:
                trials, scores = (
                    ", ".join(map(str, average["trials"])),
                    _scores(average["validation"], summary["metric"]),
                )
                rows += [("Averaged", f"the saved model is the mean of trials {trials}; on validation, {scores}")]
            if best["refit"]:
                rows += [("Refitted", "the saved model has since learnt from the validation rows too")]
            if best["test"]:
                low, high = best["test_interval"]
                rows += [("Test", f"{_scores(best['test'], summary['metric'])} (95% interval {low:.4f} to {high:.4f})")]
            rows += [("Gain", gain["sentence"]) for gain in summary["gains"]]
            rows += [("Model", f"msdf predict {shlex.quote(out)} FILE")]
        rows += [("Report", f"{out}/report.html"), ("MLflow", f"msdf ui {shlex.quote(out)}")]
        if mlflow["error"]:
            rows += [("Note", f"MLflow is behind ({mlflow['error']}). The same command again brings it up to date.")]
        self.fields(rows)

    def comparison(self, result: dict[str, Any]) -> None:
        header = ["model", result["metric"], "difference", "interval", "verdict"]
        self.table(header, ([each["name"], f"{each['score']:.4f}", *_difference(each)] for each in result["models"]))
        self.say(
            f"\nOn {result['rows']:,} rows. The 95% intervals cover the sampling of rows, and not what other seeds "
            "would have given: for that, use `msdf ablate`."
        )

    def export(self, result: dict[str, Any]) -> None:
        rows = [("Wrote", f"{result['folder']}: {', '.join(result['files'])}")]
        rows += [("Checked", f"in float32 it is within {result['difference']:.0e} of the model, on padded batches")]
        rows += [("Changed", result["change"]["sentence"])] if "change" in result else []
        remark = "Transformers needs trust_remote_code=True and onnxruntime for this model. " * result["remote_code"]
        self.fields([*rows, ("Use", f"{remark}README.md has an example.")])

    def evaluation(self, result: dict[str, Any]) -> None:
        data, (low, high) = result["data"], result["interval"]
        self.fields(
            [
                ("Rows", f"{result['rows']:,} scored of {data['read']:,} read"),
                *(("Note", note) for note in data["notes"]),
            ]
        )
        self.fields(("Dropped", f"{count:,}: {reason}") for reason, count in data["dropped"].items())
        self.table(["score", "value"], ([name, f"{value:.4f}"] for name, value in result["scores"].items()))
        self.say(f"95% interval of {result['metric']}: {low:.4f} to {high:.4f}\n")
        if not result["per_class"]:
            return
        self.table(
            ["class", "precision", "recall", "f1", "rows"],
            (
                [name, *(f"{row[key]:.4f}" for key in ("precision", "recall", "f1")), str(row["support"])]
                for name, row in result["per_class"].items()
            ),
        )


def _data_rows(data: dict[str, Any], tokens: dict[str, Any]) -> list[tuple[str, str]]:
    taken = {"text": data["text_columns"], "label": [data["label_column"]]}
    columns = "; ".join(f"{role} in column {', '.join(map(repr, names))}" for role, names in taken.items())
    said = "|".join(
        rf"Took column '?{re.escape(name)}'? of .* as the {role}\." for role in taken for name in taken[role]
    )
    lengths = ", ".join(
        f"{words} {'about ' * (key in tokens['estimated'])}{tokens[key]:,}"
        for key, words in {"median": "median", "p95": "95% within", "max": "longest"}.items()
    )
    return [
        ("Data", f"{data['source']}: {data['read']:,} rows read; {columns}"),
        *([("Classes", f"{len(data['labels'])}: {_counts(data['labels'], _MOST_CLASSES)}")] if data["labels"] else []),
        ("Splits", _counts(data["splits"])),
        ("Dropped", "; ".join(f"{count:,}: {reason}" for reason, count in data["dropped"].items()) or "nothing"),
        ("Tokens", f"{lengths}; max_length {tokens['max_length']} cuts {tokens['cut']:.1%} of the training texts"),
        *(("Note", note) for note in data["notes"] if not re.fullmatch(said, note)),
    ]


def _trial_rows(plan: dict[str, Any]) -> list[tuple[str, str]]:
    first, searched = plan["first_trial"], plan.get("searched", {})
    shown = {key: first[key] for key in _FIRST_TRIAL if key not in searched}
    rows = [("Encoder", first["model.encoder"]), ("Reference" if "variants" in plan else "Settings", pairs(shown))]
    for key, values in searched.items():
        source = ", from the job" if key in plan["start"] else ""
        rows += [("Searched", f"{key}: {values}" + (f"; first {show(first[key])}{source}" if key in first else ""))]
    rows += [("Pinned", pairs({key: first.get(key, value)})) for key, value in plan.get("pinned", {}).items()]
    for each in plan.get("variants", []):
        rows += [("Variants", f"{each['name']}: {pairs(each['changes']) or 'no change'} (from {each['origin']})")]
    budget = f"{plan['trials']} by `msdf {plan['command']}`"
    if "variants" in plan:
        budget += f" ({len(plan['variants'])} variants x {plan['seeds']} seed{'s' * (plan['seeds'] > 1)}"
        budget += f", after a search of {plan['tune']} for each)" if plan["tune"] else ")"
    if plan.get("minutes"):
        timed = f"as many as fit in {plan['minutes']:g} minutes"
        budget = timed if plan["trials"] == TRIALS_BY_TIME else f"{budget}, or {timed}"
    return [*rows, ("Trials", f"{budget}, judged by {plan.get('split', 'validation')} {plan['metric']}")]


def _scores(scores: dict[str, float], metric: str) -> str:
    return ", ".join(f"{name} {scores[name]:.4f}" for name in dict.fromkeys(["accuracy", metric]) if name in scores)


def _number(value: float | None, form: str = ".4f") -> str:
    return "" if value is None else format(value, form)


def _difference(entry: dict[str, Any]) -> list[str]:
    interval = " to ".join(f"{bound:+.4f}" for bound in entry["interval"] or [])
    return [
        _number(entry["delta"], "+.4f"),
        interval,
        entry["verdict"] + ", equivalent" * bool(entry.get("equivalent")),
    ]


def _verdict_row(variant: dict[str, Any]) -> list[str]:
    return [variant["name"], _number(variant["mean"]), _number(variant["std"]), *_difference(variant)]
