"""The addresses that `msdf ui` prints, on MLflow's own server. All the studies share one store."""

import itertools
import re
import subprocess
import sys
import time
from types import SimpleNamespace

import psutil
import pytest

import msdf
from msdf.files import read_json
from msdf.search.folder import StudyFolder
from msdf.tracking.ui import open_ui
from msdf.tracking.views import comparison_page
from tests.support.in_process import at, starting
from tests.support.whole import finished_trials, runs_of

pytestmark = pytest.mark.slow
SPACE = "search.space={train.lr: {low: 1e-5, high: 1e-2, log: true}, model.dropout: {low: 0.1, high: 0.5}}"
SCORE = "achieved.macro_f1"
ROWS = """() => {
  const rows = [];
  for (const cell of document.querySelectorAll('.ag-row .ag-cell')) {
    (rows[cell.parentNode.getAttribute('row-index')] ??= {})[cell.getAttribute('col-id')] = cell.innerText.trim();
  }
  return rows;
}"""


def addresses(text):
    return re.findall(r"http://\S+", text)


def fail():
    raise RuntimeError("planted")


@pytest.fixture(scope="module")
def served(browser, deep, tmp_path_factory):
    """A search with complete, pruned and failed trials, under `msdf ui`."""
    out = tmp_path_factory.mktemp("served") / "reviews"
    with pytest.MonkeyPatch.context() as patch, at(2, "started", fail):
        patch.setattr("msdf.runtime.runner.starting", starting)
        summary = msdf.tune(*deep, SPACE, "search.trials=7", "train.epochs=3", out=out, quiet=True)
    with psutil.Popen([sys.executable, "-m", "msdf", "ui", str(out)], stdout=subprocess.PIPE, text=True) as ui:
        try:
            printed = addresses("".join(itertools.takewhile(lambda line: "Ctrl-C" not in line, ui.stdout)))
            yield SimpleNamespace(summary=summary, printed=printed, uri=printed[0].split("/#")[0])
        finally:
            ui.terminate()


def table(page, address, count):
    """The rows of the table of runs, each by the last part of its columns' names."""
    page.goto(address)
    page.wait_for_selector(f".ag-row[row-index='{count - 1}'] a")
    return [
        {re.sub(r".*`(.*)`|.*-(.*)", r"\1\2", key): cell for key, cell in row.items()} for row in page.evaluate(ROWS)
    ]


def axes(page):
    """What the parallel-coordinates plot draws, by axis."""
    page.wait_for_selector(".pcp-plot .axis-title")
    return {axis["label"]: axis for axis in page.evaluate("document.querySelector('.pcp-plot').data[0].dimensions")}


def in_store(served, verb, *settings):
    return verb(*settings, f"tracking.uri={served.uri}", quiet=True)


def printed_for(out):
    open_ui(StudyFolder(out), None, (lines := []).append)
    return addresses(" ".join(lines))


def test_the_address_opens_on_the_trials_best_first_and_compare_draws_the_winner_on_top(served, page):
    summary, rows = served.summary, table(page, served.printed[0], 7)
    names, scores = [row["Run Name"].split("\n")[-1] for row in rows], [float(row[SCORE]) for row in rows]
    assert (names[0], scores[0]) == (f"trial {summary['best']['trial']}", summary["best"]["validation"]["macro_f1"])
    assert [row["msdf.winner"] for row in rows] == ["true", *"------"]
    assert scores[:-1] == sorted(scores[:-1], reverse=True) and rows[-1]["msdf.state"] == "failed"
    assert float(rows[0]["train.lr"]) == summary["best"]["params"]["train.lr"]
    pruned = {
        f"trial {n}": t["curve"][-1]["probe"]
        for n, t in finished_trials(summary["out"]).items()
        if t["state"] == "pruned"
    }
    assert pruned and pruned.items() <= dict(zip(names, scores, strict=True)).items()

    page.locator(".ag-header-select-all:visible input").first.click()
    page.get_by_role("button", name="Compare").click()
    drawn = axes(page)
    assert list(drawn) == ["model.dropout", "train.lr", SCORE]
    assert drawn[SCORE]["values"] == pytest.approx(scores, nan_ok=True)


def test_the_second_address_is_the_comparison_of_the_scored_trials(served, page):
    page.goto(served.printed[1])
    scores = axes(page)[SCORE]["values"]
    assert len(scores) == 6 and max(scores) == scores[0] == served.summary["best"]["validation"]["macro_f1"]


def test_an_ablation_in_the_same_store_has_its_own_view_and_an_axis_of_variants(
    served, page, deep, in_process, tmp_path
):
    plan = "ablation.plan={full: {}, plain: {model.arch: cls}}"
    summary = in_store(served, msdf.ablate, *deep, plan, "ablation.seeds=2", "search.metric=loss", f"out={tmp_path}/a")
    trials, comparison = printed_for(tmp_path / "a")
    rows = table(page, trials, 4)
    expected = sorted((line["validation"]["loss"], line["variant"]) for line in summary["history"])
    assert [(float(row["achieved.loss"]), row["ablation.variant"]) for row in rows] == expected
    page.goto(comparison)
    drawn = axes(page)
    assert drawn["ablation.variant"]["ticktext"] == ["full", "plain"]
    assert drawn["achieved.loss"]["values"] == [loss for loss, _ in expected]


def test_a_running_search_shows_its_leader_and_compares_with_another(served, page, deep, in_process, tmp_path):
    out, seen = tmp_path / "running", []

    def look():
        while not (out / "mlflow_runs.json").exists() or len(read_json(out / "mlflow_runs.json")["runs"]) < 3:
            time.sleep(0.1)
        seen.extend(table(page, printed_for(out)[0], 3))
        page.screenshot(path=tmp_path / "running.png")

    with at(2, "started", look):
        in_store(served, msdf.tune, *deep, SPACE, "search.trials=3", "search.prune=false", f"out={out}")
    assert [row["msdf.state"] for row in seen] == ["complete", "complete", "running"]
    assert [row[SCORE] for row in seen if row["msdf.winner"] == "true"] == [seen[0][SCORE]]

    winners = [
        run for each in (out, served.summary["out"]) for run in runs_of(each)[1] if "msdf.winner" in run.data.tags
    ]
    page.goto(served.uri + comparison_page(winners[0].info.experiment_id, [run.info.run_id for run in winners]))
    assert axes(page)[SCORE]["values"] == [run.data.metrics["validation.macro_f1"] for run in winners]
    names = page.locator("tr", has_text="msdf.study_name").locator("td").all_inner_texts()
    assert names == ["running", "reviews"]
