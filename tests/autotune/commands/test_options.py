"""One declaration of an option serves the command line, a file of options and `tune`, and no input is read twice."""

import inspect
from collections import Counter
from pathlib import Path

import pytest
import typer

from autotune import tune
from autotune.cli import COMMANDS, app
from autotune.commands.options import options_in
from autotune.commands.run.cli import run
from autotune.training import start
from tests.autotune.commands.test_given_data import MODEL, write_chats, write_model
from trainer.data import corpus
from trainer.run.config import finding, prepare


def test_every_option_states_its_default_and_has_one_name():
    for name, command in typer.main.get_command(app).commands.items():
        assert [each.name for each in command.params if each.required == ("Default: " in each.help)] == [], name
    assert all(max(Counter(each.flag for each in options_in(command)).values()) == 1 for command in COMMANDS)


def test_tune_takes_every_option_of_run_with_the_same_default():
    keywords = inspect.signature(tune).parameters
    declared = {each.key: None if each.default == () else each.default for each in options_in(run) if not each.required}
    assert declared == {key: keywords[key].default for key in declared}


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("steps", 0, "--steps is 0. Use a number from 1 up."),
        ("lr", "inf", "--lr is inf. Use a number from 0 up."),
        ("seed", 2**32, "Use 0 to 4,294,967,295."),
        ("hang_timeout", 5, "--hang-timeout is '5'. Give a positive time with its unit"),
    ],
)
def test_a_flag_and_a_file_of_options_have_the_same_bounds(refused, key, value, cause):
    assert cause in refused("train", "--steps", 1, f"--{key.replace('_', '-')}", value)
    Path("job.yaml").write_text(f"{key}: {value}")
    message = refused("train", "--config", "job.yaml")
    assert cause in message and "job.yaml: line 1" in message


def test_a_run_reads_each_input_once(cli, monkeypatch):
    calls = Counter()

    def count(module, name):
        function = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *args: calls.update([name]) or function(*args))

    for watched in [(finding, "find_sources"), (finding, "tokenizer_of"), (corpus, "file_digests")]:
        count(*watched)
    count(start, "newest_index")
    count(prepare, "find_model")
    write_model()
    write_chats("a.jsonl", [9, 200])
    job = ["train", *MODEL, "--data", "a.jsonl", "--nproc", 1, "--no-tune"]
    assert cli(*job, "--steps", 1).status == 0 and Path("runs/train-config/model").exists()
    # The default length needs the config before the weights are downloaded, so a new run finds the model twice.
    assert calls == {"find_sources": 1, "tokenizer_of": 1, "file_digests": 1, "newest_index": 1, "find_model": 2}
    calls.clear()
    assert cli(*job, "--steps", 2).status == 0
    assert calls == {"find_sources": 1, "file_digests": 1, "newest_index": 1, "find_model": 1}
