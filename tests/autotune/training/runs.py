"""What the tests of recipes share."""

import random
from pathlib import Path

import pytest

from benchmarks.faults.chaos import read_lines
from tests.corpora import byte_tokenizer, turns, write_lines
from tests.tiny import make_model


def saved_base(model=None, tokenizer=None):
    model = model or make_model(vocab_size=263, max_position_embeddings=512)
    model.save_pretrained("base")
    (tokenizer or byte_tokenizer()).save_pretrained("base")
    return model


def words(rng, letters="abc", most=30):
    return "".join(rng.choices(letters, k=rng.randint(2, most)))


def write_texts(name, count, letters, most=30):
    rng = random.Random(name)
    return write_lines(Path(name), [{"text": words(rng, letters, most)} for _ in range(count)])


def write_chats(name, count, letters="abc"):
    rng = random.Random(name)
    return write_lines(Path(name), [{"messages": turns(words(rng), words(rng, letters))} for _ in range(count)])


def write_pairs(name, count):
    rng = random.Random(name)
    answers = ([turns("", words(rng, letters))[1:] for letters in ("abc", "xyz")] for _ in range(count))
    rows = [{"prompt": turns(words(rng)), "chosen": chosen, "rejected": rejected} for chosen, rejected in answers]
    write_lines(Path(name), rows)
    return rows


def metrics(out="run"):
    return read_lines(Path(out, "metrics.jsonl"))


def assert_same_losses(out, other, tolerance=1e-4):
    assert [line["loss"] for line in metrics(out)] == pytest.approx(
        [line["loss"] for line in metrics(other)], tolerance
    )


def passed(ended):
    assert ended.status == 0, ended
    return ended
