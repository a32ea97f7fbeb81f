"""What the page of an ablation shows."""

from typing import Any

from msdf.analysis import ablation_tables
from msdf.analysis.plots.canvas import FULL, HALF, PALETTE
from msdf.analysis.plots.curves import Bundle, curve_plots
from msdf.analysis.plots.forest import forest_plot
from msdf.analysis.plots.sweep import sweep_plot
from msdf.analysis.verdicts import Judged, rare_classes
from msdf.analysis.wording import one_line
from msdf.search.view import StudyView


def ablation_page(view: StudyView, variants: list[Judged]) -> dict[str, Any]:
    metrics = ablation_tables.shown_metrics(view, variants)
    sweeps = [sweep_plot(view, variants, metric, FULL if len(metrics) == 1 else HALF) for metric in metrics]
    bundles = [
        Bundle(one_line(variant.name), color, [trial for trial in view.trials if trial.variant == variant.name])
        for variant, color in zip(view.variants, PALETTE, strict=False)
    ]
    return {
        "forest": forest_plot(variants, metrics[0]),
        "verdicts": ablation_tables.verdict_table(view, variants),
        "rare_classes": sorted(rare_classes(view)) if "rare_recall" in metrics else [],
        "sweeps": [plot for plot in sweeps if plot],
        "scores": ablation_tables.score_table(view, variants) if any(v["scores"] for v in variants) else None,
        "origins": ablation_tables.origin_table(variants),
        "curves": curve_plots(bundles, metrics[0]),
        "variants_with_curves": len(bundles),
        "reference_settings": next((trial.settings for trial in bundles[0].trials), {}) if bundles else {},
    }
