import re
from dataclasses import replace
from html.parser import HTMLParser

import matplotlib
import pytest

from msdf.analysis.finding import finding
from msdf.analysis.report import write_report
from msdf.analysis.verdicts import judge
from msdf.analysis.wording import number
from tests.analysis.studies import ablation, empty_view, run, search, with_winner

pytestmark = pytest.mark.filterwarnings("error")


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.links, self.texts = [], [], []
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]

    def handle_data(self, data):
        if self.tags and self.tags[-1] != "style" and data.strip():
            self.texts.append((self.tags[-1], data.strip()))

    def __contains__(self, phrase):
        return phrase in " ".join(" ".join(text for _, text in self.texts).split())

    def of(self, tag):
        return [text for inside, text in self.texts if inside == tag]


def report(view):
    page = Page(write_report(view)[0].read_text(encoding="utf-8"))
    assert page.of("h1") == [finding(view, judge(view))]
    assert all(link.startswith(("#", "data:")) for link in page.links)
    assert not any(re.search(r"\b(nan|None|inf)\b", text) for _, text in page.texts)
    return page


def test_a_search_shows_every_part(tmp_path):
    view = with_winner(search(tmp_path))
    for seed in range(2):
        run(view, 100 + seed, 5.0, seed, params={"train.lr": 0.777}, confirms=view.winner.number)
    page = report(view)
    assert set(page.of("figcaption")) >= {
        *("Macro F1 (%) over time", "Macro F1 (%) against cost", "Training loss", "Fusion weight", "Gate shift"),
        *("train.lr", "model.arch", "model.dropout"),
    }
    assert "model.kept_features" not in page.of("figcaption")  # too few trials have it
    for phrase in ("TF-IDF baseline test", "They may still matter", "2 of 2", "most confident mistakes", "1e-4"):
        assert phrase in page
    assert "best of 24 trials" in page
    assert "0.777" not in page  # a rerun is no point of the search
    assert "row validation" in page
    assert "row test" not in page
    assert [path.name for path in tmp_path.iterdir() if path.is_file()] == ["report.html"]


def test_a_search_in_progress_keeps_test_sealed(tmp_path):
    view = search(tmp_path, 4, status="running", job={"search": {"metric": "loss"}})
    view.trials.append(replace(view.trials[0], number=4, state="running", validation=None, curve=[], started=0.0))
    page = report(view)
    assert "The leader's settings" in page
    assert "Too few trials" in page
    assert "test" not in page.of("td")


def test_one_training_run_gets_the_parts_that_apply(tmp_path):
    view = empty_view(tmp_path, "train", data={"splits": {"train": 300_000}})
    run(view, 0, 2.5)
    page = report(with_winner(view))
    assert page.of("h2") == ["Scores", "Settings", "Learning curves", "Where it goes wrong", "The data"]
    assert "a random 50,000 of the 300,000 training rows" in page


@pytest.mark.parametrize("kind", ["tune", "ablate"])
@pytest.mark.parametrize("state", [None, "running", "pruned", "failed"])
def test_a_study_without_a_result_still_gets_a_page(tmp_path, kind, state):
    view = search(tmp_path, 3) if kind == "tune" else ablation(tmp_path, {"a": 2, "b": 2}, swept=["train.lr"])
    trials = [
        replace(t, state=state, validation=None, curve=[], error="no \udcff memory") for t in view.trials if state
    ]
    page = report(replace(view, trials=trials, baseline={}, data={}, status="stopped"))
    assert "There is no result" in page
    assert ("no ? memory" in page) == (state == "failed")


@pytest.mark.slow
def test_a_thousand_classes_and_two_thousand_trials_keep_the_page_small(tmp_path):
    view = with_winner(search(tmp_path, 2, names=[f"class {index}" for index in range(1000)], rows=1000))
    view.trials.extend(
        replace(view.trials[n % 2], number=n, params={"train.lr": 1e-6 * n, "model.encoder": f"lab/encoder-{n % 9}"})
        for n in range(2, 2000)
    )
    assert "the remaining 984" in report(view)
    assert (tmp_path / "report.html").stat().st_size < 1_000_000


@pytest.mark.parametrize(("split", "other"), [("validation", "test"), ("test", "validation")])
def test_an_ablation_writes_its_tables_on_the_asked_split(tmp_path, split, other):
    view = ablation(tmp_path, {"full": 2.5, "weak": 1}, settings={"split": split})
    paths = write_report(view)
    assert [path.name for path in paths] == ["report.html", "table.csv", "table.md", "table.tex"]
    page, _, *tables = (path.read_text(encoding="utf-8") for path in paths)
    for text in (Page(page), *tables):
        assert f"600 {split} rows" in text
        assert number("macro_f1", view.baseline[split]["macro_f1"]) in text
        assert number("macro_f1", view.baseline[other]["macro_f1"]) not in text


def test_a_crossed_sweep_shows_the_rare_class_beside_the_macro_figure(tmp_path):
    changes = {
        f"{ratio} {remedy}": {"train.imbalance": ratio, "train.remedy": remedy, "train.rare_class": "科技"}
        for ratio in (1, 4)
        for remedy in ("none", "focal")
    }
    swept = ["train.remedy", "train.imbalance"]
    page = report(ablation(tmp_path, dict.fromkeys(["named", *changes], 2), 2, changes, swept=swept))
    assert page.of("figcaption")[:2] == [f"{name} (%) by train.imbalance" for name in ("Macro F1", "Rare-class recall")]
    assert "train.remedy=focal" in page
    assert "null" not in page
    assert page.of("th")[2:4] == ["Macro F1 (%)", "Rare-class recall (%)"]


def test_the_users_matplotlib_settings_neither_reach_the_page_nor_change(tmp_path):
    view = ablation(tmp_path, {"full": 2.5, "weak": 1}, 1)
    plain = write_report(view)[0].read_bytes()
    with matplotlib.rc_context({"text.usetex": True, "font.size": 30}):
        assert write_report(view)[0].read_bytes() == plain
        assert matplotlib.rcParams["font.size"] == 30
