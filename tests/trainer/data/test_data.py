"""Text and token ids, from each format and each kind of source."""

import bz2
import csv
import gzip
import io
import json
import lzma
import os
import resource
import shutil
import signal
import struct
import threading
import time
import tracemalloc
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import ByT5Tokenizer, PreTrainedTokenizerFast

from tests.corpora import byte_tokenizer, opened, write_lines
from tests.tiny import step_rows
from trainer import InputError, RunError
from trainer.data import checked, text, tokenizing
from trainer.data.batches import Batches
from trainer.data.order import Order, shuffled
from trainer.data.pool import mapped
from trainer.data.reading import rows
from trainer.data.reading.folders import HELD_OUT, FileRules
from trainer.data.reading.sources import find_sources

IDS = np.arange(5, 125)
DOCUMENTS = ['He said "no", twice;\nthen left.', "naïve 日本語 مرحبا \u2028", "NA", "007", " indented"]


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(name, vocabulary=384, **options):
    return opened(name, Path(".cache").absolute(), vocabulary=vocabulary, **options)


def decoded(name, **options):
    """ByT5's ids are bytes plus 3, and 1 ends a document."""
    return bytes(0 if token == 1 else token - 3 for token in read(name, **options).open()[:].tolist()).decode()


def with_headers():
    narrow, wide = IDS.astype("<u2").tobytes(), IDS.astype("<i4").tobytes()
    index = struct.pack("<9sQBQQ2i2q3q", b"MMIDIDX", 1, 4, 2, 3, 100, 20, 0, 400, 0, 1, 2)
    return {
        "llm-c.bin": struct.pack("<3i", 20240520, 1, 120).ljust(1024, b"\0") + narrow,
        "llm-c-wide.bin": struct.pack("<3i", 20240801, 7, 120).ljust(1024, b"\0") + wide,
        "lit.bin": struct.pack("<7sQBQ", b"LITPKDS", 1, 8, 120) + narrow,
        "megatron.bin": wide,
        "megatron.idx": index,
    }


@pytest.mark.parametrize("name", with_headers())
def test_ids_that_are_fewer_than_their_header_says_are_refused(name):
    for each, content in with_headers().items():
        Path(each).write_bytes(content[:-32] if each == name else content)
    with pytest.raises(InputError, match=r"says 120 ids|is cut short"):
        read(name)


