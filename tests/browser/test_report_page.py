"""The written report, as a browser lays it out."""

from dataclasses import replace

import pytest

from msdf.analysis.report import write_report
from tests.analysis.studies import ablation, search, with_rivals, with_winner

MARKUP = ["</svg><script>document.title=1</script>", "<img src=x>{{ 7*7 }}", r"$\frac$ & $x^2$", "好评 <!--"]
ENGLISH = [f"balance_not_updated_after_a_cheque_or_a_cash_deposit_at_branch_{number}" for number in range(77)]
CHINESE = [f"银行卡在境外自动取款机取现后余额没有及时更新并且被重复扣款第{number}类" for number in range(77)]

FAULTS = """() => {
  const faults = [], width = document.documentElement.clientWidth, say = (what, e) => faults.push(what + e.textContent);
  for (const details of document.querySelectorAll('details')) details.open = true;
  for (const element of document.querySelectorAll('body, body *:not(svg, svg *, code, bdi, b, span)')) {
    if (element.scrollWidth > element.clientWidth + 1) say('too narrow for: ', element);
  }
  for (const element of document.querySelectorAll('td, th, svg text, bdi, code, dd, li')) {
    const box = element.getBoundingClientRect(), scale = element.getScreenCTM?.() ?? {a: 1, b: 0};
    if (box.left < 0 || box.right > width) say('off the page: ', element);
    if (element.textContent.length > 20 && box.height > 1.5 * box.width) say('squeezed: ', element);
    if (parseFloat(getComputedStyle(element).fontSize) * Math.hypot(scale.a, scale.b) < 10) say('small: ', element);
  }
  for (const svg of document.querySelectorAll('svg')) {
    const texts = [...svg.querySelectorAll('text')], boxes = texts.map(text => text.getBoundingClientRect());
    boxes.forEach((a, i) => boxes.slice(i + 1).forEach(b => {
      const across = a.left < b.right && b.left < a.right;
      if (across && a.top + 3 < b.bottom && b.top + 3 < a.bottom) say('under another: ', texts[i]);
    }));
  }
  return faults.map(fault => fault.slice(0, 80));
}"""


def wide_search(out, names):
    view = search(out, 30, names=names, rows=1540)
    for number, trial in enumerate(view.trials):
        more = {"model.encoder": f"a-laboratory/{names[number % 3]}", "train.head_lr": 1e-4 * (1 + 7 * number % 30)}
        more |= {f"train.{key}": number % 4 / 10 for key in ("warmup", "weight_decay", "token_dropout")}
        view.trials[number] = replace(trial, params=trial.params | more)
    return with_rivals(with_winner(view))


def wide_ablation(out, names):
    changes = {name: {"model.encoder": name} for name in names[:5]}
    skills = dict(zip(changes, [2.5, 2.5, 1.5, 3.2, 2.4], strict=True))
    return ablation(out, skills, 3, changes, swept=["model.encoder"], names=names)


@pytest.mark.parametrize("names", [ENGLISH, CHINESE], ids=["english", "chinese"])
@pytest.mark.parametrize("study", [wide_search, wide_ablation])
def test_nothing_is_cut_off_hidden_or_too_small_to_read(page, tmp_path, study, names):
    page.goto(write_report(study(tmp_path, names))[0].as_uri())
    for width in (390, 600, 768, 900, 1400):
        page.set_viewport_size({"width": width, "height": 900})
        assert page.evaluate(FAULTS) == [], width
    labels = page.locator("bdi").all_inner_texts()
    assert len(labels) == (16 if study is wide_search else 5) and set(labels) <= set(names)
    assert all(name in page.inner_text("main") for name in (names if study is wide_search else names[:5]))


def test_the_first_screen_has_the_score_the_gains_and_the_winning_settings(page, tmp_path):
    view = with_rivals(with_winner(search(tmp_path)), first=2.55, floor=1.0)
    page.goto(write_report(view)[0].as_uri())
    first, floor = page.locator("header .gains li").all_inner_texts()
    assert "the first trial" in first and "within noise" in first
    assert floor.startswith("better") and "TF-IDF" in floor and "more than noise" in floor
    assert [code.split("=")[0] for code in page.locator("header code").all_inner_texts()] == list(view.winner.params)
    assert page.locator("header").bounding_box()["height"] < 500


def test_a_running_search_claims_no_winner_and_no_test_score(page, tmp_path):
    page.set_viewport_size({"width": 390, "height": 900})
    page.goto(write_report(search(tmp_path, 7, status="running"))[0].as_uri())
    opening = page.inner_text("header")
    assert "So far" in opening and "The leader is trial" in opening and "on test" not in opening
    assert page.evaluate(FAULTS) == []


@pytest.mark.parametrize("kind", ["tune", "ablate"])
def test_markup_in_texts_and_labels_stays_text(page, tmp_path, kind):
    if kind == "tune":
        view = with_winner(search(tmp_path, 3, names=MARKUP, text=" ".join(MARKUP)))
        view.trials.append(replace(view.trials[0], number=3, state="failed", error="".join(MARKUP)))
    else:
        changes = {name: {"model.encoder": name} for name in MARKUP}
        view = ablation(tmp_path, dict.fromkeys(MARKUP, 2), 2, changes, swept=["model.encoder"])
    page.goto(write_report(view)[0].as_uri())
    assert page.locator("script, img").count() == 0
    assert set(MARKUP) <= set(page.locator("td").all_text_contents())
    assert page.locator("bdi").all_inner_texts() == MARKUP
    assert page.locator("h2").last.inner_text() == "The data"
    assert page.title() == f"{tmp_path.name} · msdf"
