import re
import shutil

import numpy as np
import pandas as pd
import pytest

import msdf
from msdf.errors import UserError
from tests.support.encoders import save_encoder
from tests.support.plans import plan_of, play
from tests.support.whole import finished_trials

RIVALS = {"msdf": {}, "cnn": {"model.arch": "cnn"}, "gat": {"model.arch": "gat"}}
TUNED = {"train": {"lr": 7e-5, "epochs": 9, "frozen_layers": 1}, "model": {"dropout": 0.45, "num_heads": 8}}


@pytest.fixture
def ablation(sample_file, encoder):
    def planned(plan, *overrides, job=None, seeds=1):
        given = [f"data.train={sample_file}", f"model.encoder={encoder}", *overrides]
        return plan_of("ablate", *given, job=job, ablation={"plan": plan, "seeds": seeds})

    return planned


def by_variant(plan, *keys):
    return {trial.variant: tuple(trial.settings.get(key) for key in keys) for trial in play(plan).trials}


def test_variants_share_their_seeds_and_differ_in_nothing_but_their_changes(ablation):
    plan = ablation("components", "seed=10", seeds=2)
    trials = play(plan).trials
    names = ["msdf", "dcu", "vcdm", "bmha", "sum_fusion", "fixed_fusion"]
    assert [(trial.seed, trial.variant) for trial in trials] == [(seed, name) for seed in (10, 11) for name in names]
    assert all(trial.settings == trials[0].settings | trial.params | {"train.seed": trial.seed} for trial in trials)
    assert not any(map(plan.searcher.rungs, trials))


def test_other_architectures_get_their_own_recipes(ablation):
    plan = ablation(RIVALS, job=TUNED)
    assert by_variant(plan, "train.lr", "model.dropout", "train.epochs", "train.frozen_layers", "model.num_heads") == {
        "msdf": (7e-5, 0.45, 9, 1, 8),
        "cnn": (5e-4, 0.3, 9, 1, None),
        "gat": (2e-3, 0.3, 6, 0, 4),
    }
    assert ["own" in variant.origin for variant in plan.searcher.variants] == [False, True, True]


def test_same_recipe_holds_for_fine_tuned_rivals_only(ablation):
    found = by_variant(ablation(RIVALS, "ablation.same_recipe=true", job=TUNED), "train.lr", "model.dropout")
    assert found == {"msdf": (7e-5, 0.45), "cnn": (7e-5, 0.45), "gat": (2e-3, 0.3)}


def test_the_command_line_reaches_a_plan_that_sets_the_architecture(ablation):
    for job in (None, {"model": {"arch": "msdf"}}):
        plan = ablation("hidden_dim", "train.lr=7e-5", "model.alpha=0.2", job=job)
        assert set(by_variant(plan, "train.lr", "model.alpha").values()) == {(7e-5, 0.2)}
    found = by_variant(ablation(RIVALS, "model.filters=7", "train.epochs=1"), "model.filters", "train.epochs")
    assert found == {"msdf": (None, 1), "cnn": (7, 1), "gat": (None, 1)}


def test_a_search_s_best_settings_go_to_its_own_architecture(ablation, quick, tmp_path, in_process):
    msdf.train(*quick, "model.arch=attention_pool", "train.lr=7e-5", "model.alpha=0.9", "train.seed=8", out=tmp_path)
    variants = {"best": None, "narrow": {"model": {"hidden_dim": 8}}, "cls": {"model.arch": "cls"}}
    plan = ablation(variants, f"ablation.start_from={tmp_path}", "train.batch_size=4", job={"train": {"lr": 1}})
    assert by_variant(plan, "train.lr", "model.alpha", "train.batch_size", "train.seed") == {
        "best": (7e-5, 0.9, 4, 0),
        "narrow": (7e-5, 0.9, 4, 0),
        "cls": (5e-4, None, 4, 0),
    }
    assert plan.searcher.variants[0].origin == f"the best settings of {tmp_path}"