def test_every_format_of_ids_gives_the_same(tmp_path):
    np.save(tmp_path / "flat.npy", IDS.astype(">i4"))
    np.save(tmp_path / "rows.npy", IDS.reshape(-1, 20))
    IDS.astype("<u2").tofile(tmp_path / "narrow.bin")
    IDS.astype("<u4").tofile(tmp_path / "wide.bin")
    IDS.astype("<u2").tofile(tmp_path / "raw.npy")
    for name, content in with_headers().items():
        (tmp_path / name).write_bytes(content)
    names = "flat.npy rows.npy narrow.bin raw.npy llm-c.bin llm-c-wide.bin lit.bin megatron.bin megatron.idx megatron"
    files = [read(tmp_path / name) for name in names.split()]
    files += [read(tmp_path / "wide.bin", token_dtype="uint32"), read(tmp_path / "wide.bin", 100_000)]
    assert [file.open()[:].tolist() for file in files] == [IDS.tolist()] * 12
    assert len({file.fingerprint for file in files}) == 1
    with pytest.raises(InputError, match="probably wider"):
        read(tmp_path / "wide.bin")


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (IDS + 100, "ids.npy: has the token id 224, but the model's ids are 0 to 130"),
        (-IDS, "token id -124"),
        (IDS / 2, "float64"),
        (IDS[:1], "has 1 tokens"),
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
    "list.json": (json.dumps([{"Text": text} for text in DOCUMENTS], indent=2), PACKED),
    "lines.json": (lines(), PACKED),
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
    for encoding, newline in (("utf-8", "\r"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-16-le", "\n")):
        path.write_text(content, encoding=encoding, newline=newline)
        assert decoded(path) == expected
    path.write_text(f"{content}é", encoding="cp1252", errors="replace")  # It could be any of a dozen code pages.
    with pytest.raises(InputError, match="Save it as UTF-8"):
        read(path)


def test_parquet(tmp_path):
    pd.DataFrame({"id": range(6), "body": [None, *DOCUMENTS]}).to_parquet(path := tmp_path / "data.parquet")
    assert decoded(path, text_column="body") == PACKED
    with pytest.raises(InputError, match=r"no column 'text', and is no chat. Its columns are \['id', 'body'\]"):
        read(path)
    with pytest.raises(InputError, match="row 1: id is 0, which is not text"):
        read(path, text_column="id")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        (
            "a.jsonl",
            '{"text": "a"}\n{"id": 1, "body": "b"}',
            "line 2 has no column 'text', and is no chat. Its columns are ['id', 'body']",
        ),
        ("a.jsonl", '{"text": "a"}\n{"text": "b', "line 2 is not JSON"),
        ("a.jsonl", '{"text": "a"}\n["b"]', "line 2 holds a list"),
        ("a.json", '[{"text": "a"}, {"text": "b"}', "item 2 is not JSON, or is cut short"),
        ("a.json", '[{"text": "a"}][{"text": "b"}]', "goes on after the end of its list"),
        ("a.jsonl", '{"text": "a"}\n{"prompt": "a", "completion": "b"}', "line 2 is a chat, but the data is text"),
        ("a.jsonl.gz", '{"text": "a"}', "not compressed as its name says"),
        ("a.docx", "", "data is text"),
        ("a.jsonl", '{"text": ["a"]}', "text is ['a'], which is not text"),
        ("a.jsonl", '{"text": "\\ud800"}', "line 1: its text is not valid Unicode"),
        ("a.jsonl", "", "has 0 tokens"),
        ("a.csv", "id;body\n1;a", "Its columns are ['id', 'body']"),
        ("a.csv", "", "has no column 'text'"),
        ("a.csv", "text,text\na,b", "2 columns called 'text'"),
        ("a.csv", "text\nfine\none, two", "line 3: it has 2 fields, and the header 1"),
        ("a.csv", 'id,text\n1,"never closed\n2,b', "unexpected end of data"),
        ("a.tsv", 'id\ttext\n1\t"Hello\n2\tmiddle\n3\t6 ft 2"', "line 4: a quote that opens on an earlier line"),
        ("a.parquet", "text\na", "cannot be read"),
    ],
)
def test_a_bad_table_is_refused_with_its_cause(tmp_path, name, content, cause):
    (path := tmp_path / name).write_text(content)
    with pytest.raises(InputError) as refusal:
        read(path)
    assert str(refusal.value).startswith(str(path)) and cause in str(refusal.value)


def test_text_is_tokenised_once_and_again_when_it_changes(tmp_path, monkeypatch):
    calls, write = [], tokenizing.Tokenizing.write
    monkeypatch.setattr(tokenizing.Tokenizing, "write", lambda *args: calls.append(write(*args)))
    (path := tmp_path / "text.txt").write_text("the first text")
    assert read(path) == read(path, tokenizer=ByT5Tokenizer()) and len(calls) == 1
    read(path, tokenizer=ByT5Tokenizer(extra_ids=3))
    path.write_text("the other text")
    assert decoded(path) == "the other text" and len(calls) == 3


def test_a_damaged_cache_is_named():
    write_lines(Path("a.jsonl"), ROWS)
    read("a.jsonl").files[0].path.write_bytes(b"\5\0" * 20)
    with pytest.raises(InputError, match="cache is damaged"):
        read("a.jsonl")


ROWS = [{"text": text} for text in DOCUMENTS]
PACKERS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda content: pyarrow.compress(content, "zstd", asbytes=True),
    "lz4": lambda content: pyarrow.compress(content, "lz4", asbytes=True),
}


@pytest.mark.parametrize("suffix", PACKERS)
def test_a_compressed_file_is_read_whole_or_not_at_all(suffix):
    (path := Path(f"a.jsonl.{suffix}")).write_bytes(content := PACKERS[suffix](lines().encode()))
    assert decoded(path) == PACKED
    path.write_bytes(content[:-12])
    with pytest.raises(InputError, match="cannot be read"):
        read(path)


