import unicodedata

import pytest

from avalanche_subspace.datasets.texts import _check_distinct_labels, _read_csv

CLEAN = 'text,category\ncoffee,café\n"lost, help",card\ntea,café\n'


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        CLEAN.replace(",c", ";c").replace('"', "").encode(),
        CLEAN.replace(",c", "\tc").encode(),
        ("sep=,\nExported, by me\n\n" + CLEAN + ",\n\n").encode(),
        CLEAN.replace("tea", "text,category\ntea").encode(),
        CLEAN.replace("text,category", '"Text", Category').encode(),
        unicodedata.normalize("NFD", CLEAN).encode(),
    ],
)
def test_a_file_as_spreadsheets_save_it_gives_the_clean_samples(tmp_path, content):
    (tmp_path / "t.csv").write_bytes(content)
    assert _read_csv(tmp_path / "t.csv", "text", "category") == (
        ["coffee", "lost, help", "tea"],
        ["café", "card", "café"],
    )


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (CLEAN.encode("cp1252"), "UTF-8"),
        (b"text,category\n", "no rows"),
        (b"", "is empty"),
        (b"text,label\na,b\n", "no column 'category'"),
        (CLEAN.replace('"', "").encode(), "more fields"),
        (b'text,category\n"a,x\nb,y\nc",x\nd,y\n', "stray quote"),
    ],
)
def test_what_is_ambiguous_is_named(tmp_path, content, words):
    (tmp_path / "t.csv").write_bytes(content)
    with pytest.raises(ValueError, match=words):
        _read_csv(tmp_path / "t.csv", "text", "category")


def test_labels_that_differ_in_case_only_are_refused():
    with pytest.raises(ValueError, match="differ only in case"):
        _check_distinct_labels(["Card", "card"])
