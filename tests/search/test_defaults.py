"""What the data and the kind of study choose, and the frozen encoder as a baseline."""

import pyarrow.parquet as pq
import pytest
from sklearn.metrics import log_loss

import msdf
from msdf.config.documents import PLANS, shipped_names
from msdf.runtime.nodes import Nodes
from msdf.runtime.sizing import size_for
from msdf.search.controller import Controller
from msdf.search.folder import StudyFolder
from msdf.search.storage import Storage
from tests.support.encoders import save_encoder
from tests.support.plans import plan_of
from tests.support.samples import sample_rows, write_rows


def probes_of(plan):
    return {settings["model.linear_probe"] for settings in plan.searcher._settings.values()}


@pytest.mark.parametrize(
    ("rows", "settings", "probe", "epochs"),
    [
        (300, [], True, 4),  # 31 steps, at 8 an epoch
        (300, ["model.linear_probe=false"], False, 8),
        (300, ["model.arch=cls", "train.epochs=2"], False, 2),
        (1500, [], True, 3),
        (3000, [], False, 3),
    ],
)
def test_the_recipe_follows_the_rows(encoder, tmp_path, rows, settings, probe, epochs):
    data = write_rows(tmp_path / "rows.csv", sample_rows(rows))
    first = msdf.check(f"data.train={data}", f"model.encoder={encoder}", *settings)["first_trial"]
    assert (first["model.linear_probe"], first["train.epochs"]) == (probe, epochs)


def test_plenty_of_rows_shorten_only_a_larger_encoders_training(encoder, tmp_path):
    def epochs(rows, *settings):
        data = write_rows(tmp_path / "rows.csv", sample_rows(rows))
        return msdf.check(f"data.train={data}", *settings, command="train")["first_trial"]["train.epochs"]

    larger = f"model.encoder={save_encoder(tmp_path / 'larger', hidden_size=328)}"
    assert (epochs(14_000, larger), epochs(16_000, larger)) == (3, 2)  # 4,000 training rows a class lie between
    assert epochs(16_000, f"model.encoder={encoder}") == epochs(16_000, larger, "train.lora_rank=2") == 3
    assert epochs(16_000, larger, "model.arch=lstm") == 5


def test_the_papers_plans_and_comparisons_of_heads_have_no_probe(quick):
    for name in set(shipped_names(PLANS)) - {"chinese_baselines", "layers"}:  # which need other encoders
        assert probes_of(plan_of("ablate", *quick, f"ablation.plan={name}")) == {False}, name
    heads = "ablation.plan={a: {}, b: {model.arch: cls}}"
    assert probes_of(plan_of("ablate", *quick, heads)) == {False}
    assert probes_of(plan_of("ablate", *quick, heads, "model.linear_probe=true")) == {True}
    assert probes_of(plan_of("ablate", *quick, "ablation.plan={a: {}, b: {model.linear_probe: false}}")) == {
        True,
        False,
    }
    assert probes_of(plan_of("ablate", *quick, "ablation.plan=baselines", "model.linear_probe=true")) == {True, False}
    assert not plan_of("tune", *quick, "search.space=architectures").searcher.first.model.linear_probe
    with pytest.raises(msdf.UserError, match="trained from scratch"):
        msdf.check(*quick, "model.arch=lstm", "model.linear_probe=true")


def test_neither_the_probe_nor_the_batch_size_changes_a_variants_epochs(quick):
    plan = "ablation.plan={a: {}, b: {model.linear_probe: false}, c: {train.batch_size: 8}}"
    runs = plan_of("ablate", *quick[:2], plan).searcher._settings.values()
    assert {settings["train.epochs"] for settings in runs} == {8}


def test_the_frozen_encoder_is_a_baseline_and_the_saved_model_is_the_one_that_was_scored(quick, in_process, tmp_path):
    summary = msdf.train(*quick, out=tmp_path, quiet=True)
    assert summary["frozen_encoder"].keys() == summary["floor"].keys() == {"validation", "test"}
    assert "Frozen encoder" in (tmp_path / "report.html").read_text()
    rows = [row for row in pq.read_table(tmp_path / "rows.parquet").to_pylist() if row["split"] == "validation"]
    chances = msdf.load(tmp_path).predict_proba([row["text"] for row in rows])
    assert log_loss([row["label"] for row in rows], chances) == pytest.approx(
        summary["best"]["validation"]["loss"], abs=1e-4
    )


@pytest.mark.parametrize(
    ("settings", "trials"),
    [
        ([], 20),
        (["search.minutes=5"], 1000),
        (["search.minutes=5", "search.trials=7"], 7),
        (["search.minutes=5", "search.confirm_top=1"], 23),
    ],
)
def test_minutes_alone_are_the_whole_budget(quick, settings, trials):
    assert msdf.check(*quick, *settings)["trials"] == trials


def test_no_work_goes_on_that_would_overrun_the_minutes(quick, tmp_path):
    plan, folder, storage = (
        plan_of("tune", *quick, "search.minutes=10"),
        StudyFolder(tmp_path),
        Storage(None, "macro_f1"),
    )
    folder.begin({})

    def after(seconds, trains_here=False):
        folder.update_header(seconds=seconds)
        return Controller(plan.job, plan.searcher, storage, folder, trains_here=trains_here)

    after(0).next_trial()
    assert not after(9999).is_late({"seconds_left": 50})  # there is no model yet
    storage.finish(0, "complete", validation={"macro_f1": 0.5}, seconds=100, inference_ms=1000)
    # Ending takes 10 s, and 30 more each for the test rows and for the average's validation rows.
    assert after(425).has_next() and not after(435).has_next()
    assert not after(500).is_late({"seconds_left": 25}) and after(500).is_late({"seconds_left": 35})
    # A refit takes 112.5 s, and 30 more to check it. It comes before another trial, as long as it fits.
    assert after(285, True).has_next() and not after(290, True).has_next()
    assert not after(400, True).close()
    folder.update_header(closing={})
    assert after(390, True).close()
    assert after(400, True).close() and not after(0, True).has_next()  # the same command again ends the same way


def test_short_minutes_go_to_fewer_trials_with_more_cores(quick):
    plans = [plan_of("tune", *quick, f"search.minutes={minutes}") for minutes in ("null", 10, 1e-6)]
    assert [size_for(plan, [Nodes(10, 0, 1e12, 1, True)]).cpus for plan in plans] == [2, 2, 10]
