"""A benchmark from labelled texts in CSV files."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch.utils.data import TensorDataset

from avalanche_subspace._checks import check_counts
from avalanche_subspace.datasets.splits import Description, class_stream, digest_of_arrays, listed, remark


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
    """Two CSV files in UTF-8, each with a header. A sample is a text's token ids, padded to ``max_length``.

    ``tokenizer`` is a name on Hugging Face, or a folder. Classes are numbered in sorted order.
    """
    from transformers import AutoTokenizer  # An extra.

    check_counts(max_length=max_length)
    tables = [_read(Path(file), text_column, label_column) for file in (train_file, test_file)]
    names, encode = (
        np.unique(np.concatenate([labels for _, labels in tables])),
        AutoTokenizer.from_pretrained(tokenizer),
    )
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
    table = pd.read_csv(file, dtype=str, keep_default_na=False)
    if not isinstance(table.index, pd.RangeIndex):
        raise ValueError(
            f"{file}: its rows have more fields than its header. Put texts with commas in quotes."
        )
    for key, column in (("text_column", text_column), ("label_column", label_column)):
        if column not in table:
            raise ValueError(f"{key}: {file} has no column {column!r}. It has {listed(table)}")
        if len(empty := table.index[table[column].fillna("").str.strip() == ""]):
            raise ValueError(f"{file}: {column} is empty in the records {listed(empty + 1)}")
    return table[text_column].tolist(), table[label_column].str.strip().tolist()