def test_every_way_to_name_shards_gives_the_same():
    (folder := Path("shards [1]")).mkdir()
    first = write_lines(folder / "part-0.jsonl", ROWS[:2])
    pd.DataFrame(ROWS[2:]).to_parquet(second := folder / "part-1.parquet")
    archives = [shutil.make_archive("all", kind, folder) for kind in ("zip", "gztar")]
    datasets.Dataset.from_list(ROWS).save_to_disk("saved", num_shards=2)
    for name in (folder, "*/part-*", [first, second], *archives, "saved"):
        assert decoded(name) == PACKED, name
    (folder / "SOURCE.txt").write_text("A note.")
    assert decoded(folder) == PACKED


def test_training_never_takes_a_test_split():
    splits = {"train": ROWS, "test": ROWS[:1]}
    datasets.DatasetDict({name: datasets.Dataset.from_list(rows) for name, rows in splits.items()}).save_to_disk(
        "saved"
    )
    for folder in map(Path, ("files", "card")):
        folder.mkdir()
        for name, held in splits.items():
            pd.DataFrame(held).to_parquet(folder / f"{name}.parquet")
    listed = [{"split": name, "path": f"{name}.parquet"} for name in splits]
    Path("card/README.md").write_text(f"---\nconfigs: {json.dumps([{'config_name': 'en', 'data_files': listed}])}\n---")
    for name in ("saved", "files", "card"):
        assert decoded(name) == PACKED
        assert decoded(name, splits=HELD_OUT) == decoded(f"{name}:test") == f"{DOCUMENTS[0]}\0"
    assert decoded("card:en:train[:1]") == f"{DOCUMENTS[0]}\0"
    with pytest.raises(InputError, match=r"has no split 'dev'. Its splits are train, test"):
        read("saved:dev")


@pytest.mark.parametrize("packed", [False, True])
def test_files_that_only_look_like_splits_are_never_dropped_or_mixed(packed):
    def folder(*names):
        (path := Path("-".join(names))).mkdir()
        for name in names:
            write_lines(path / f"{name}.jsonl", ROWS if name == "train" else ROWS[:1])
        return shutil.make_archive(str(path), "zip", path) if packed else path

    both = folder("train", "test")
    assert (decoded(both), decoded(both, splits=HELD_OUT)) == (PACKED, f"{DOCUMENTS[0]}\0")
    for names in (("chats", "chats_test"), ("train", "extra", "test"), ("chats", "eval")):
        with pytest.raises(InputError, match="is of none"):
            read(folder(*names))
    with pytest.raises(InputError, match="has no split 'validation'"):
        read(folder("train"), splits=HELD_OUT)


def test_a_hub_id_goes_to_datasets(monkeypatch):
    datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS)).save_to_disk("saved")
    hub = {("someone/stories", None): datasets.load_from_disk("saved")}
    monkeypatch.setattr(datasets, "load_dataset", lambda *name: hub[name])
    assert decoded("someone/stories") == PACKED
    with pytest.raises(InputError, match="someone/else is no file or folder"):
        read("someone/else")
    with pytest.raises(InputError, match=r"data/a.jsonl: No such file"):
        read("data/a.jsonl")


def test_more_files_than_stay_open(monkeypatch):
    monkeypatch.setattr(checked, "MOST_OPEN", 3)
    for number, part in enumerate(np.split(IDS, 8)):
        np.save(f"{number}.npy", part)
    assert read("*.npy").open()[7:113].tolist() == IDS[7:113].tolist()


def test_a_document_has_each_special_token_once():
    tokenizer, rows = byte_tokenizer(adds_bos=True), [{"text": "<s>first</s>"}, {"text": "second"}]
    path = write_lines(Path("a.jsonl"), rows)
    assert tokenizer.decode(read(path, tokenizer=tokenizer).open()[:]) == "<s>first</s><s>second</s>"
    for name in ("a.txt", "b.md"):
        Path(name).write_text("plain")
    found = read(["a.txt", "b.md", path], tokenizer=tokenizer).open()[:]
    assert tokenizer.decode(found) == "<s>plain</s><s>plain</s><s>first</s><s>second</s>"
    assert tokenizer.decode(read("a.txt", tokenizer=tokenizer).open()[:]) == "<s>plain"


def test_documents_that_nothing_would_part_are_refused_or_kept_apart():
    path = write_lines(Path("a.jsonl"), [{"text": "abcd"}, {"text": "efghij"}])
    with pytest.raises(InputError, match="would run together"):
        read(path, tokenizer=byte_tokenizer(), eos=None)
    corpus = read(path, tokenizer=byte_tokenizer(), eos=None, separate=True)
    assert Batches(corpus, Order(10, 10, 1, 0, False), -1).read(0).positions.tolist() == [[*range(4), *range(6)]]


