"""`autotune train` with second copies, spares, uneven widths and flipped bits."""

import json
import os
import signal
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest

from autotune.training import start as command
from benchmarks.faults.chaos import SECONDED, Fault
from benchmarks.faults.many_workers import simulate
from tests.autotune.faults.test_recovery import OUT, before_each_step, events, in_lockstep, pretending, world_sizes  # noqa: F401
from tests.autotune.tuner.test_interruptions import until
from tests.tiny import write_config
from trainer.checkpoint.format import list_checkpoints
from trainer.engine.pipeline import Pipeline
from trainer.models.finding import find_model
from trainer.run.records.ledger import load_account
from trainer.run.worker import loop
from trainer.state.gradients import Gradients

# ruff: noqa: F811


@pytest.fixture
def on_hosts(monkeypatch):
    """Has the run take its workers for those of several hosts."""
    make = command.Resources
    return lambda *hosts: monkeypatch.setattr(command, "Resources", lambda *args: replace(make(*args), hosts=hosts))


def replicated(name):
    write_config(Path("tiny.json"), "mixtral" if name == "ep" else "mistral")
    return SECONDED[name](2)


@pytest.mark.parametrize(
    ("name", "points"),
    [
        ("ZeRO-3", ("commit", "second copy")),
        ("tp 4", ("optimizer", "backward")),
        ("ep", ("second copy", "commit")),
        ("2 stages", ("forward", "optimizer")),
    ],
)
def test_with_two_copies_two_kills_need_no_checkpoint(train, name, points):
    ended = train(replicated(name), 8, faults=[Fault(3, points[0], 1), Fault(6, points[1], 0)])
    assert ended.status == 0 and world_sizes()[-1] == 2 and ended.err.count("2 copies), from the survivors") == 2, ended
    assert not events("corruption")
    train.assert_undisturbed()


def loses_workers(worker, job, lost, step=3):
    def act(trainer):
        if trainer.steps == step and worker.number == lost[0]:
            pids = {each["worker"]: each["pid"] for each in json.loads((job.out / "workers.json").read_text())}
            for other in lost[::-1]:
                os.kill(pids[other], signal.SIGKILL)

        (job.out / f"stages-{worker.number}").write_text(str(list(map(len, trainer.layout.stages))))

    before_each_step(act)
    loop.work(worker, job)


@pytest.mark.parametrize(
    ("name", "hosts", "lost"),
    [("ZeRO-3", (1, 2, 1), (1, 2)), ("tp 4", (2, 2), (2, 3)), ("ep", (1, 3), (1, 2, 3)), ("2 stages", (2, 2), (2, 3))],
)
def test_with_two_copies_a_whole_host_may_go(train, on_hosts, name, hosts, lost):
    on_hosts(*hosts)
    ended = train(replicated(name), 6, work=partial(loses_workers, lost=lost))
    assert ended.status == 0 and world_sizes() == [4] * 3 + [4 - len(lost)] * 3 and not events("went_back"), ended
    train.assert_undisturbed()


def test_a_loss_of_both_copies_takes_the_checkpoint_and_adapters_have_copies_too(train):
    options = "--lora-rank", 2, "--checkpoint-every", 2
    ended = train(replicated("tp 4"), 7, *options, work=partial(loses_workers, lost=(1, 2), step=5))
    assert ended.status == 0 and "2 copies), from step-" in ended.err, ended
    assert (
        train(replicated("ZeRO-3"), 10, faults=[Fault(9, "backward", 2)]).status == 0 and len(events("went_back")) == 1
    )
    train.assert_undisturbed(*options)


def test_the_second_copy_is_given_up_last_and_the_run_says_so(train):
    limit = f"{9 * find_model('tiny.json').shape.elements}B"
    ended = train(
        {"world_size": 3, "zero": 3, "copies": 2}, 4, "--memory-limit", limit, faults=[Fault(3, "forward", 1)]
    )
    assert ended.status == 0 and "from the survivors' state. The state replica no longer fits." in ended.err, ended


def test_a_spare_takes_a_lost_ranks_place_and_a_repaired_worker_stands_by(train):
    faults = [Fault(3, "backward", 0), Fault(4, "data", 0, "await spare"), Fault(8, "forward", 1)]
    plan = {"world_size": 2, "default": {"tp": 2}, "copies": 2}
    ended = train(plan, 10, "--spares", 1, "--rejoin-after", "0.01s", faults=faults)
    assert ended.status == 0 and world_sizes() == [2] * 10 and len(events("regrouped")) == 2, ended
    assert "rank 1 was killed" in ended.err and not load_account(OUT).seconds["lost_capacity"]
    train.assert_undisturbed()


def test_a_pipelines_damaged_groups_are_packed_into_one_replica(train):
    stages = [{"ranks": [0, 1, 2], "layers": 1}, {"ranks": [3, 4, 5], "layers": 1}]
    plan = {"world_size": 6, "stages": stages, "micro_batches": 2}
    ended = train(plan, 6, work=partial(loses_workers, lost=(0, 1)))
    assert ended.status == 0 and not events("went_back") and (OUT / "stages-5").read_text() == "[2, 2]", ended
    train.assert_undisturbed()


def test_spares_and_audits_are_refused_where_they_cannot_work(train, cli):
    assert "leaves none of the 2 workers" in cli("train", "--model", "tiny.json", "--steps", 1, "--spares", 2).err
    assert "world_size with --spares is 65" in train({"world_size": 2}, 1, "--spares", 63).err
    write_config(Path("tiny.json"), "mistral", attention_dropout=0.1)
    ended = train({"world_size": 2}, 1, "--audit-every", 5)
    assert ended.status == 2 and "attention_dropout" in ended.err