def test_a_winners_restarts_are_passed_on_only_with_its_epochs(quick, in_process, tmp_path):
    msdf.train(*quick, "train.epochs=1", "train.restarts=1", out=tmp_path)
    variants = "ablation.plan={best: {}, short: {train.epochs: 2}, scratch: {model.arch: lstm}}"
    plan = plan_of("ablate", *quick[:2], variants, f"ablation.start_from={tmp_path}")
    assert by_variant(plan, "train.restarts") == {"best": (1,), "short": (0,), "scratch": (0,)}


@pytest.mark.slow
def test_after_a_search_seeds_are_fresh_and_another_encoder_has_its_own_recipe(quick, in_process, tmp_path):
    other = save_encoder(tmp_path / "other", hidden_size=24, num_attention_heads=3)
    space = "search.space={train.lr: [7e-5], model.dropout: [0.15], model.num_heads: [16], train.max_length: [5]}"
    search = msdf.tune(*quick, space, "search.confirm_top=1", "search.confirm_seeds=1", out=tmp_path / "search")
    assert {line["seed"] for line in search["history"]} == {0, 1}
    job = [*quick, f"ablation.plan={{same: {{}}, other: {{model.encoder: {other}}}}}", "ablation.seeds=2"]
    job += [f"ablation.start_from={tmp_path}/search"]
    summary = msdf.ablate(*job, out=tmp_path / "out")
    keys = ("train.seed", "train.lr", "model.dropout", "model.num_heads", "train.max_length")
    whole = msdf.check(*quick)["tokens"]["max_length"]
    assert [tuple(trial["settings"][key] for key in keys) for trial in finished_trials(tmp_path / "out").values()] == [
        (seed, *settings) for seed in (2, 3) for settings in [(7e-5, 0.15, 16, 5), (5e-4, 0.3, 3, whole)]
    ]
    assert "its own encoder's rates" in summary["variants"][1]["origin"]

    msdf.tune(*quick, space, "search.confirm_top=1", "search.confirm_seeds=2", out=tmp_path / "search")
    assert msdf.ablate(*job, out=tmp_path / "out")["history"] == summary["history"]


def test_a_sweep_of_two_keys_is_their_cross(ablation):
    plan = ablation({"sweep": {"model.fusion_init": ["0.6", "0.1"], "model.afm": ["l2", "none"]}})
    assert plan.searcher.swept == ["model.fusion_init", "model.afm"]
    assert list(by_variant(plan, "model.fusion_init", "model.afm").items()) == [
        (f"fusion_init={weight}, afm={afm}", (weight, afm)) for weight in (0.6, 0.1) for afm in ("l2", "none")
    ]


def test_a_sweep_of_encoders_fetches_no_other(sample_file, encoder_of):
    encoders = [encoder_of("bert"), encoder_of("distilbert")]
    plan = plan_of("ablate", f"data.train={sample_file}", ablation={"plan": {"sweep": {"model.encoder": encoders}}})
    assert plan.identity and list(plan.tokenized.encoders) == encoders


def test_a_later_command_runs_only_what_is_new(ablation):
    plain, gateless, summed = {}, {"model.afm": "none"}, {"model.fusion": "sum"}
    first = ablation({"a": plain, "b": gateless}, seeds=2)
    later = ablation({"a": plain, "b": summed, "renamed": gateless}, seeds=3)
    trials = play(later, record=play(first)).trials
    assert later.identity == first.identity
    assert [(t.variant, t.seed) for t in trials[4:]] == [("b", 0), ("b", 1), ("a", 2), ("b", 2), ("renamed", 2)]
    assert [trial.variant for trial in later.searcher.relevant(trials)[:4]] == ["a", "renamed"] * 2


