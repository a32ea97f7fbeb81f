"""The pages of MLflow's interface that show one study: its trials, best first, and their comparison."""

import json
from collections.abc import Iterable
from typing import Any
from urllib.parse import quote

from msdf.tasks.task import find_metric

WINNER_TAG, VARIANT_PARAM = "msdf.winner", "ablation.variant"
_TRAINING = "workflowType=machine_learning"  # or the menus are those for generative models
MOST_COMPARED = 50  # the page fetches each run by itself, and more lines would hide each other


def common_metric(metric: str) -> str:
    """A comparison opens on the first metric that all its runs have, so this name sorts before the others."""
    return f"achieved.{metric}"


def view_tag(parent_id: str) -> str:
    """The experiment's tag for a view, as the interface's own Share button writes one."""
    return f"mlflow.sharedViewState.{parent_id}"


def trials_view(parent: Any, metric: str, keys: Iterable[str], has_winner: bool) -> str:
    score = f"metrics.`{common_metric(metric)}`"
    tags = [WINNER_TAG] * has_winner + ["msdf.state"]
    columns = [score, *(f"tags.`{tag}`" for tag in tags), *(f"params.`{key}`" for key in keys)]
    state = {
        "searchFilter": f"tags.`mlflow.parentRunId` = '{parent.info.run_id}'",
        "orderByKey": score,
        "orderByAsc": find_metric(metric).mode == "min",
        "selectedColumns": columns,
        "columnOrder": columns,
        "columnWidths": {column: 30 + 7 * len(column.split("`")[1]) for column in columns},
    }
    return json.dumps({"name": parent.info.run_name, "createdAt": parent.info.start_time, "state": json.dumps(state)})


def trials_page(experiment_id: str, view: str | None = None) -> str:
    return f"/#/experiments/{experiment_id}/runs" + (f"?viewStateShareKey={view}&{_TRAINING}" if view else "")


def comparison_page(experiment_id: str, run_ids: list[str]) -> str:
    runs, experiments = (quote(json.dumps(each, separators=(",", ":")), ",") for each in (run_ids, [experiment_id]))
    return f"/#/compare-runs?runs={runs}&experiments={experiments}&{_TRAINING}"
