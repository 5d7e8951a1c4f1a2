"""What `autotune train` does with the user's data by default, and with that of a run that an earlier release stored."""

import gzip
import json
import re
import shutil
from pathlib import Path

import pytest

from benchmarks.faults.chaos import read_lines
from tests.corpora import byte_tokenizer, turns, write_lines
from tests.tiny import write_config
from trainer.run.config.finding import find_data
from trainer.run.config.settings import Settings

FIXTURES = Path(__file__).parents[2] / "fixtures/v2"
SMALL = {"vocab_size": 263, "hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "head_dim": 4}
SMALL |= {
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "tie_word_embeddings": True,
    "max_position_embeddings": 2**16,
}
MODEL = ["--model", "config.json", "--tokenizer", "tokenizer"]
TRAIN = ["train", *MODEL, "--nproc", 1, "--no-tune", "--out", "run"]


def write_model(**fields):
    write_config(Path("config.json"), "llama", **SMALL | fields)
    byte_tokenizer().save_pretrained("tokenizer")


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_model()


@pytest.fixture
def refused(cli):
    """The data may have been tokenized before the refusal."""

    def run(*args):
        ended = cli(*args)
        assert ended.status == 2 and "tokens a step" not in ended.err, ended
        return ended.err

    return run


def write_chats(name, lengths):
    write_lines(Path(name), [{"messages": turns(f"{name} {at}", "a" * length)} for at, length in enumerate(lengths)])


@pytest.mark.parametrize(
    ("longest", "options", "size"),
    [
        (220, ["--nproc", 2], "about 256 tokens a step, in documents of up to 256"),
        (900, ["--global-batch", 3], "3 × 960 tokens a step"),
    ],
)
def test_the_default_length_fits_the_longest_chat(cli, longest, options, size):
    write_chats("a.jsonl", lengths := [9] * 20 + [longest])
    ended = cli(*TRAIN, "--data", "a.jsonl", "--epochs", 1, *options)
    assert ended.status == 0 and size in ended.err, ended
    assert sum(line["scored_tokens"] for line in read_lines(Path("run/metrics.jsonl"))) == sum(lengths) + len(lengths)
    assert re.search(r"([\d,]+) tokens came in.* scored tokens of \1[,.] ", ended.err)


@pytest.mark.parametrize(
    ("fields", "options", "bound"),
    [
        ({}, ["--seq-len", 1024], "the seq_len of 1,024 tokens"),
        ({}, ["--seq-len", 1024, "--global-batch", 1], "a row of 1,024 tokens"),
        ({"max_position_embeddings": 512}, [], "the 512 tokens that the model is made for"),
        ({"hidden_size": 256}, ["--memory-limit", "40MiB"], "tokens that any plan is predicted to hold"),
    ],
)
@pytest.mark.parametrize("command", [[*TRAIN, "--steps", 1], ["run", *MODEL, "--nproc", 1]])
def test_a_chat_past_a_limit_is_refused_before_a_step(refused, command, fields, options, bound):
    write_model(**fields)
    write_chats("a.jsonl", [9, 9, 20_000])
    assert re.search(
        f"1 of its 3 examples .*{bound}.*% of the scored.*--overlong", refused(*command, "--data", "a.jsonl", *options)
    )


def test_a_plan_is_predicted_for_the_longest_chat(cli):
    write_chats("a.jsonl", [9, 8000])
    assert (
        cli(
            "plan", *MODEL, "--data", "a.jsonl", "--hardware", "h100-sxm", "--world-size", 2, "--out", "plan.json"
        ).status
        == 0
    )
    plan = json.loads(Path("plan.json").read_text())
    assert (plan["seq_len"], plan["batch_tokens"]) == (8064, 8 * 4096)


def test_a_copy_of_the_training_data_is_no_held_out_data(refused):
    write_chats("a.jsonl", [9] * 9)
    for name in ("a.jsonl", shutil.copy("a.jsonl", "b.jsonl")):
        assert "100% of the held-out rows" in refused(*TRAIN, "--steps", 1, "--data", "a.jsonl", "--eval-data", name)


def test_rows_of_ids_need_no_tokenizer_and_a_run_resumes_inside_its_data(cli, monkeypatch):
    Path("data").mkdir()
    write_lines(Path("data/ids.jsonl"), [{"input_ids": [5, 6, 7, 8], "labels": [-100, -100, 7, 8]}])
    monkeypatch.chdir("data")
    for steps in (1, 2):
        ended = cli("train", "--model", "../config.json", "--nproc", 1, "--no-tune", "--data", ".", "--steps", steps)
        assert ended.status == 0, ended
    assert [line["scored_tokens"] for line in read_lines(Path("runs/train-config/metrics.jsonl"))] == [2, 2]


def write_stored_data():
    """Each has what is now refused or read in another way."""
    tools = [{"name": "add"}]
    rows = [{"messages": turns(f"{at}", "</s>" + "a" * 9 * at), "tools": tools, "image": "a.png"} for at in range(6)]
    write_lines(Path("chats.jsonl"), rows)
    Path("texts").mkdir()
    write_lines(Path("texts/a.jsonl"), [{"messages": turns("a", "b" * 9), "text": "c" * 40}] * 2)
    for name in ("notes.txt", "notes.pdf"):
        Path("texts", name).write_text("Some notes.")


# 4e08594 ran these to step 3, with TRAIN and --seq-len 32 --global-batch 1 --keep-checkpoints 1.
STORED = {"chats": ["--data", "chats.jsonl", "--eval-data", "chats.jsonl"], "texts": ["--data", "texts"]}


@pytest.mark.parametrize("name", STORED)
def test_a_stored_run_is_refused_by_no_new_rule_and_says_that_its_batches_change(cli, refused, name):
    write_stored_data()
    shutil.copytree(FIXTURES / name, "run")
    write_chats("others.jsonl", [9])
    assert "holds another run" in refused(*TRAIN, "--data", "others.jsonl", "--unset", "eval-data", "--steps", 4)
    for steps in (4, 5):
        ended = cli(*TRAIN, *STORED[name], "--steps", steps)
        assert ended.status == 0 and ("batches change" in ended.err) == (steps == 4), ended
    assert [(line["step"], line["lr"]) for line in read_lines(Path("run/metrics.jsonl"))] == [(4, 1e-4), (5, 1e-4)]
    write_lines(Path("chats.jsonl" if name == "chats" else "texts/a.jsonl"), [{"messages": turns("a", "b")}])
    assert "has changed" in refused(*TRAIN, *STORED[name], "--steps", 6)


def test_unusable_leaves_out_text_that_cannot_be_decoded_or_lies_beside_chats():
    Path("data").mkdir()
    Path("data/a.txt").write_text("Some words.")
    Path("data/b.txt").write_text("Déjà vu.", encoding="cp1252")
    settings = Settings(data=("data",), unusable="drop")
    assert [Path(each.name).name for each in find_data(settings).training] == ["a.txt"]
    Path("data/c.jsonl.gz").write_bytes(gzip.compress(json.dumps({"messages": turns("a", "b")}).encode()))
    (chats,) = find_data(settings).training
    assert [path.name for path in (*chats.files, *chats.beside)] == ["c.jsonl.gz", "a.txt", "b.txt"]
