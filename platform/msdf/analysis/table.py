"""A table of plain text, and its Markdown and LaTeX forms, in which every cell stays text."""

import re
from dataclasses import dataclass

from msdf.analysis.wording import MINUS, MISSING

# An underscore inside a word means nothing in Markdown, and names are full of them.
_MARKDOWN_SPECIAL = re.compile(r"[\\`*\[\]|~$@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")
_HTML_ESCAPES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})
_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {character: f"{{{character}}}" for character in "[]*"}  # or the line break before a row would take them
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "`": r"\textasciigrave{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "±": r"$\pm$", MINUS: "$-$", MISSING: "--"}
)


@dataclass(frozen=True)
class Table:
    header: list[str]
    rows: list[list[str]]
    text_columns: tuple[int, ...] = (0,)  # the others hold numbers, and align right
    marked: int | None = None  # the row that stands out
    caption: str = ""


def markdown(table: Table) -> str:
    rule = [":--" if column in table.text_columns else "--:" for column in range(len(table.header))]
    header, *rows = ([_markdown_text(cell) for cell in row] for row in (table.header, *table.rows))
    lines = [f"| {' | '.join(row)} |" for row in (header, rule, *rows)]
    return "\n".join([*lines, "", _markdown_text(table.caption), ""])


def latex(table: Table) -> str:
    alignment = "".join("l" if column in table.text_columns else "r" for column in range(len(table.header)))
    header, *rows = (" & ".join(map(_latex_text, row)) + r" \\" for row in (table.header, *table.rows))
    lines = [
        r"% Needs \usepackage{booktabs}. Chinese names need XeLaTeX or LuaLaTeX with ctex.",
        r"\begin{table}",
        r"\centering\small",
        rf"\caption{{{_latex_text(table.caption)}}}",
        rf"\begin{{tabular}}{{{alignment}}}",
        *(r"\toprule", header, r"\midrule", *rows, r"\bottomrule"),
        r"\end{tabular}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def _markdown_text(text: str) -> str:
    return _MARKDOWN_SPECIAL.sub(r"\\\g<0>", text).translate(_HTML_ESCAPES)


def _latex_text(text: str) -> str:
    parts = re.split("(?<=-)(?=-)", text)  # two hyphens would be set as one dash
    return "{}".join(part.translate(_LATEX_ESCAPES) for part in parts)