@pytest.mark.parametrize("splitter", [pre_tokenizers.ByteLevel(), pre_tokenizers.Metaspace(split=False)])
@pytest.mark.parametrize("spaces", [" ", ""])
def test_a_long_document_is_tokenized_in_pieces_to_the_same_ids(monkeypatch, splitter, spaces):
    words = np.random.default_rng(0).choice(["the", "then", "hen", "en.\n", "日本", "12"], 6000)
    core, document = Tokenizer(models.BPE()), spaces.join(words)
    core.pre_tokenizer = splitter
    core.train_from_iterator(words, trainers.BpeTrainer(vocab_size=40, show_progress=False))
    encoder, lengths = text.Encoder(PreTrainedTokenizerFast(tokenizer_object=core), None), []
    monkeypatch.setattr(text, "PIECE_CHARS", 2048)
    monkeypatch.setattr(
        encoder, "_encode", lambda part, real=encoder._encode: (lengths.append(len(part)), real(part))[1]
    )
    assert encoder.ids(document).tolist() == core.encode(document).ids
    assert max(lengths) <= 5120 < len(document) / 2


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
def test_many_processes_keep_the_order_in_the_same_memory(monkeypatch, name):
    monkeypatch.setattr(tokenizing, "BATCH_CHARS", 2**12)
    monkeypatch.setattr(rows, "CHUNK_CHARS", 2**12)
    tokenizer, peaks = byte_tokenizer(), []
    for count in (200, 200, 2000):
        held = [{"text": f"{len(peaks)} {number} " * 60} for number in range(count)]
        Path(name).write_text(json.dumps(held) if name == "a.json" else "\n".join(map(json.dumps, held)))
        work = tokenizing.Tokenizing(text.Encoder(tokenizer, 257), tokenizing.Reading())
        with open("ids", "wb") as file:
            tracemalloc.start()
            work.write(find_sources(name, FileRules()), file, Path(), lambda _: None)
            peaks.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()
        assert tokenizer.decode(np.fromfile("ids", "<u2")) == "".join(row["text"] + "</s>" for row in held)
    assert peaks[2] - peaks[1] < Path(name).stat().st_size / 3


@given(st.integers(1, 300), st.integers(0, 9))
def test_the_shuffle_is_a_permutation(count, seed):
    assert sorted(shuffled(index, count, str(seed)) for index in range(count)) == list(range(count))


def test_the_shuffle_mixes_and_has_not_changed():
    places = np.array([shuffled(index, 10**12, "0 0") for index in range(2000)])
    assert abs(np.corrcoef(places[1:], places[:-1])[0, 1]) < 0.1 and places.mean() == pytest.approx(5e11, rel=0.05)
    assert [shuffled(index, 10, "0 0") for index in range(10)] == [0, 9, 8, 5, 7, 3, 1, 4, 6, 2]


def test_a_run_of_steps_has_the_released_batches():
    np.save("ids.npy", ids := IDS[:-3])
    batches = Batches(read("ids.npy"), Order(len(ids), 10, 4, 7, False, short_row=False))
    assert all(np.array_equal(batches.read(step).ids, step_rows(ids, step, 4, 10, 7)) for step in range(7))
    assert batches.read(1, lambda _: [2]).ids[:, 0].tolist() == [0, 0, step_rows(ids, 1, 4, 10, 7)[2, 0], 0]
    assert batches.read(0).positions is None, "attention crosses documents"


@pytest.mark.parametrize("count", [120, 117, 80, 13])
def test_each_epoch_has_every_token_once_in_an_order_of_its_own(count):
    np.save("ids.npy", IDS[:count])
    batches = Batches(read("ids.npy"), order := Order(count, 10, 4, 0, True))

    def epoch(number):
        steps = (batches.read(number * order.steps_in_epoch + step) for step in range(order.steps_in_epoch))
        return [
            token for step in steps for token in (step.ids.flat if step.padding is None else step.ids[~step.padding])
        ]

    assert sorted(epoch(0)) == sorted(epoch(1)) == IDS[:count].tolist() and (epoch(0) != epoch(1) or count < 20)


