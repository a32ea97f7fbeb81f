"""What each MLflow run says, as plain values."""

import platform
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import msdf
from msdf.config.base import Settings
from msdf.config.schema import ModelConfig
from msdf.config.secrets import public
from msdf.search.plan import Plan
from msdf.search.view import Trial

STATUS = {
    "running": "RUNNING",
    "complete": "FINISHED",
    "finished": "FINISHED",
    "pruned": "KILLED",
    "stopped": "KILLED",
    "failed": "FAILED",
}
_LIBRARIES = ("torch", "transformers", "tokenizers", "ray", "optuna", "mlflow", "numpy")

Point = tuple[str, float, float, int]  # key, value, Unix time, step


def versions() -> dict[str, str]:
    found = {"msdf": msdf.__version__, "python": platform.python_version()}
    for name in _LIBRARIES:
        try:
            found[name] = version(name)
        except PackageNotFoundError:  # mlflow-skinny, for one, goes by another name
            continue
    return found


def provenance(plan: Plan) -> dict[str, str]:
    tags = {"data.fingerprint": plan.tokenized.corpus.fingerprint, "mlflow.source.name": f"msdf {plan.searcher.kind}"}
    return tags | {f"version.{name}": number for name, number in versions().items()}


def encoder_revision(plan: Plan, settings: Settings) -> dict[str, str]:
    source = ModelConfig.model_construct(encoder=settings["model.encoder"], revision=settings["model.revision"]).source
    view = plan.tokenized.encoders.get(source)  # none for a run of an ablation's earlier plan
    return {"encoder.revision": view.encoder.revision} if view else {}


def study_params(plan: Plan) -> Settings:
    """The settings that hold for the whole study. A param cannot change, so budgets are left out."""
    varied = {key for variant in plan.searcher.variants for key in variant.changes}
    varied |= set(plan.searcher.outline().get("searched", {}))
    settings = plan.job.settings("seed", "data") | plan.searcher.first.settings("model", "train")
    kept = {key: value for key, value in public(settings).items() if key not in varied and value is not None}
    return kept | {"search.metric": plan.job.search.metric}


def run_name(trial: Trial) -> str:
    if trial.variant is not None:
        return f"{trial.variant}, seed {trial.seed}"
    return f"trial {trial.number}" + ("" if trial.confirms is None else f" (repeats {trial.confirms})")


def curve_points(trial: Trial, metric: str, after_step: int) -> list[Point]:
    points = []
    for point in trial.curve:
        values = {"train_loss": point["train_loss"], **point.get("signals", {})}
        if "probe" in point:
            values[f"probe_{metric}"] = point["probe"]
        if scores := point.get("validation"):
            values |= {f"validation_{name}": scores[name] for name in (metric, "accuracy", "loss")}
        if point["step"] > after_step:
            points += [(f"curve.{name}", value, point["time"], point["step"]) for name, value in values.items()]
    return points


def _scores(prefix: str, scores: dict[str, float] | None) -> dict[str, float]:
    return {f"{prefix}.{name}": value for name, value in (scores or {}).items()}


def final_points(trial: Trial) -> list[Point]:
    costs = {"duration_s": trial.seconds, "best_epoch": trial.best_epoch, "inference_ms": trial.inference_ms}
    values = _scores("validation", trial.validation) | {key: value for key, value in costs.items() if value is not None}
    return [(key, value, trial.started + trial.seconds, 0) for key, value in values.items()]


def study_points(summary: dict[str, Any], now: float) -> list[Point]:
    best = summary.get("best") or {}
    values = _scores("best.validation", best.get("validation")) | _scores("best.test", best.get("test"))
    return [(key, value, now, 0) for key, value in (values | _scores("trials", summary.get("trials"))).items()]
