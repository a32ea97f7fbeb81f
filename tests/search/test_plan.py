import shutil

import pytest

from msdf.config.documents import JOBS, PLANS, SPACES, shipped_names
from msdf.errors import UserError
from tests.support.encoders import save_encoder
from tests.support.plans import plan_of, play
from tests.support.samples import sample_rows, write_rows


def test_different_commands_get_different_folders(deep, encoder_of, tmp_path):
    namesake = write_rows(tmp_path / "sample.csv", sample_rows(seed=1))
    archs = "search.space={model.arch: [cls, cnn, lstm]}"
    commands = [
        ["train"],
        ["train", "train.lr=1e-3"],
        ["train", "seed=1"],
        ["train", f"data.train={namesake}"],
        ["train", "data.max_rows=100"],
        ["train", f"model.encoder={encoder_of('distilbert')}"],
        ["train", "search.metric=loss"],
        ["tune"],
        ["tune", "train.lr=2e-4"],
        ["tune", "search.trials=3"],
        ["tune", "search.prune=false"],
        ["tune", archs],
        ["tune", archs, "model.filters=8"],
        ["ablate"],
        ["ablate", "ablation.seeds=2"],
        ["ablate", "ablation.plan=layers"],
    ]
    outs = [plan_of(verb, *deep, *rest).out for verb, *rest in commands]
    assert len(set(outs)) == len(commands)
    assert outs[0].parent.name == "runs" and outs[0].name.startswith("sample-train-")
    assert outs[7] == plan_of("tune", *reversed(deep), "resources.concurrent_trials=2").out


def test_moved_files_are_the_same_study(quick, sample_file, encoder, tmp_path):
    data, model = shutil.copy(sample_file, tmp_path), shutil.copytree(encoder, tmp_path / encoder.rpartition("/")[2])
    moved = plan_of("tune", *quick, f"data.train={data}", f"model.encoder={model}")
    assert moved.identity == plan_of("tune", *quick).identity


def test_open_keys_follow_the_encoder_and_the_data(quick, tmp_path):
    rows = [(f"{'rain ' * (100 if n == 0 else 8)}{n % 10} {n // 10 % 10} {n // 100}", n % 3 > 0) for n in range(300)]
    data = f"data.train={write_rows(tmp_path / 'rows.csv', rows)}"
    larger = save_encoder(tmp_path / "larger", hidden_size=768, num_hidden_layers=1, num_attention_heads=12)
    first = plan_of("train", *quick, data, f"model.encoder={larger}", "seed=3", "train.imbalance=2").searcher.first
    assert (first.train.lr, first.train.max_length, first.model.options.num_heads) == (1e-4, 13, 12)
    assert (first.train.seed, first.train.rare_class) == (3, "False")


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        (["model.num_heads=12"], "These do: 1, 2, 4, 8, 16, 32."),
        (["train.max_length=512"], "takes 256"),
        (["model.arch=lstm", "model.layers=sum_all"], "trained from scratch"),
        (["train.rare_class=tools"], "Did you mean 'tool'?"),
    ],
)
def test_what_the_encoder_or_the_data_cannot_do_is_refused(quick, overrides, said):
    with pytest.raises(UserError) as raised:
        plan_of("train", *quick, *overrides)
    assert said in str(raised.value)


@pytest.mark.parametrize("name", shipped_names(SPACES))
def test_a_shipped_space_gives_trials_that_can_be_built(quick, name):
    arch = ["model.arch=attention_pool"] * (name == "attention_pool")
    trials = play(plan_of("tune", *quick, *arch, f"search.space={name}", "search.trials=10")).trials
    assert len({trial.key for trial in trials if trial.state == "complete"}) == 10


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    """A working directory in which the hub's names are folders, with the papers' data files beside them."""
    home = tmp_path_factory.mktemp("hub")
    for name in ("google-bert/bert-base-chinese", "google-bert/bert-base-uncased", "hfl/chinese-roberta-wwm-ext"):
        save_encoder(home / name, hidden_size=24)
    save_encoder(home / "sentence-transformers/all-MiniLM-L6-v2")
    rows, classes = sample_rows(), ["fruit", "tool", "weather"]
    for folder in ("data/thucnews", "fancyzhx/ag_news"):
        (home / folder).mkdir(parents=True)
    for index, split in enumerate(("train", "dev", "test")):
        part = rows[100 * index :][:100]
        (home / f"data/thucnews/{split}.txt").write_text("".join(f"{t}\t{classes.index(c)}\n" for t, c in part))
        write_rows(home / f"fancyzhx/ag_news/{split}.csv", part)
    (home / "data/thucnews/class.txt").write_text("\n".join(classes))
    (home / "toutiao_cat_data.txt").write_text("".join(f"1_!_2_!_{label}_!_{text}_!_\n" for text, label in rows))
    write_rows(home / "waimai_10k.csv", rows)
    return home


@pytest.mark.parametrize("name", shipped_names(PLANS))
def test_a_shipped_plan_gives_distinct_runs(deep, name, hub, monkeypatch):
    monkeypatch.chdir(hub)
    plan = plan_of("ablate", *deep, f"ablation.plan={name}", "ablation.seeds=1")
    assert len({trial.key for trial in play(plan).trials}) == len(plan.searcher.variants) >= 5


@pytest.mark.parametrize("name", shipped_names(JOBS))
def test_a_shipped_job_plans(name, hub, monkeypatch):
    monkeypatch.chdir(hub)
    searches = name in ("demo", "gpu_search")
    outline = plan_of("tune" if searches else "ablate", job=name).outline()
    assert outline["trials"] >= 16 and outline.get("split") == (None if searches else "test")


@pytest.mark.parametrize(
    ("name", "length", "dropout", "heads"),
    [
        *((name, 38, 0.5, 12) for name in ("thucnews", "thucnews_layers", "thucnews_components")),
        ("toutiao", 40, 0.5, 12),
        ("reviews", 138, 0.4, 8),
    ],
)
def test_every_row_of_zhou_s_tables_has_the_paper_s_settings(name, length, dropout, heads, hub, monkeypatch):
    monkeypatch.chdir(hub)
    trials = play(plan_of("ablate", "ablation.seeds=1", job=name)).trials
    paper = dict.fromkeys(["train.lr", "train.head_lr", "train.fusion_lr"], 1e-5)
    paper |= {"train.batch_size": 64, "train.epochs": 16, "train.max_length": length, "model.dropout": dropout}
    assert all(trial.settings.items() >= paper.items() for trial in trials)
    assert (trials[0].settings["model.num_heads"], trials[0].settings["model.kept_features"]) == (heads, 33)
