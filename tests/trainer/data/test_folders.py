"""Which files of a folder are trained on, and whether held-out data is held out."""

import random
from pathlib import Path

import numpy as np
import pytest

from tests.corpora import BYTES, byte_tokenizer, opened, turns, write_lines
from trainer import InputError
from trainer.data import held_out
from trainer.data.corpus import DataOptions
from trainer.data.reading import folders
from trainer.data.reading.folders import HELD_OUT, FileRules
from trainer.data.reading.sources import find_sources
from trainer.data.tokenizing import Reading


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make(names):
    for name in names.split():
        (path := Path("corpus", name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f'{{"text": "{name}"}}')


def taken(name="corpus", **rules):
    paths = (source.files[0].absolute() for source in find_sources(name, FileRules(**rules)))
    return {path.relative_to(Path("corpus").absolute()).as_posix() for path in paths}


@pytest.mark.parametrize(
    "names",
    [
        "emma.txt the-great-train-robbery.txt the-turing-test.txt license-to-kill.txt",
        "a.txt __b.txt more/c.md one.jsonl",
        "sales.jsonl training_tips.jsonl",
        "data/part-00000-of-00002.parquet data/part-00001-of-00002.parquet",
    ],
)
def test_every_file_is_data_but_for_notes(names):
    make(f"{names} README.md readme.txt LICENSE LICENSE-MIT.txt dataset_info.json")
    make(".hidden.txt .git/a.txt more/.lock job.yaml")
    assert taken() == taken("corpus/**/*") == set(names.split())


@pytest.mark.parametrize(
    ("training", "others"),
    [
        ("train.jsonl", "test.jsonl"),
        ("train/a.txt train/the-test.txt", "validation/b.txt"),
        ("wiki.train.txt", "wiki.valid.txt"),
        ("web_train_0001.bin web_train_0002.bin", "web_val_0000.bin"),
        ("data/train-00000-of-00001-0fa3.parquet", "data/test-00000-of-00001-b7c1.parquet"),
        ("train_data.csv", "test_set.csv"),
        ("trainset.jsonl", "valSet.jsonl"),
    ],
)
def test_real_splits_stay_apart(training, others):
    make(f"{training} {others}")
    assert (taken(), taken(splits=HELD_OUT)) == (set(training.split()), set(others.split()))


@pytest.mark.parametrize(
    ("names", "cause", "lenient"),
    [
        ("a.txt b.pdf c.epub", "2 of its 3 files cannot be read as data", "a.txt"),
        ("a.bin a.txt", "both token ids", "a.bin"),
        ("train.txt emma.txt", "emma.txt is of none", "train.txt"),
    ],
)
def test_a_file_that_would_be_passed_over_is_refused(names, cause, lenient):
    make(names)
    with pytest.raises(InputError, match=f"{cause}.*--unusable drop"):
        taken()
    assert taken(lenient=True) == {lenient}


@pytest.mark.parametrize("cache", ["corpus/cache", "corpus"])
@pytest.mark.parametrize("name", ["corpus", "corpus/**/*"])
def test_our_own_output_is_no_data(name, cache):
    make("runs/a/.lock runs/a/metrics.jsonl runs/a/tokens/x.bin out/config.json out/a.safetensors")
    make(".lock events.jsonl logs/train.log")
    for text in ("the first text", "another text"):
        Path("corpus/a.txt").write_text(text)
        assert BYTES.decode(opened(name, Path(cache)).open()[:]) == text


@pytest.mark.parametrize("name", ["corpus", "corpus/*.txt"])
def test_too_many_files_are_refused_before_all_are_listed(monkeypatch, name):
    make(" ".join(f"{number}.txt" for number in range(50)))
    seen, notes = [], folders.NOTES
    monkeypatch.setattr(folders, "MAX_FILES", 5)
    monkeypatch.setattr(
        folders, "NOTES", type("Spy", (), {"fullmatch": lambda name: seen.append(name) or notes.fullmatch(name)})
    )
    with pytest.raises(InputError, match="more files than the limit of 5"):
        taken(name)
    assert len(seen) == 6


TOKENIZER = byte_tokenizer()
RNG = random.Random(0)
TEXTS = ["".join(RNG.choices("abcdefgh ", k=RNG.choice([9, 40, 50]))) for _ in range(400)]
WRITERS = {
    "chats.jsonl": lambda path, texts: write_lines(path, [{"messages": turns("a", text)} for text in texts]),
    "text.jsonl": lambda path, texts: write_lines(path, [{"text": text} for text in texts]),
    "text.txt": lambda path, texts: path.write_text("\n".join(texts)),
    "ids.npy": lambda path, texts: np.save(path, np.array(TOKENIZER.encode("".join(texts)))),
}


def holding_out(name, training, others, unusable=None):
    for side, texts in (("a", training), ("b", others)):
        WRITERS[name](Path(f"{side}-{name}"), texts)
    corpora = (opened(f"{side}-{name}", Path("cache"), TOKENIZER, seq_len=64) for side in "ab")
    options = DataOptions(384, 64, Path("cache"), TOKENIZER, 257, Reading(unusable=unusable))
    corpus, shared = held_out.truly_held_out("b", *corpora, options)
    text = TOKENIZER.decode(corpus.open()[:] & 511)
    return [each in text for each in others], shared


@pytest.mark.parametrize("name", WRITERS)
def test_held_out_data_is_judged_by_its_rows(monkeypatch, name):
    monkeypatch.setattr(held_out, "BLOCK_TOKENS", 4096)
    assert holding_out(name, TEXTS[:200], TEXTS[200:]) == ([True] * 200, 0)
    for others in (TEXTS[:200], TEXTS[50:150]):
        with pytest.raises(InputError, match="in the training data too"):
            holding_out(name, TEXTS[:200], others)
    kept, shared = holding_out(name, TEXTS[:200], TEXTS[150:])
    assert shared and all(kept[50:])
    # Ids with no edges are compared in passages, so a part of one at each end of the overlap stays.
    assert sum(kept[:50]) <= {"ids.npy": 20, "text.txt": 1}.get(name, 0)
    assert all(holding_out(name, TEXTS[:200], TEXTS[:200], "keep")[0])


def test_rows_are_compared_whole_and_plain_text_by_its_lines():
    alike = ["".join(TEXTS[:40]) + text for text in TEXTS[:20]]
    assert holding_out("text.jsonl", alike[:10], alike[10:]) == ([True] * 10, 0)
    assert holding_out("text.jsonl", alike[:1], [alike[0], *TEXTS[:3]])[0] == [False, True, True, True]
    with pytest.raises(InputError, match="in the training data too"):
        holding_out("text.txt", TEXTS, TEXTS[::4])