def test_separated_documents_start_their_positions_again():
    np.save("ids.npy", np.array([7, 8, 1, 9, 1, 5, 6, 7, 8, 1]))
    found = Batches(read("ids.npy"), Order(10, 10, 1, 0, False), separator=1).read(0)
    assert found.positions.tolist() == [[0, 1, 2, 0, 1, 0, 1, 2, 3, 4]]
    assert found.scored[0, 1:].tolist() == (found.positions[0, 1:] > 0).tolist()


def test_a_held_out_fraction_is_not_trained_on():
    np.save("ids.npy", IDS)
    training, held_out = read("ids.npy", held_out=0.25)
    assert (training.open()[:].tolist(), held_out.open()[:].tolist()) == (IDS[:90].tolist(), IDS[90:].tolist())


@pytest.mark.parametrize(
    ("row", "lengths"), [({"text": "ab</s>cd</s>"}, [6, 6]), ({"input_ids": [5, 257, 6, 7, 8, 9]}, [6, 6])]
)
def test_a_separated_document_is_a_row(row, lengths):
    corpus = read(write_lines(Path("a.jsonl"), [row, row]), tokenizer=byte_tokenizer(), seq_len=12, separate=True)
    found = Batches(corpus, Order(12, 12, 1, 0, False), 257).read(0)
    assert found.positions.tolist() == [[at for length in lengths for at in range(length)]] and found.ids.max() == 257


@pytest.mark.parametrize(("count", "batch"), [(117, 4), (19, 3), (7, 2)])
def test_a_run_of_steps_trains_the_tokens_after_the_last_full_row(count, batch):
    np.save("ids.npy", IDS[:count])
    batches = Batches(read("ids.npy"), order := Order(count, 10, batch, 0, False))
    steps = [batches.read(step) for step in range(order.rows)]
    found = [token for step in steps for token in (step.ids.flat if step.scored is None else step.ids[step.scored])]
    assert sorted(found) == sorted(IDS[:count].tolist() * batch)


@pytest.mark.parametrize("more", [10, 2**12, 2**15])
@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
def test_a_row_past_the_limit_is_refused_with_it(monkeypatch, name, more):
    monkeypatch.setattr(rows, "MAX_DOCUMENT_CHARS", 2**12)
    monkeypatch.setattr(rows, "CHUNK_CHARS", 2**8)

    def write(length):
        held = [{"text": "b"}, {"text": "a" * (length - len('{"text": ""}'))}, {"text": "c"}]
        Path(name).write_text(json.dumps(held) if name == "a.json" else "\n".join(map(json.dumps, held)))

    write(2**12)
    assert decoded(name).endswith("a\0c\0")
    write(2**12 + more)
    with pytest.raises(InputError, match="longer than the limit of 4,096 characters"):
        read(name)


@pytest.mark.parametrize("row", [{"text": "some words"}, {"prompt": "a", "completion": "b"}])
def test_only_the_user_can_read_the_cache(row):
    (earlier := Path(".cache", "0" * 24)).mkdir(0o755, parents=True)
    path = write_lines(Path("a.jsonl"), [row])
    opened(path, Path("new"), copy_to=Path("tokens"))
    made = [Path("new"), Path("tokens"), *Path("new").rglob("*"), *Path("tokens").iterdir()]
    assert {(each.is_dir(), each.stat().st_mode & 0o777) for each in made} == {(True, 0o700), (False, 0o600)}
    read(path)
    assert earlier.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz"])
def test_a_full_disk_under_the_cache_is_not_blamed_on_the_data(name):
    content = json.dumps({"text": "a" * 2**19}).encode()
    Path(name).write_bytes(gzip.compress(content) if name.endswith("gz") else content)
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**18, before[1]))
    try:
        with pytest.raises(InputError, match=r"^The token ids cannot be written to .*\.cache.*--data-cache"):
            read(name)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert not any(Path(".cache").iterdir())


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_process_that_dies_while_it_sends_is_noticed(number):
    def large(batch):
        if batch == 1:  # Its result does not fit in the pipe, and the parent is not reading yet.
            threading.Timer(0.2, os.kill, (os.getpid(), number)).start()
        return bytes(2**24)

    def slowly():
        yield from (0, 1)
        time.sleep(1)
        yield from (2, 3)

    with pytest.raises(RunError, match="has died"):
        list(mapped(large, slowly(), 2))
    assert list(mapped(str, range(7), 3)) == list("0123456")
