import math

import pytest

from msdf.errors import UserError
from tests.support.encoders import save_encoder
from tests.support.plans import plan_of, play
from tests.support.samples import sample_rows, write_rows


@pytest.fixture
def search(deep):
    def planned(space, *overrides, trials=12, job=None):
        return plan_of("tune", *deep, *overrides, job=job, search={"space": space, "trials": trials})

    return planned


def drawn(plan, key):
    return [trial.settings.get(key) for trial in play(plan).trials]


def test_the_first_trial_is_the_recipe_and_the_rest_stay_in_range(search):
    trials = play(search("msdf")).trials
    recipe = {"train.lr": 5e-4, "train.head_lr": 1e-3, "model.dropout": 0.3, "model.fusion_init": 0.6}
    assert trials[0].params.items() >= (recipe | {"model.num_heads": 4}).items()
    assert len({(trial.params["train.lr"], trial.params["train.head_lr"]) for trial in trials}) == 12
    assert all(2e-4 <= trial.params["train.lr"] <= 2.5e-3 for trial in trials)
    assert all(trial.settings.items() >= trial.params.items() for trial in trials)


def test_a_key_on_the_command_line_is_pinned(search):
    plan = search("msdf", "train.lr=0.01", job={"train": {"lr": 0.5}})
    assert set(drawn(plan, "train.lr")) == {0.01}
    assert "train.lr" in plan.outline()["pinned"] and "train.lr" not in plan.outline()["searched"]


@pytest.mark.filterwarnings("ignore:Fixed parameter")
def test_a_job_file_s_value_is_the_first_trial_s_even_outside_the_range(search):
    plan = search("msdf", job={"train": {"lr": "1e-6"}, "model": {"num_heads": "32"}})
    trials = play(plan, lambda trial: -abs(math.log(trial.params["train.lr"] / 5e-4))).trials
    assert [trial.params["train.lr"] for trial in trials[:2]] == [1e-6, 5e-4]
    assert [trial.params["model.num_heads"] for trial in trials[:2]] == [32, 4]
    assert all(2e-4 <= trial.params["train.lr"] <= 2.5e-3 for trial in trials[1:])
    assert plan.outline()["start"] == {"train.lr": 1e-6, "model.num_heads": 32}


@pytest.mark.parametrize(
    ("heads", "overrides", "fitting"),
    [
        ([3, 4, 12, 16, 64], [], {4, 16}),
        ([3, 4, 64], ["model.layers=concat_last_four"], {4, 64}),
        ({"low": 2, "high": 12}, [], {2, 4, 8}),
    ],
)
def test_heads_divide_the_width(search, heads, overrides, fitting):
    assert set(drawn(search({"model.num_heads": heads}, *overrides), "model.num_heads")) == fitting


def test_lengths_differ_in_what_they_cut(search):
    assert sorted(drawn(search({"train.max_length": [8, 32, 64, 4096]}), "train.max_length")) == [8, 32]


def test_coverage_gives_the_least_lengths_that_keep_those_shares_whole(search, tmp_path):
    rows = sample_rows()
    files = [
        f"data.{name}={write_rows(tmp_path / f'{name}.csv', part)}"
        for name, part in (("train", rows[:200]), ("validation", rows[200:]))
    ]
    plan = search({"train.max_length": {"coverage": [0.5, 0.9]}}, *files, "data.test_share=0")
    lengths = sorted(len(text.split()) + 2 for text, _ in rows[:200])
    assert sorted(drawn(plan, "train.max_length")) == [lengths[99], lengths[179]]


def test_a_conditional_key_is_drawn_only_where_its_condition_holds(search):
    space = {
        "train": {
            "remedy": ["none", "focal"],
            "focal_gamma": {"low": "0.5", "high": "1.5", "when": {"train.remedy": "focal"}},
        }
    }
    trials = play(search(space)).trials
    assert len(trials) == 12
    assert [trial.params for trial in trials if "train.focal_gamma" not in trial.params] == [{"train.remedy": "none"}]


def test_a_key_whose_condition_cannot_hold_keeps_the_job_s_value(search):
    plan = search("msdf", "model.fusion=fixed", job={"train": {"fusion_lr": 0.5}}, trials=3)
    assert "train.fusion_lr" not in plan.outline()["searched"]
    assert drawn(plan, "train.fusion_lr") == [0.5] * 3


@pytest.mark.filterwarnings("ignore:Fixed parameter")
@pytest.mark.parametrize(
    ("space", "job", "size"),
    [
        ({"model.afm": ["l1", "l2", "none"], "train.weight_decay": [0, "0.0", 0.1]}, None, 6),
        ({"model.dropout": {"low": 0.1, "high": 0.95, "step": 0.1}}, None, 9),
        ({"train.patience": {"low": 1, "high": 10, "step": 2}, "train.clip": [None, 1]}, None, 10),
        ({"train.patience": {"low": 1, "high": 8, "log": True}}, {"train": {"patience": 20}}, 9),
        ({"model.arch": ["cls", "cnn"], "model.filters": [8, 16, 32]}, None, 4),
    ],
)
def test_a_finite_space_is_tried_once_and_ends(search, space, job, size):
    trials = play(search(space, trials=50, job=job), lambda trial: -trial.number).trials
    rounded = {str({key: f"{value!s:.8}" for key, value in trial.params.items()}) for trial in trials}
    assert len(trials) == len(rounded) == len({trial.key for trial in trials}) == size


