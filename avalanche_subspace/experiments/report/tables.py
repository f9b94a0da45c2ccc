"""A table of text as Markdown, LaTeX or CSV, with every cell staying text."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import pandas as pd

from avalanche_subspace.experiments.report.results import mean_and_deviation

Rows = Sequence[Sequence[str]]

_LATEX = str.maketrans(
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


_OPENING = r"""% Compile this file alone, or \input it.
\ifdefined\section\let\subspacetableend\relax\else\def\subspacetableend{\end{document}}
\documentclass{article}\usepackage[paperwidth=50cm,margin=1cm]{geometry}\begin{document}\fi
"""


def escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*|<>$~]|(?<=\])\(|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", " ".join(text.split()))


def markdown(rows: Rows) -> str:
    """The first row is the header. Padded, so that it reads well in a terminal too."""
    cells = [[escape_markdown(cell) for cell in row] for row in rows]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])])
    padded = ([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])] for row in cells)
    return "\n".join(f"| {' | '.join(row)} |" for row in padded)


def spread(values: Iterable[float], scale: float = 100, digits: int = 2) -> str:
    numbers = [number for number in mean_and_deviation(list(values)) if number is not None]
    return " ± ".join(f"{scale * number:.{digits}f}" for number in numbers) or "–"


def latex(rows: Rows, best: Mapping[str, Callable[[Iterable[float]], float]] | None = None) -> str:
    """``best`` has, by column, the function that picks the entry to set in bold."""
    header, *body = ([_in_latex(cell) for cell in row] for row in rows)
    for title, pick in (best or {}).items():
        column = list(rows[0]).index(title)
        means = {
            index: float(row[column].split()[0]) for index, row in enumerate(rows[1:]) if row[column] != "–"
        }
        for index, mean in means.items():
            body[index][column] = (
                rf"\textbf{{{body[index][column]}}}" if mean == pick(means.values()) else body[index][column]
            )
    # Plain rules, so that the table needs no package.
    rules = [{"selector": rule, "props": ":hline;"} for rule in ("toprule", "midrule", "bottomrule")]
    table = pd.DataFrame(body, columns=header).style.hide().set_table_styles(rules)
    return _OPENING + table.to_latex(column_format="l" + "r" * (len(header) - 1)) + "\\subspacetableend\n"


def _in_latex(text: str) -> str:
    """pdfLaTeX knows Latin letters only."""

    def spelled(match: re.Match[str]) -> str:
        name = (
            unicodedata.name(match[0], "")
            .removeprefix("GREEK SMALL LETTER ")
            .lower()
            .replace("lamda", "lambda")
        )
        return (
            f"$\\{name}$"
            if "α" <= match[0] <= "ω" and name.isalpha() and name != "omicron"
            else f"U+{ord(match[0]):04X}"
        )

    return re.sub(r"[^ -~À-ÏÑ-Ýß-ïñ-ý]", spelled, " ".join(text.split()).translate(_LATEX))


def comma_separated(records: Sequence[dict[str, object]]) -> str:
    table = pd.DataFrame([{key: _inert(value) for key, value in record.items()} for record in records])
    return table.to_csv(index=False, lineterminator="\n")


def _inert(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    return f"'{value}" if isinstance(value, str) and value.startswith(tuple("=+-@\t\r")) else value
