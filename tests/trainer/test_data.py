import csv
import io
import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import ByT5Tokenizer

from trainer import InputError
from trainer.data import tokens
from trainer.data.order import read_rows, shuffled

IDS = np.arange(5, 125)
BYTES = ByT5Tokenizer()
DOCUMENTS = ['He said "no", twice;\nthen left.', "naïve 日本語 مرحبا \u2028", "NA", "007", " indented"]


def read(path, vocabulary=384, column="text", dtype=None, seq_len=10, tokenizer=BYTES):
    options = tokens.DataOptions(tokenizer, column, dtype, path.parent / "tokens")
    return tokens.open_data(path, options, vocabulary, seq_len)


def decoded(path, **options):
    """ByT5's ids are bytes plus 3, and 1 ends a document."""
    return bytes(0 if token == 1 else token - 3 for token in read(path, **options).open()[:].tolist()).decode()


def test_every_format_of_ids_gives_the_same(tmp_path):
    np.save(tmp_path / "flat.npy", IDS.astype(">i4"))
    np.save(tmp_path / "rows.npy", IDS.reshape(-1, 20))
    IDS.astype("<u2").tofile(tmp_path / "narrow.bin")
    IDS.astype("<u4").tofile(tmp_path / "wide.bin")
    files = [read(tmp_path / name) for name in ("flat.npy", "rows.npy", "narrow.bin")]
    files += [read(tmp_path / "wide.bin", dtype="uint32"), read(tmp_path / "wide.bin", 100_000)]
    assert [file.open()[:].tolist() for file in files] == [IDS.tolist()] * 5
    assert len({file.fingerprint for file in files}) == 1
    with pytest.raises(InputError, match="probably wider"):
        read(tmp_path / "wide.bin")


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (IDS + 100, "ids.npy: has the token id 224, but the model's ids are 0 to 130"),
        (-IDS, "token id -124"),
        (IDS / 2, "float64"),
        (IDS[:3], "has 3 tokens"),
        (IDS.reshape(-1, 15), "rows of 15 tokens"),
        (IDS.astype(object), "cannot be read"),
    ],
)
def test_bad_ids_are_refused(tmp_path, array, cause):
    np.save(path := tmp_path / "ids.npy", array)
    with pytest.raises(InputError, match=cause):
        read(path, 131)


def table(separator, **options):
    text = io.StringIO()
    rows = [["id", "text"], *enumerate(DOCUMENTS[:2]), [], ["", ""], *enumerate(DOCUMENTS[2:])]
    csv.writer(text, delimiter=separator, lineterminator="\n", **options).writerows(rows)
    return text.getvalue()


def lines(**options):
    rows = [{"id": 1, "text": text} for text in [*DOCUMENTS[:2], None, "", *DOCUMENTS[2:]]]
    return "\n\n".join(json.dumps(row, **options) for row in rows)


PACKED = "".join(f"{text}\0" for text in DOCUMENTS)
SAVED = {
    "plain.txt": ("\n\n".join(DOCUMENTS), "\n\n".join(DOCUMENTS)),
    "escaped.jsonl": (lines(), PACKED),
    "raw.JSONL": (lines(ensure_ascii=False), PACKED),
    "comma.csv": (table(","), PACKED),
    "semicolon.csv": ("\n" + table(";"), PACKED),
    "quoted.csv": (table("|", quoting=csv.QUOTE_ALL), PACKED),
    "tab.tsv": (table("\t"), PACKED),
    "excel.csv": ("sep=;\n" + table(";").replace("id;text", "ID;Text"), PACKED),
    "joined.csv": (table(",") * 2, PACKED * 2),
    "spaced.csv": ('id, text\n1, "first, of two"\n2, second,,\n', "first, of two\0second\0"),
}


@pytest.mark.parametrize("name", SAVED)
def test_text_reads_the_same_however_it_was_saved(tmp_path, name):
    path, (content, expected) = tmp_path / name, SAVED[name]
    for options in (
        {"encoding": "utf-8"},
        {"encoding": "utf-8-sig", "newline": "\r\n"},
        {"encoding": "utf-8", "newline": "\r"},
    ):
        path.write_text(content, **options)
        assert decoded(path) == expected
    for encoding in ("cp1252", "utf-16", "utf-16-le"):
        path.write_text(f"{content}é", encoding=encoding, errors="replace")
        with pytest.raises(InputError, match="Save it as UTF-8"):
            read(path)


