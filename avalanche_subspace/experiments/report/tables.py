"""A table of text as Markdown, LaTeX or CSV, with every cell staying text."""

import re
from collections.abc import Sequence
from typing import Any

import pandas as pd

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


def escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*|<>$~]|(?<=\])\(|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", " ".join(text.split()))


def markdown(rows: Rows) -> str:
    """The first row is the header. Padded, so that it reads well in a terminal too."""
    cells = [[escape_markdown(cell) for cell in row] for row in rows]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])])
    padded = ([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])] for row in cells)
    return "\n".join(f"| {' | '.join(row)} |" for row in padded)


def latex(rows: Rows) -> str:
    header, *body = ([cell.translate(_LATEX) for cell in row] for row in rows)
    # Plain rules, so that the table needs no package.
    rules = [{"selector": rule, "props": ":hline;"} for rule in ("toprule", "midrule", "bottomrule")]
    table = pd.DataFrame(body, columns=header).style.hide().set_table_styles(rules)
    return table.to_latex(column_format="l" + "r" * (len(header) - 1))


def comma_separated(records: Sequence[dict[str, object]]) -> str:
    table = pd.DataFrame([{key: _inert(value) for key, value in record.items()} for record in records])
    return table.to_csv(index=False, lineterminator="\n")


def _inert(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    return f"'{value}" if isinstance(value, str) and value.startswith(tuple("=+-@\t\r")) else value