def test_a_large_finite_space_does_not_repeat_its_best_point(search):
    space = {"train.remedy": ["none", "focal"], "train.patience": [1, 2]}
    space["train.focal_gamma"] = {"low": 0, "high": 5, "step": 0.001, "when": {"train.remedy": "focal"}}
    trials = play(search(space, trials=25), lambda trial: trial.params["train.remedy"] == "none").trials
    assert len({trial.key for trial in trials}) == 25


def test_across_architectures_each_has_its_own_keys_and_rates(search):
    space = {
        "train.lr": {"low": 0.5, "high": 2, "log": True, "relative": True},
        "model.layers": {"choices": ["last", "sum_all"], "when": {"model.arch": "cnn"}},
        "model.arch": ["cnn", "lstm"],
        "model.rnn_size": [8, 16],
    }
    trials = play(search(space, "model.filters=7", trials=20)).trials
    by_arch = {arch: [t for t in trials if t.params["model.arch"] == arch] for arch in ("cnn", "lstm")}
    assert all(by_arch.values()) and all(trial.state == "complete" for trial in trials)
    for trial in by_arch["cnn"]:
        assert 2.5e-4 <= trial.params["train.lr"] <= 1e-3 and trial.settings["model.filters"] == 7
        assert "model.rnn_size" not in trial.settings
    for trial in by_arch["lstm"]:
        assert 1e-3 <= trial.params["train.lr"] <= 4e-3 and "model.layers" not in trial.params


def test_across_encoders_the_space_fits_them_all_and_fetches_no_other(sample_file, encoder, tmp_path):
    other = save_encoder(tmp_path / "narrow", hidden_size=24, num_attention_heads=2, max_position_embeddings=12)
    space = tmp_path / "space.yaml"
    space.write_text(
        f"model.arch: [msdf]\nmodel.encoder: [{encoder}, narrow]\n"
        "model.num_heads: [3, 8, 16]\ntrain.max_length: [8, 64]"
    )
    plan = plan_of("tune", f"data.train={sample_file}", f"search.space={space}")
    keys = ("model.encoder", "model.num_heads", "train.max_length")
    found = {tuple(trial.settings[key] for key in keys) for trial in play(plan).trials}
    assert found == {(name, 8, length) for name in (encoder, other) for length in (8, 12)}
    assert set(plan.tokenized.encoders) == {encoder, other}


def test_values_that_clash_fail_their_trial_alone(search):
    trials = play(search({"model.conv_channels": [8, 64], "model.kept_features": [4, 32]})).trials
    (failed,) = [trial for trial in trials if trial.state == "failed"]
    assert len(trials) == 4 and "cannot be more than" in failed.error
    assert failed.params == {"model.conv_channels": 8, "model.kept_features": 32}


@pytest.mark.parametrize(
    ("space", "said"),
    [
        ("mdsf", "Did you mean 'msdf'?"),
        ("attention_pool", "model.hidden_dim is an option of attention_pool, and model.arch is msdf"),
        ({}, "no keys"),
        ({"dropout": [0.1]}, "Did you mean 'model.dropout'?"),
        ({"seed": [1, 2]}, "seed cannot vary"),
        ({"train.lr": {"min": 1, "max": 2}}, "train.lr.min: no such field. A key takes choices, coverage, low"),
        ({"train.lr": {"low": 2, "high": 1}}, "below its high"),
        ({"train.lr": []}, "at least 1"),
        ({"train.warmup": {"low": 0, "high": 0.5, "log": True}}, "above 0"),
        ({"train.lr": {"choices": [1], "log": True}}, "go with low and high"),
        ({"model.dropout": {"low": 0, "high": 1}}, "less than 1"),
        ({"model.dropout": {"low": 1, "high": 4, "relative": True}}, "less than 1"),
        ({"model.afm": {"low": 0, "high": 1}}, "not a number"),
        ({"model.afm": ["l3"]}, "'l2', 'l1' or 'none'"),
        ({"model.arch": ["cls", "rnn"]}, "no architecture 'rnn'"),
        ({"model.arch": {"low": 0, "high": 1}}, "not a number"),
        ({"train.patience": {"low": 1, "high": 3, "step": 0.5}}, "whole number"),
        ({"train.patience": {"low": 1, "high": 3, "relative": True}}, "can be relative"),
        ({"train.patience": {"coverage": [0.5]}}, "coverage chooses train.max_length"),
        ({"train.lr": {"choices": [1], "when": {"model.afm": "l1"}}, "model.afm": ["l1"]}, "must come before"),
        ({"train.lr": {"choices": [1], "when": {"model.fusoin": "sum"}}}, "Did you mean 'model.fusion'?"),
        ({"model.num_heads": [3, 12]}, "divides the width 32"),
        ({"train.frozen_layers": [0, 9]}, "has 4 layers"),
        ({"train.epochs": [1, 2]}, "use `msdf train`"),
    ],
)
def test_a_wrong_space_is_refused_with_the_cause(search, space, said):
    with pytest.raises(UserError) as raised:
        search(space)
    assert said in str(raised.value)