def test_a_later_command_retries_what_failed_unless_it_diverged(ablation):
    errors = {"msdf": 0.5, "cnn": "Its worker was lost", "gat": "Diverged: the loss became nan"}
    record = play(ablation(RIVALS), lambda trial: errors[trial.variant])
    assert len(record.trials) == 3
    assert [trial.variant for trial in play(ablation(RIVALS), record=record).trials[3:]] == ["cnn"]


@pytest.mark.parametrize(
    ("plan", "overrides", "said"),
    [
        ("component", [], "Did you mean 'components'?"),
        ({"a": {}}, [], "at least one variant"),
        ({"a": {}, "b": "model.afm=none"}, [], "'b' must hold settings"),
        ({"a": {}, "b": {"model.amf": "none"}}, [], "variant 'b': Unknown key 'model.amf'. Did you mean 'model.afm'?"),
        ({"a": {}, "b": {"model.afm": "off"}}, [], "variant 'b': model.afm is 'off'"),
        ({"a": {}, "b": {"data.max_rows": 9}}, [], "data.max_rows cannot vary"),
        ({"a": {}, "b": {"model.afm": "l2"}}, [], "'a' and 'b' have the same settings"),
        ({"a": {}, "b": {"model.num_heads": 5}}, [], "variant 'b': model.num_heads is 5"),
        ({"sweep": {"train.lr": 1}}, [], "a list of values"),
        ({"sweep": {"train.lr": [1, 2]}, "lr=1": {}}, [], "two variants are named 'lr=1'"),
        ("components", ["model.arch=cls"], "model.branches is an option of msdf"),
        ("components", ["model.filters=8"], "model.filters is an option of cnn"),
        ("components", ["ablation.start_from=nowhere"], "not the folder of a finished study"),
        ("components", ["ablation.split=test", "data.test_share=0"], "needs a test split"),
    ],
)
def test_a_wrong_plan_is_refused_with_the_cause(ablation, plan, overrides, said):
    with pytest.raises(UserError) as raised:
        ablation(plan, *overrides)
    assert said in str(raised.value)


def test_the_test_split_is_sealed_until_asked_for_and_then_needs_no_training(
    quick, in_process, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    plan = "ablation.plan={common: {model.arch: cls}, learns: {train.lr: 3e-3}, still: {train.lr: 1e-9}}"
    sealed = msdf.ablate(*quick, plan, "ablation.seeds=2", "search.metric=accuracy")
    assert sealed["split"] == "validation" and sealed["best"]["test"] is None
    assert "test" not in sealed["floor"] and "test" not in sealed["best"]["per_class"]
    assert "on test" not in capsys.readouterr().out

    monkeypatch.setattr("msdf.runtime.runner.starting", None)
    opened = msdf.ablate(*quick, plan, "ablation.seeds=2", "search.metric=accuracy", "ablation.split=test")
    assert opened["history"] == sealed["history"]
    still = opened["variants"][1]
    row = rf"still +{still['mean']:.4f} .* to .* {still['verdict']}"
    assert re.search(row, capsys.readouterr().out)
    out = tmp_path / opened["out"]
    rows = pd.read_parquet(out / "rows.parquet")
    for summary, split in ((sealed, "validation"), (opened, "test")):
        labels = rows[rows.split == split].label.to_numpy()
        right = [(np.load(out / f"predictions/{n}-{split}.npy").argmax(1) == labels).mean() for n in range(4)]
        assert [each["mean"] for each in summary["variants"]] == pytest.approx(
            [np.mean(right[::2]), np.mean(right[1::2])]
        )


def test_two_encoder_folders_of_one_name_are_refused_for_that(quick, encoder, tmp_path):
    first, second = (shutil.copytree(encoder, tmp_path / run / "final") for run in "ab")
    plan = f"ablation.plan={{a: {{model.encoder: {first}}}, b: {{model.encoder: {second}}}}}"
    with pytest.raises(msdf.UserError, match="have the same name"):
        msdf.check(*quick, plan)
