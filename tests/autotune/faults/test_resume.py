"""`autotune train` stopped, killed and resumed."""

import json
import os
import random
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest

from tests.autotune.commands.test_train import metrics
from tests.autotune.tuner.test_interruptions import alive, autotune, until
from tests.tiny import write_config
from trainer.checkpoint import save
from trainer.checkpoint.format import list_checkpoints
from trainer.run.controller import policy, recovery
from trainer.run.worker import loop

PLANS = {
    3: {"world_size": 3, "zero": 1, "default": {"groups": [[0, 1], [2]]}, "blocks": {"*.mlp": {"tp": 3}}},
    2: {"world_size": 2, "micro_batches": 2, "zero": 3, "blocks": {"layers.0.*": {"tp": 2}}},
    1: {"world_size": 1},
    "dp": {"world_size": 2},
}


@pytest.fixture
def command(tmp_path):
    """14 sequences, so that an epoch ends inside the fourth step."""
    write_config(tmp_path / "tiny.json", "gpt2")
    np.save(tmp_path / "ids.npy", np.random.default_rng(0).integers(131, size=14 * 8))
    for ranks, plan in PLANS.items():
        (tmp_path / f"{ranks}.json").write_text(json.dumps({**plan, "seq_len": 8, "global_batch": 4}))

    def command(ranks, steps, *options, out="out"):
        files = ["--plan", tmp_path / f"{ranks}.json", "--model", tmp_path / "tiny.json"]
        files += ["--data", tmp_path / "ids.npy"] * ("--data" not in options)
        schedule = ["--lr", 1e-3, "--warmup-steps", 3, "--decay-steps", 20, "--weight-decay", 0.1]
        return ["train", *files, *schedule, "--steps", steps, "--out", tmp_path / out, *options]

    return command


def losses(folder):
    lines = metrics(Path(folder))
    assert [line["step"] for line in lines] == list(range(1, len(lines) + 1))
    return [line["loss"] for line in lines]


def test_a_run_moves_from_three_ranks_to_two_to_one(cli, command):
    assert cli(*command(1, 9, out="unbroken")).status == 0
    for ranks, steps in [(3, 3), (2, 6), (1, 9)]:
        ended = cli(*command(ranks, steps))
        assert ended.status == 0 and ("Resuming" in ended.err) == (ranks < 3)
    assert "is complete" in cli(*command(2, 9)).out
    assert losses("out") == pytest.approx(losses("unbroken"), rel=1e-5)
    assert [line["world_size"] for line in metrics(Path("out"))] == [3] * 3 + [2] * 3 + [1] * 3


@pytest.mark.parametrize("data", [True, False])
def test_data_order_and_dropout_go_on_inside_the_second_epoch(cli, command, tmp_path, data):
    write_config(tmp_path / "tiny.json", "gpt2", attn_pdrop=0.3, resid_pdrop=0.3, embd_pdrop=0.3)
    for steps, out in [(8, "unbroken"), (5, "out"), (8, "out")]:
        words = command(2, steps, out=out)
        assert cli(*(words if data else words[:5] + words[7:])).status == 0
    assert losses("out") == losses("unbroken")
    assert len({(tmp_path / out / "model/model.safetensors").read_bytes() for out in ("out", "unbroken")}) == 1


def test_a_damaged_checkpoint_is_named_and_passed_over(cli, command, tmp_path):
    assert cli(*command(2, 8, "--checkpoint-every", 2)).status == 0
    expected, checkpoints = losses("out"), list_checkpoints(tmp_path / "out/checkpoints")
    assert list(checkpoints) == [4, 6, 8]
    content = bytearray((path := checkpoints[8] / "rank-1.safetensors").read_bytes())
    content[-100] ^= 1
    path.write_bytes(content)
    with (tmp_path / "out/metrics.jsonl").open("a") as file:
        file.write('{"step": 9, "lo')
    ended = cli(*command(2, 8))
    assert ended.status == 0 and "step-00000008 is damaged: rank-1.safetensors" in ended.err
    assert "from " + str(checkpoints[6]) in ended.err and losses("out") == expected
    assert len(list(tmp_path.glob("out/checkpoints/step-00000008.damaged-*/rank-1.safetensors"))) == 1