def narrow_for_a_while(worker, job):
    accumulate, work = Pipeline.accumulate, pretending()

    def slowed(pipeline, batch, seed, step, *rest):
        layout = pipeline._model.layout
        head = layout.shape.blocks[-1]
        slowness = 2.5 if worker.rank and 3 <= step < 18 else 1
        work(step, 0.4 * len(layout.units(head, worker.rank)) / head.units * slowness)
        return accumulate(pipeline, batch, seed, step, *rest)

    Pipeline.accumulate = slowed
    loop.work(worker, job)


def test_a_slow_rank_of_a_group_gets_narrower_widths_and_gets_them_back(train, in_lockstep):
    ended = train({"world_size": 2, "default": {"tp": 2}, "copies": 2}, 42, work=narrow_for_a_while)
    assert ended.status == 0 and "widths have changed: rank 1's group" in ended.err and not events("corruption"), ended
    first, *_, last = (event["widths"] for event in events("rebalanced") if "widths" in event)
    assert first[0] == 1 and 0.3 < first[1] < 0.6 and last == [1, 1]
    train.assert_undisturbed()


@pytest.mark.parametrize(
    ("plan", "flip", "named"),
    [
        ({"world_size": 3}, "flip weight 22", "rank 1."),
        ({"world_size": 2, "zero": 3, "copies": 2}, "flip exp_avg 29", "rank 0 or rank 1."),
        ({"world_size": 2, "default": {"tp": 2}, "copies": 2}, "flip exp_avg_sq 31", "rank 0 or rank 1."),  # NaN.
    ],
)
def test_a_flipped_bit_sends_the_run_back_and_reaches_no_checkpoint(train, plan, flip, named):
    faults = [Fault(3, "forward", 1, flip)]
    assert train(plan, 6, "--compare-every", 4, faults=faults).status == 0
    (first,) = events("corruption")
    assert first["message"].endswith(named) and first["step"] <= 4 and "all" in events("went_back")[0]["message"]
    ended = train(plan, 14, "--compare-every", 50, "--checkpoint-every", 4, faults=[Fault(10, "forward", 0, flip)])
    assert ended.status == 0 and "from step-00000008" in ended.err and len(events("corruption")) == 2, ended
    assert list(list_checkpoints(OUT / "checkpoints")) == [8, 12, 14] and load_account(OUT).seconds["checks"] > 0
    train.assert_undisturbed()


def test_a_bad_copy_is_not_handed_over_and_a_rank_that_is_bad_twice_is_sent_away(train):
    faults = [
        Fault(2, "forward", 0, "flip weight 22"),
        Fault(3, "forward", 3),
        Fault(5, "forward", 0, "flip weight 22"),
    ]
    ended = train({"world_size": 4}, 6, faults=faults)
    assert ended.status == 0 and [event["step"] for event in events("corruption")] == [2, 6], ended
    assert "rank 0 was sent away" in ended.err and world_sizes() == [2] * 6
    train.assert_undisturbed()


def miscomputes(worker, job, steps):
    """Rank 1's gradients are a little too large, until the fault is found. The copies still agree."""
    launch, step = Gradients.launch, [0]

    def wrong(gradients, block, *args):
        if worker.rank and step[0] in steps and block == "layers.0.mlp" and (steps[0] == 0 or not events("corruption")):
            gradients._params["model.layers.0.mlp.up_proj.weight"].grad.mul_(2 if worker.device.type == "cpu" else 50)
        launch(gradients, block, *args)

    Gradients.launch = wrong
    before_each_step(lambda trainer: step.__setitem__(0, trainer.steps + 1))
    loop.work(worker, job)


def test_an_audit_finds_wrong_arithmetic_before_it_is_saved(train):
    options = "--audit-every", 5, "--checkpoint-every", 4
    ended = train({"world_size": 2, "micro_batches": 1}, 12, *options, work=partial(miscomputes, steps=range(6, 99)))
    assert ended.status == 0 and "gradient of step 9 differed" in ended.err and "from step-00000004" in ended.err, ended
    train.assert_undisturbed()
    ended = train({"world_size": 2}, 12, *options, work=partial(miscomputes, steps=range(99)), out="broken")
    assert ended.status == 1 and "3 faults" in ended.err and "No step is saved" in ended.err, ended


def signals_the_spare(worker, job):
    def act(trainer):
        if trainer.steps == 2 and worker.number == 0:
            spare = json.loads((job.out / "workers.json").read_text())[-1]
            assert spare["rank"] is None
            os.kill(spare["pid"], signal.SIGTERM)
            until(lambda: events("lost"))

    before_each_step(act)
    loop.work(worker, job)


def test_a_spare_that_gets_a_signal_leaves_and_the_run_goes_on(train):
    ended = train({"world_size": 2}, 5, "--spares", 1, work=signals_the_spare)
    assert ended.status == 0 and "2 ranks and 1 spare" in ended.err and "worker 2 exited" in ended.err, ended
    assert world_sizes() == [2] * 5 and not events("regrouped")


def test_with_no_comparisons_the_flipped_bit_stays(train):
    """So the tests above fail without the check."""
    assert (
        train({"world_size": 2}, 4, "--compare-every", 0, faults=[Fault(2, "forward", 0, "flip weight 24")]).status == 0
    )
    with pytest.raises(AssertionError):
        train.assert_undisturbed()


def test_what_a_worker_is_sent_does_not_grow_with_the_world(tmp_path):
    small, large = (simulate(tmp_path / str(ranks), ranks, "llama-8b", steps=12) for ranks in (64, 640))
    assert large.worlds == [640, 639] and large.most_bytes <= small.most_bytes + 8
    assert "1×7" in large.regrouped and "from the survivors' state" in large.regrouped