def test_parquet(tmp_path):
    pd.DataFrame({"id": range(6), "body": [None, *DOCUMENTS]}).to_parquet(path := tmp_path / "data.parquet")
    assert decoded(path, column="body") == PACKED
    with pytest.raises(InputError, match=r"no column 'text'. Its columns are \['id', 'body'\]"):
        read(path)
    with pytest.raises(InputError, match="row 1: id is 0, which is not text"):
        read(path, column="id")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        (
            "a.jsonl",
            '{"text": "a"}\n{"id": 1, "body": "b"}',
            "line 2 has no column 'text'. Its columns are ['id', 'body']",
        ),
        ("a.jsonl", '{"text": "a"}\n{"text": "b', "line 2 is not JSON"),
        ("a.jsonl", '[{"text": "a"}]', "line 1 holds a list"),
        ("a.jsonl", '{"text": ["a"]}', "text is ['a'], which is not text"),
        ("a.jsonl", '{"text": "\\ud800"}', "line 1: text is not valid Unicode"),
        ("a.jsonl", "", "has 0 tokens"),
        ("a.csv", "id;body\n1;a", "Its columns are ['id', 'body']"),
        ("a.csv", "", "has no column 'text'"),
        ("a.csv", "text,text\na,b", "2 columns called 'text'"),
        ("a.csv", "text\nfine\none, two", "line 3: it has 2 fields, and the header 1"),
        ("a.csv", 'id,text\n1,"never closed\n2,b', "unexpected end of data"),
        ("a.tsv", 'id\ttext\n1\t"Hello\n2\tmiddle\n3\t6 ft 2"', "line 4: a quote that opens on an earlier line"),
        ("a.parquet", "text\na", "cannot be read as Parquet"),
    ],
)
def test_a_bad_table_is_refused_with_its_cause(tmp_path, name, content, cause):
    (path := tmp_path / name).write_text(content)
    with pytest.raises(InputError) as refusal:
        read(path)
    assert str(refusal.value).startswith(str(path)) and cause in str(refusal.value)


def test_text_is_tokenised_once_and_again_when_it_changes(tmp_path, monkeypatch):
    calls, tokenize = [], tokens.tokenize
    monkeypatch.setattr(tokens, "tokenize", lambda *args: calls.append(tokenize(*args)))
    (path := tmp_path / "text.txt").write_text("the first text")
    assert read(path) == read(path, tokenizer=ByT5Tokenizer()) and len(calls) == 1
    read(path, tokenizer=ByT5Tokenizer(extra_ids=3))
    path.write_text("the other text")
    assert decoded(path) == "the other text" and len(calls) == 3


@given(st.integers(1, 300), st.integers(0, 9))
def test_the_shuffle_is_a_permutation(count, seed):
    assert sorted(shuffled(index, count, str(seed)) for index in range(count)) == list(range(count))


def test_the_shuffle_mixes_and_has_not_changed():
    places = np.array([shuffled(index, 10**12, "0 0") for index in range(2000)])
    assert abs(np.corrcoef(places[1:], places[:-1])[0, 1]) < 0.1 and places.mean() == pytest.approx(5e11, rel=0.05)
    assert [shuffled(index, 10, "0 0") for index in range(10)] == [0, 9, 8, 5, 7, 3, 1, 4, 6, 2]


def test_each_epoch_has_every_sequence_once_in_an_order_of_its_own():
    def starts(seed):
        return [start for step in range(3) for start in read_rows(IDS, 8 * step, (8, 10), seed, range(8))[:, 0]]

    first, second = starts(0)[:12], starts(0)[12:]
    assert sorted(first) == sorted(second) == IDS[::10].tolist() and first != second
    assert starts(0) == starts(0) != starts(1)
    assert read_rows(IDS, 8, (8, 10), 0, [2])[:, 0].tolist() == [0, 0, first[10], 0, 0, 0, 0, 0]