def test_another_runs_folder_is_refused_but_moved_files_are_not(cli, refused, command, tmp_path):
    assert cli(*command(1, 2)).status == 0
    before = (tmp_path / "out/metrics.jsonl").read_bytes()
    np.save(tmp_path / "other.npy", np.arange(100))
    (tmp_path / "longer.json").write_text('{"world_size": 1, "seq_len": 9, "global_batch": 4}')
    for option, cause in [
        (["--seed", 1], "seed is 0 there and 1 here"),
        (["--data", "other.npy"], "there and other.npy here"),
        (["--plan", "longer.json"], "seq_len is 8 there and 9 here"),
        (["--model", "demo"], "is of another model"),
        (["--model", "out/model"], "holds another run: model is"),
        (["--steps", 1], "at step 2 already"),
    ]:
        assert cause in refused(*command(1, 3, *option))
    assert (tmp_path / "out/metrics.jsonl").read_bytes() == before
    np.load("ids.npy").astype("<u2").tofile("moved.bin")
    assert cli(*command(1, 3, "--data", "moved.bin", "--model", shutil.copy("tiny.json", "moved.json"))).status == 0
    shutil.rmtree("out/checkpoints")
    assert "holds a model, and no checkpoint" in refused(*command(1, 4))


class KilledAt:
    """Kills a rank before the nth file operation of its saves, so that every stage of a save is hit."""

    def __init__(self, rank, operation):
        self.rank, self.operation = rank, operation

    def __call__(self, worker, job):
        def deadly(function):
            def call(*args, **kwargs):
                self.operation -= 1
                if self.operation < 0 and worker.number == self.rank:
                    os.kill(os.getpid(), signal.SIGKILL)
                return function(*args, **kwargs)

            return call

        save.sync, save.save_file, shutil.rmtree, Path.rename = map(
            deadly, (save.sync, save.save_file, shutil.rmtree, Path.rename)
        )
        return loop.work(worker, job)


def test_a_kill_at_any_stage_of_a_save_leaves_a_run_that_resumes(cli, command, monkeypatch, tmp_path):
    assert cli(*command(1, 30, out="unbroken")).status == 0
    options, rng = ["--checkpoint-every", 1, "--keep-checkpoints", 1], random.Random(0)
    for rank, operation in [*((0, n) for n in range(12)), (1, 2), (1, 3)]:
        monkeypatch.setattr(recovery, "work", KilledAt(rank, operation))
        monkeypatch.setattr(policy, "MOST_FAULTS", 1)
        ended = cli(*command(rng.choice([2, 3]), 30, *options))
        assert ended.status == 1 and f"rank {rank} was killed" in ended.err and "damaged" not in ended.err
    assert list_checkpoints(tmp_path / "out/checkpoints")
    monkeypatch.setattr(recovery, "work", loop.work)
    assert cli(*command(2, 30, *options)).status == 0
    assert losses("out") == pytest.approx(losses("unbroken"), rel=1e-5)
    assert os.listdir("out/checkpoints") == ["step-00000030"]


def test_sigterm_saves_and_exits(cli, command, tmp_path):
    with autotune(*command(3, 10**6)) as run:
        until((tmp_path / "out/metrics.jsonl").exists)
        children = run.children(recursive=True)
        assert {worker["pid"] for worker in json.loads((tmp_path / "out/workers.json").read_text())} < {
            c.pid for c in children
        }
        run.terminate()
        output = run.communicate(timeout=60)[0]
    done = len(losses("out"))
    assert run.returncode == 143 and f"Stopped after step {done}" in output and not any(map(alive, children))
    assert list(list_checkpoints(tmp_path / "out/checkpoints")) == [done] and not (tmp_path / "out/model").exists()
    assert cli(*command(2, done + 2)).status == cli(*command(1, done + 2, out="unbroken")).status == 0
    assert losses("out") == pytest.approx(losses("unbroken"), rel=1e-4)


