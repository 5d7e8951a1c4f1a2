"""What `autotune train` does when a command leaves something out: the data, the rate, the ranks or the plan."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.autotune.commands.test_train import metrics
from tests.autotune.commands.test_trust import FIXTURES, bare
from tests.autotune.faults.test_resume import command  # noqa: F401
from tests.tiny import make_model
from trainer.checkpoint.format import INDEX, SUMS, checksum, list_checkpoints

# ruff: noqa: F811


def column(key):
    return [line[key] for line in metrics(Path("out"))]


def edit_index(edit):
    """Makes the newest checkpoint look as an earlier release wrote it."""
    *_, checkpoint = list_checkpoints(Path("out/checkpoints")).values()
    before, index = checksum(checkpoint / INDEX), json.loads((checkpoint / INDEX).read_text())
    edit(index)
    (checkpoint / INDEX).write_text(json.dumps(index))
    (checkpoint / SUMS).write_text((checkpoint / SUMS).read_text().replace(before, checksum(checkpoint / INDEX)))


def test_pretrained_weights_meet_random_tokens_only_when_asked(cli, refused, command):
    make_model().save_pretrained("base")
    for options in ([], ["--lora-rank", 2], ["--eval-data", "ids.npy"]):
        assert "Give --data, or add --random-tokens" in refused(*bare(1, 1, "--model", "base", *options))
    assert not Path("out").exists()
    assert "Leave out one of the two" in refused(*command(1, 1, "--random-tokens"))
    assert cli(*bare(1, 1, "--model", "base", "--random-tokens")).status == 0
    edit_index(lambda index: index["metadata"]["settings"].pop("random_tokens"))
    assert cli(*bare(1, 2)).status == 0 and column("step") == [1, 2]


@pytest.mark.parametrize(
    ("options", "rate", "kind"),
    [
        (["--model", "tiny.json"], 3e-4, "training from random weights"),
        (["--model", "base"], 1e-5, "a full fine-tune"),
        (["--model", "base", "--lora-rank", 2], 1e-4, "LoRA"),
    ],
)
def test_each_kind_of_job_has_its_rate(cli, command, options, rate, kind):
    make_model().save_pretrained("base")
    ended = cli(*bare(1, 1, "--data", "ids.npy", *options))
    assert column("lr") == [rate] and f"The learning rate is {rate:g}, the default for {kind}." in ended.err


def test_a_stored_run_keeps_the_rate_that_was_the_default(cli, refused, command):
    make_model().save_pretrained("base")
    job = ["--model", "base", "--data", "ids.npy"]
    assert "which is 1e-05" in refused(*bare(1, 1, *job, "--decay-steps", 5, "--min-lr", 5e-5))
    assert cli(*bare(1, 1, *job, "--lr", 1e-4)).status == cli(*bare(1, 2, *job)).status == 0
    assert column("lr") == [1e-4, 1e-4]


@pytest.mark.parametrize(
    ("logged", "schedule", "rate"),
    [
        (None, [], 1e-4),
        (0.01, [], 0.01),
        (0.005, ["--warmup-steps", 4], 0.0075),
        (0.006, ["--decay-steps", 4, "--min-lr", 0.002], 0.002 + 0.008 * (1 - 0.5**0.5) / 2),
    ],
)
def test_a_run_of_version_1_keeps_its_rate(cli, refused, logged, schedule, rate):
    shutil.copytree(FIXTURES / "v1/checkpoints", "out/checkpoints")
    np.save("ids.npy", np.arange(40) % 11)
    Path("1.json").write_text('{"world_size": 1, "seq_len": 4, "global_batch": 3}')
    job = ["--model", FIXTURES / "v1/config.json", "--data", "ids.npy", *schedule]
    if logged:
        Path("out/metrics.jsonl").write_text(json.dumps({"step": 2, "lr": logged}) + "\n")
        assert "--lr changes from 0.01 to 0.5" in refused(*bare(1, 2, *job, "--lr", 0.5))
    assert cli(*bare(1, 3, *job)).status == 0 and column("lr")[-1] == pytest.approx(rate)


def resume(steps, *options):
    return ["train", "--steps", steps, "--out", "out", *options]


@pytest.mark.parametrize("ranks", [1, 3])
def test_a_resumed_run_keeps_its_ranks(cli, command, ranks):
    job = ["--model", "tiny.json", "--seq-len", 8, "--global-batch", 6, "--no-tune", "--nproc", ranks]
    assert cli(*resume(1, *job)).status == 0
    assert f"--nproc {ranks}" in cli(*resume(2)).err
    assert cli(*resume(3, "--unset", "nproc")).status == 0 and column("world_size") == [ranks, ranks, 2]


def test_a_resumed_run_keeps_its_plan_where_it_can(cli, command, monkeypatch):
    """The plan is all that names the model."""
    Path("3.json").write_text(json.dumps(json.loads(Path("3.json").read_text()) | {"model": "tiny.json"}))
    Path("kept_families.py").touch()
    monkeypatch.setattr("sys.path", list(sys.path))
    assert cli(*bare(3, 1, "--no-tune", "--families", "kept_families.py")).status == 0
    ended = cli(*resume(2))
    assert f"--plan {Path('3.json').absolute()}" in ended.err and "--families runs code" in ended.err
    *_, checkpoint = list_checkpoints(Path("out/checkpoints")).values()
    assert json.loads((checkpoint / INDEX).read_text())["metadata"]["settings"]["families"] is None
    shutil.copytree("out", "kept")

    with monkeypatch.context() as patch:
        patch.setattr("trainer.workers.devices.MAX_LOCAL_RANKS", 2)
        assert "--plan is not taken over: it is for 3 ranks" in cli(*resume(3)).err
    assert column("world_size") == [3, 3, 2]
    for options, harm, words, ranks in [
        (["--nproc", 1], lambda: None, "is for 3 ranks, and the run is on 1", 1),
        ([], Path("3.json").unlink, "3.json is no longer there", 3),
    ]:
        shutil.rmtree("out")
        shutil.copytree("kept", "out")
        harm()
        assert words in cli(*resume(3, *options)).err and column("world_size") == [3, 3, ranks]
