"""Formats tables as Markdown, LaTeX or CSV, and escapes the user's text in them."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import pandas as pd

from avalanche_subspace.experiments.report.intervals import mean_and_deviation

Rows = Sequence[Sequence[str]]

# The cell for a value that does not exist.
MISSING = "–"

_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "|": r"\textbar{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "±": r"$\pm$",
        "–": "--",
    }
)
# Anything but the Latin letters and ASCII signs that pdfLaTeX typesets without a package.
_NOT_IN_LATEX = re.compile(r"[^ -~À-ÏÑ-Ýß-ïñ-ý]")
_LATEX_PREAMBLE = r"""% Compile this file alone, or \input it.
\ifdefined\section\let\subspacetableend\relax\else\def\subspacetableend{\end{document}}
\documentclass{article}\usepackage[paperwidth=50cm,margin=1cm]{geometry}\begin{document}\fi
"""
_MARKDOWN_SYNTAX = re.compile(
    r"""
    [\\`*|<>$~]       # Signs that always have a meaning.
    | (?<=\])\(       # The parenthesis that would make a link.
    | (?<![^\W_])_    # An underscore at the start of a word,
    | _(?![^\W_])     # or at its end.
    """,
    re.VERBOSE,
)


def escape_markdown(text: str) -> str:
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", _on_one_line(text))


def _on_one_line(text: str) -> str:
    return " ".join(text.split())


def bullet_list(lines: Iterable[str]) -> str:
    return "\n".join(f"- {escape_markdown(line)}" for line in lines)


def markdown(rows: Rows) -> str:
    """Format a table whose first row is the header. Cells are padded, so that it reads well in a terminal."""
    cells = [[escape_markdown(cell) for cell in row] for row in rows]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    # The first column is aligned left, and the others right.
    cells.insert(1, ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])])
    padded = ([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])] for row in cells)
    return "\n".join(f"| {' | '.join(row)} |" for row in padded)


def mean_cell(values: Iterable[float], scale: float = 100, digits: int = 2) -> str:
    """Format values as mean ± standard deviation, by default in percent."""
    numbers = [number for number in mean_and_deviation(values) if number is not None]
    return " ± ".join(f"{scale * number:.{digits}f}" for number in numbers) or MISSING


def latex(rows: Rows, best: Mapping[str, Callable[[Iterable[float]], float]]) -> str:
    """Format a table for LaTeX. ``best`` maps column titles to ``min`` or ``max``, whose choice is bold."""
    header, *body = ([_escape_latex(cell) for cell in row] for row in rows)
    for title, choose in best.items():
        column = list(rows[0]).index(title)
        cells = [row[column] for row in rows[1:]]
        means = {index: float(cell.split()[0]) for index, cell in enumerate(cells) if cell != MISSING}
        for index, mean in means.items():
            if mean == choose(means.values()):
                body[index][column] = rf"\textbf{{{body[index][column]}}}"
    # Plain rules, so that the table needs no package.
    rules = [{"selector": rule, "props": ":hline;"} for rule in ("toprule", "midrule", "bottomrule")]
    table = pd.DataFrame(body, columns=header).style.hide().set_table_styles(rules)
    tabular = table.to_latex(column_format="l" + "r" * (len(header) - 1))
    return _LATEX_PREAMBLE + tabular + "\\subspacetableend\n"


def _escape_latex(text: str) -> str:
    escaped = _on_one_line(text).translate(_LATEX_ESCAPES)
    return _NOT_IN_LATEX.sub(lambda match: _spell_for_latex(match[0]), escaped)


def _spell_for_latex(character: str) -> str:
    """Write a lowercase Greek letter as its math command, and any other character as its code point."""
    name = unicodedata.name(character, "").removeprefix("GREEK SMALL LETTER ").lower()
    name = name.replace("lamda", "lambda")  # Unicode spells it without the b.
    if "α" <= character <= "ω" and name.isalpha() and name != "omicron":  # LaTeX has no omicron.
        return f"$\\{name}$"
    return f"U+{ord(character):04X}"


def comma_separated(records: Sequence[dict[str, object]]) -> str:
    rows = [{key: _escape_formula(value) for key, value in record.items()} for record in records]
    return pd.DataFrame(rows).to_csv(index=False, lineterminator="\n")


def _escape_formula(value: Any) -> Any:
    """Quote text that a spreadsheet would otherwise run as a formula."""
    if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")):
        return f"'{value}"
    return value
