"""A benchmark from labelled texts in CSV files."""

import io
import json
import re
import unicodedata
from collections.abc import Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch.utils.data import TensorDataset

from avalanche_subspace.core.checks import check_counts
from avalanche_subspace.datasets.splits import (
    Description,
    class_stream,
    digest_of_arrays,
    format_list,
    warn_about_data,
)

# The separators that spreadsheets export with, in the order in which they are tried.
_SEPARATORS = ",;\t|"
# The header is looked for in this many non-empty lines, since an export may put titles above it.
_MAX_HEADER_LINES = 50


def SplitText(
    train_file: str | Path,
    test_file: str | Path,
    n_experiences: int,
    *,
    tokenizer: str,
    text_column: str = "text",
    label_column: str = "category",
    max_length: int = 64,
    return_task_id: bool = False,
    seed: int | None = None,
    fixed_class_order: Sequence[int] | None = None,
    first_experience_classes: int | None = None,
) -> Any:
    """A benchmark that splits the classes of labelled texts into experiences.

    Both files are CSV files with a header. A sample is a text's token ids, padded to ``max_length``.

    ``tokenizer`` is a name on Hugging Face, or a folder. Classes are numbered in sorted order. The files are
    in UTF-8 or UTF-16, with commas, semicolons or tabs. Titles above the header, empty rows and repeated
    headers are skipped.
    """
    from transformers import AutoTokenizer  # An optional dependency.

    check_counts(max_length=max_length)
    tables = [_read_csv(Path(file), text_column, label_column) for file in (train_file, test_file)]
    names = np.unique(np.concatenate([labels for _, labels in tables]))
    encode = AutoTokenizer.from_pretrained(tokenizer)
    _check_distinct_labels(names.tolist())
    datasets = []
    for file, (texts, labels) in zip((train_file, test_file), tables, strict=True):
        too_long = sum(len(ids) > max_length for ids in encode(texts)["input_ids"])
        if too_long:
            warn_about_data(f"{too_long:,} texts of {file} are cut to max_length={max_length} tokens.")
        tokens = encode(texts, padding="max_length", truncation=True, max_length=max_length)["input_ids"]
        targets = np.searchsorted(names, labels).tolist()
        dataset: Any = TensorDataset(torch.tensor(tokens), torch.tensor(targets))
        dataset.targets = targets
        datasets.append(dataset)
    fingerprint = partial(digest_of_arrays, [tensor.numpy() for each in datasets for tensor in each.tensors])
    return class_stream(
        datasets[0],
        datasets[1],
        Description(names.tolist(), fingerprint=fingerprint),
        n_experiences=n_experiences,
        return_task_id=return_task_id,
        seed=seed,
        fixed_class_order=fixed_class_order,
        first_experience_classes=first_experience_classes,
    )


def _read_csv(file: Path, text_column: str, label_column: str) -> tuple[list[str], list[str]]:
    """Read the texts and labels of a CSV file."""
    try:
        content = file.read_text(json.detect_encoding(file.read_bytes()))
    except UnicodeDecodeError as error:
        raise ValueError(f"{file} is not in UTF-8 or UTF-16. Save it as CSV UTF-8. {error}") from error
    header_start, separator = _find_header(file, content, text_column, label_column)
    try:
        rows = io.StringIO(content[header_start:])
        table = pd.read_csv(rows, sep=separator, header=None, dtype=str, keep_default_na=False).fillna("")
    except pd.errors.ParserError as error:
        raise ValueError(
            f"{file}: a row has more fields than the header, or a quote is not closed. Put texts with "
            f"{separator!r} in quotes. Counting from the header: {error}"
        ) from error
    table = table.map(lambda field: unicodedata.normalize("NFC", field).replace("\xa0", " "))
    # Files that were concatenated repeat the header, and perhaps the byte order mark before it.
    canonical = table.map(lambda field: _canonical(field.lstrip("\ufeff")))
    header = canonical.iloc[0]
    text_matches = canonical.columns[header == _canonical(text_column)]
    label_matches = canonical.columns[header == _canonical(label_column)]
    if len(text_matches) != 1 or len(label_matches) != 1:
        raise ValueError(f"{file}: its header must have {text_column!r} and {label_column!r} once each")
    is_header = (canonical == header).all(axis=1)
    is_blank = (canonical == "").all(axis=1)
    table = table[~is_header & ~is_blank]
    if table.empty:
        raise ValueError(f"{file} has no rows under its header")
    texts = table[text_matches[0]]
    labels = table[label_matches[0]].str.strip()
    for name, values in ((text_column, texts), (label_column, labels)):
        empty = table.index[values.str.strip() == ""]
        if len(empty):
            raise ValueError(f"{file}: {name} is empty in the records {format_list(empty)}")
    _check_no_stray_quote(file, texts, set(labels), separator)
    return texts.tolist(), labels.tolist()


def _check_no_stray_quote(file: Path, texts: pd.Series, labels: set[str], separator: str) -> None:
    """Raise an error if a text has a line that looks like a record of its own, with a label as a field."""
    for record, text in texts[texts.str.contains("\n")].items():
        for line in text.splitlines():
            if separator in line and not labels.isdisjoint(line.split(separator)):
                raise ValueError(
                    f"{file}: record {record} has a stray quote, and has swallowed the lines after it"
                )


def _find_header(file: Path, content: str, text_column: str, label_column: str) -> tuple[int, str]:
    """Find the first line that names both columns, and return its offset in ``content`` and its separator."""
    wanted = {_canonical(text_column), _canonical(label_column)}
    likely_header: list[str] = []  # For the error message: the first line with several fields.
    for line in islice(re.finditer(r".+", content), _MAX_HEADER_LINES):
        for separator in _SEPARATORS:
            names = [name.strip().strip('"') for name in line[0].split(separator)]
            if wanted <= set(map(_canonical, names)):
                return line.start(), separator
            if len(likely_header) < 2 and len(names) > len(likely_header):
                likely_header = names
    if not likely_header:
        raise ValueError(f"{file} is empty")
    has_text_column = _canonical(text_column) in map(_canonical, likely_header)
    argument = "label_column" if has_text_column else "text_column"
    missing = label_column if has_text_column else text_column
    raise ValueError(f"{argument}: {file} has no column {missing!r}. It has {format_list(likely_header)}")


def _canonical(name: str) -> str:
    """A form of ``name`` for comparisons that ignore case, spacing and Unicode variants."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def _check_distinct_labels(names: Sequence[str]) -> None:
    first_spellings: dict[str, str] = {}
    for name in names:
        first = first_spellings.setdefault(_canonical(name), name)
        if first != name:
            raise ValueError(
                f"The labels {first!r} and {name!r} differ only in case or spacing. Spell them alike."
            )
