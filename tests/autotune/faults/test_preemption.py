"""A signal to stop that comes together with a lost rank."""

import os
import signal
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

from benchmarks.faults.chaos import read_lines
from tests.autotune.commands.test_trust import weights
from tests.autotune.faults.test_resume import command, losses  # noqa: F401
from trainer.checkpoint.format import list_checkpoints
from trainer.engine.engine import Engine
from trainer.run.controller import recovery
from trainer.run.records.ledger import load_account
from trainer.run.worker import loop

# ruff: noqa: F811


@dataclass
class Preempted:
    """After `steps` steps, rank 1 dies, and SIGTERM goes to the process `pid`, or else to rank 0."""

    steps: int
    pid: int | None

    def __call__(self, worker, job):
        commit = Engine.forward_backward

        def struck(trainer, *args):
            if trainer.steps == self.steps and worker.world_size > 1:
                if worker.number == 0:
                    os.kill(self.pid or os.getpid(), signal.SIGTERM)
                    Path("signalled").touch()
                else:
                    while not Path("signalled").exists():
                        time.sleep(0.01)
                    os.kill(os.getpid(), signal.SIGKILL)
            return commit(trainer, *args)

        Engine.forward_backward = struck
        return loop.work(worker, job)


def events():
    return [line["event"] for line in read_lines(Path("out/events.jsonl"))]


@pytest.mark.parametrize(("steps", "to_supervisor"), [(3, True), (3, False), (5, True)])
def test_the_survivors_save_with_no_new_plan_and_no_more_steps(cli, command, monkeypatch, steps, to_supervisor):
    """After 5 steps, the run is making its last checks."""
    with monkeypatch.context() as patch:
        patch.setattr(recovery, "work", Preempted(steps, os.getpid() if to_supervisor else None))
        ended = cli(*command("dp", 5))
    assert ended.status == 143 and f"Stopped after step {steps}" in ended.out and "regrouped" not in events()
    assert list(list_checkpoints(Path("out/checkpoints"))) == [steps]
    assert load_account(Path("out")).ending.how == "stopped"
    assert cli(*command(1, 5)).status == cli(*command(1, 5, out="unbroken")).status == 0
    assert losses("out") == pytest.approx(losses("unbroken"), rel=1e-5) and weights("out")


def test_a_run_that_tunes_does_not_reopen_its_search(cli, command, monkeypatch):
    monkeypatch.setattr(recovery, "work", Preempted(2, os.getpid()))
    ended = cli("train", "--model", "tiny.json", "--seq-len", 8, "--global-batch", 4, "--steps", 50, "--out", "out")
    assert ended.status == 143 and "lost" in events() and not {"tuning", "regrouped"} & set(events())
    # A plan that cuts the model leaves nothing to save.
    saved = list(list_checkpoints(Path("out/checkpoints")))
    assert (saved, "no step saved" in ended.out) == (([], True) if "went_back" in events() else ([2], False))


def test_with_some_of_the_state_lost_the_run_stops_at_its_checkpoint(cli, command, monkeypatch):
    assert cli(*command(2, 2)).status == 0
    monkeypatch.setattr(recovery, "work", Preempted(4, os.getpid()))
    ended = cli(*command(2, 9))
    assert ended.status == 143 and "Stopped after step 2" in ended.out and "regrouped" not in events()
    assert len(losses("out")) == 2
