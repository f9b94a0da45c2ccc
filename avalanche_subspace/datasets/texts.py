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
from avalanche_subspace.datasets.splits import Description, class_stream, digest_of_arrays, listed, remark

_SEPARATORS, _TITLE_LINES = ",;\t|", 50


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
    """Two CSV files, each with a header. A sample is a text's token ids, padded to ``max_length``.

    ``tokenizer`` is a name on Hugging Face, or a folder. Classes are numbered in sorted order. The files are
    in UTF-8 or UTF-16, with commas, semicolons or tabs. Titles above the header, empty rows and repeated
    headers are skipped.
    """
    from transformers import AutoTokenizer  # An extra.

    check_counts(max_length=max_length)
    tables = [_read(Path(file), text_column, label_column) for file in (train_file, test_file)]
    names, encode = (
        np.unique(np.concatenate([labels for _, labels in tables])),
        AutoTokenizer.from_pretrained(tokenizer),
    )
    _refuse_twins(names.tolist())
    datasets: list[Any] = []
    for file, (texts, labels) in zip((train_file, test_file), tables, strict=True):
        if too_long := sum(len(ids) > max_length for ids in encode(texts)["input_ids"]):
            remark(f"{too_long:,} texts of {file} are cut to max_length={max_length} tokens.")
        tokens = encode(texts, padding="max_length", truncation=True, max_length=max_length)["input_ids"]
        targets = np.searchsorted(names, labels).tolist()
        datasets.append(TensorDataset(torch.tensor(tokens), torch.tensor(targets)))
        datasets[-1].targets = targets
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


def _read(file: Path, text_column: str, label_column: str) -> tuple[list[str], list[str]]:
    columns = {"text_column": text_column, "label_column": label_column}
    try:
        content = file.read_text(json.detect_encoding(file.read_bytes()))
    except UnicodeDecodeError as error:
        raise ValueError(f"{file} is not in UTF-8 or UTF-16. Save it as CSV UTF-8. {error}") from error
    above, separator = _header(file, content, columns)
    try:
        rows = io.StringIO(content[above:])
        table = pd.read_csv(rows, sep=separator, header=None, dtype=str, keep_default_na=False).fillna("")
    except pd.errors.ParserError as error:
        raise ValueError(
            f"{file}: a row has more fields than the header, or a quote is not closed. Put texts with "
            f"{separator!r} in quotes. Counting from the header: {error}"
        ) from error
    table = table.map(lambda field: unicodedata.normalize("NFC", field).replace("\xa0", " "))
    folded = table.map(lambda field: _folded(field.lstrip("\ufeff")))
    places = [folded.columns[folded.iloc[0] == _folded(name)] for name in columns.values()]
    if any(len(place) != 1 for place in places):
        raise ValueError(f"{file}: its header must have {text_column!r} and {label_column!r} once each")
    # Files that were joined repeat the header.
    table = table[(folded != folded.iloc[0]).any(axis=1) & (folded != "").any(axis=1)]
    if table.empty:
        raise ValueError(f"{file} has no rows under its header")
    texts, labels = table[places[0][0]], table[places[1][0]].str.strip()
    for name, values in ((text_column, texts), (label_column, labels)):
        if len(empty := table.index[values.str.strip() == ""]):
            raise ValueError(f"{file}: {name} is empty in the records {listed(empty)}")
    known = set(labels)
    for record, text in texts[texts.str.contains("\n")].items():
        if any(
            separator in line and not known.isdisjoint(line.split(separator)) for line in text.splitlines()
        ):
            raise ValueError(
                f"{file}: record {record} has a stray quote, and has swallowed the lines after it"
            )
    return texts.tolist(), labels.tolist()


def _header(file: Path, content: str, columns: dict[str, str]) -> tuple[int, str]:
    """Where the first line that names both columns begins, and what separates them there."""
    wanted, found = set(map(_folded, columns.values())), list[str]()
    for line in islice(re.finditer(r".+", content), _TITLE_LINES):
        for separator in _SEPARATORS:
            names = [name.strip().strip('"') for name in line[0].split(separator)]
            if wanted <= set(map(_folded, names)):
                return line.start(), separator
            found = names if len(found) < 2 and len(names) > len(found) else found
    if not found:
        raise ValueError(f"{file} is empty")
    key = next(
        (key for key, name in columns.items() if _folded(name) not in map(_folded, found)), "text_column"
    )
    raise ValueError(f"{key}: {file} has no column {columns[key]!r}. It has {listed(found)}")


def _folded(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def _refuse_twins(names: Sequence[str]) -> None:
    seen: dict[str, str] = {}
    for name in names:
        if (twin := seen.setdefault(_folded(name), name)) != name:
            raise ValueError(
                f"The labels {twin!r} and {name!r} differ only in case or spacing. Spell them alike."
            )