@pytest.mark.slow
def test_ctrl_c_saves_even_when_the_output_has_no_reader(command, tmp_path):
    with autotune(*command(2, 10**6)) as run:
        until((tmp_path / "out/metrics.jsonl").exists)
        run.stdout.close()  # As when Ctrl-C has ended the tee in `autotune train | tee log`.
        run.send_signal(signal.SIGINT)
        run.wait(60)
    assert list(list_checkpoints(tmp_path / "out/checkpoints")) == [len(losses(tmp_path / "out"))]


def room_for_two(worker, job):
    write = save.save_file

    def limited(tensors, path):
        return (
            write(tensors, path) if len(list_checkpoints(job.checkpoints)) < 2 else Path("/dev/full").write_bytes(b"x")
        )

    save.save_file = limited
    return loop.work(worker, job)


def test_on_a_small_disk_old_checkpoints_and_tensorboard_give_way(cli, command, monkeypatch):
    monkeypatch.setattr(recovery, "work", room_for_two)
    monkeypatch.setattr(
        "torch.utils.tensorboard.SummaryWriter.add_scalar", lambda *_: Path("/dev/full").write_bytes(b"x")
    )
    ended = cli(*command(2, 5, "--checkpoint-every", 1, "--tensorboard"))
    assert ended.status == 0 and ended.err.count("TensorBoard gets no more metrics: No space left") == 1
    assert list(list_checkpoints(Path("out/checkpoints"))) == [4, 5]


def disk_fills(worker, job):
    write = save.save_file

    def full_after_step_two(tensors, path):
        return write(tensors, path) if "00002" in str(path) else Path("/dev/full").write_bytes(b"x")

    save.save_file = full_after_step_two
    return loop.work(worker, job)


def test_a_full_disk_keeps_the_last_good_checkpoint_and_says_so(cli, command, monkeypatch, tmp_path):
    monkeypatch.setattr(recovery, "work", disk_fills)
    ended = cli(*command(2, 7, "--checkpoint-every", 2, "--keep-checkpoints", 1))
    said = f"No space left on device. The last good checkpoint, {tmp_path}/out/checkpoints/step-00000002, is kept."
    assert ended.status == 1 and f"{said} The training goes on." in ended.err and ended.err.endswith(f"{said}\n")
    assert os.listdir("out/checkpoints") == ["step-00000002"] and len(losses("out")) == 7


def test_the_plans_interval_decides_when_to_save(cli, command, tmp_path):
    costs = dict.fromkeys(["step_time_s", "checkpoint_stall_s", "checkpoint_write_s", "recovery_s"], 0)
    chosen = {"trial": 0, "survives": True, "checkpoint_interval_s": 1e-3, "expected_tokens_per_s": 1, **costs}
    plan = {**json.loads((tmp_path / "2.json").read_text()), "goodput": {"mtbf_s": 1, "chosen": chosen}}
    (tmp_path / "2.json").write_text(json.dumps(plan))
    assert cli(*command(2, 12)).status == cli(*command(2, 12, "--checkpoint-every", 8, out="counted")).status == 0
    assert len(list_checkpoints(tmp_path / "out/checkpoints")) > 1
    assert list(list_checkpoints(tmp_path / "counted/checkpoints")) == [8, 12]


def test_a_run_that_diverges_stops_and_keeps_its_checkpoints(cli, command, tmp_path):
    assert cli(*command(2, 2)).status == 0
    ended = cli(*command(2, 9, "--lr", 1e30))
    assert ended.status == 1 and "so it was not applied" in ended.err
    assert list(list_checkpoints(tmp_path / "out/checkpoints")) == [2] and np.isfinite(losses("out")).all()
    assert cli(*command(2, 4)).status == 0 and len(losses("out")) == 4
