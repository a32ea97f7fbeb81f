import csv
import io

import pytest
from markdown_it import MarkdownIt

from msdf.analysis.tables import Table, latex, markdown, verdict_csv
from msdf.analysis.verdicts import judge
from msdf.analysis.wording import as_text, one_line, setting
from tests.analysis.studies import ablation


@pytest.mark.parametrize("cell", ["=1+1", "+A1", "-1+1", "@SUM(A1)", " =1", "\t1", "\r1", "＝1", "-1\n=2", "-inf"])
def test_a_formula_becomes_text(cell):
    assert as_text(cell) == f"'{cell}"


@pytest.mark.parametrize("cell", ["-1", "+1", "-0.5", "-.5", "-1e-5", "-", "+", "", "a=b", "好评", "1-2"])
def test_numbers_and_plain_text_stay_as_they_are(cell):
    assert as_text(cell) == cell


def test_the_csv_has_guarded_names_and_unrounded_numbers(tmp_path):
    view = ablation(tmp_path, {'a,"b"\r\n好': 2, "=1+1": 1})
    variants = judge(view)
    reference, other = csv.DictReader(io.StringIO(verdict_csv(view, variants)))
    assert (reference["name"], reference["low"], other["name"]) == ('a,"b" 好', "", "'=1+1")
    assert [float(other["low"]), float(other["high"])] == variants[1]["interval"]


@pytest.mark.parametrize(
    "name", ["a|b", "<b>x</b> &amp;", "*x* _y_ __z__ no_afm", "![a](b) [c](d)", "`x` ~~y~~ $z$", "end\\", "a\\|b"]
)
def test_markdown_renders_a_name_as_it_is(name):
    tokens = MarkdownIt().enable(["table", "strikethrough"]).parse(markdown(Table(["h", "i"], [[name, "1"]])))
    cells = [[(part.type, part.content) for part in token.children] for token in tokens if token.type == "inline"]
    assert cells[2:] == [[("text", name)], [("text", "1")]]


def test_latex_escapes_what_it_would_interpret():
    written = latex(Table(["h", "i"], [[r"[a] \bf{b} & 5% $c_d^e$ #~<--", "−1 ± 2"]]))
    assert (
        r"{[}a{]} \textbackslash{}bf\{b\} \& 5\% \$c\_d\textasciicircum{}e\$ \#\textasciitilde{}\textless{}-{}- "
        r"& $-$1 $\pm$ 2 \\"
    ) in written


def test_settings_read_as_in_a_job_file():
    values = [3e-5, 1.234e-4, 1e-10, 0.5, 100, 100.0, None, True, "cls"]
    assert list(map(setting, values)) == ["3e-5", "1.23e-4", "1e-10", "0.5", "100", "100", "null", "true", "cls"]


def test_long_text_is_cut_by_its_width():
    assert [one_line(text, 6) for text in ("abcdef", "abcdefg", "一二三四")] == ["abcdef", "abcde…", "一二…"]
