"""`autotune train` through lost, hung and slow workers. Each run must equal one that nothing disturbed."""

import json
import os
import signal
import threading
import time
from dataclasses import replace
from functools import partial
from itertools import cycle, repeat
from pathlib import Path

import numpy as np
import pytest
import torch

from benchmarks.faults.chaos import IN_A_RECOVERY, IN_A_STEP, Fault, read_lines
from tests.autotune.tuner.test_interruptions import alive, autotune, until
from tests.tiny import write_config
from trainer.checkpoint.format import list_checkpoints
from trainer.comm import groups
from trainer.engine.engine import Engine
from trainer.engine.pipeline import Pipeline
from trainer.models.finding import find_model
from trainer.run.controller import policy, recovery
from trainer.run.controller.repairs import rejoin_request
from trainer.run.protocol import StepReport
from trainer.run.records.journal import Journal
from trainer.run.records.ledger import load_account
from trainer.run.worker import loop, probe

DEGREE_2 = {"world_size": 4, "default": {"tp": 2}}
OUT = Path("out")


def world_sizes():
    return [line["world_size"] for line in read_lines(OUT / "metrics.jsonl")]


def events(kind):
    return [event for event in read_lines(OUT / "events.jsonl") if event["event"] == kind]


def test_four_ranks_go_down_to_one_with_no_checkpoint(train):
    faults = [Fault(3, "backward", 0), Fault(5, "commit", 2), Fault(7, "optimizer", 0)]
    ended = train(DEGREE_2, 9, faults=faults)
    assert ended.status == 0 and "rank 0 was killed by signal 9" in ended.err and "3 ranks (degree 1+2)" in ended.err
    assert "rank 2 (worker 3) was killed" in ended.err and "Goodput" in ended.err
    sizes = world_sizes()  # Step 5 counts for whichever world is first past its commit point.
    assert sizes[:4] == [4, 4, 3, 3] and sizes[5:] == [2, 2, 1, 1] and load_account(OUT).missing_workers == [0, 1, 3]
    train.assert_undisturbed()


def test_adapters_and_frozen_weights_move_to_the_survivors(train):
    ended = train(DEGREE_2, 6, "--lora-rank", 2, faults=[Fault(3, "backward", 0), Fault(5, "optimizer", 2)])
    assert ended.status == 0 and world_sizes()[-1] == 2 and not events("went_back") and (OUT / "adapter").exists()
    train.assert_undisturbed("--lora-rank", 2)


def test_experts_and_sequences_move_to_the_survivors(train):
    """The fallback for 2 ranks cuts the experts by channel, so their state changes its dimension on the way."""
    write_config(Path("tiny.json"), "mixtral")
    blocks = {"*.attn": {"cp": 2}, "*.0.mlp": {"ep": 2}, "*.1.mlp": {"ep": 2, "exchange": "all_to_all"}}
    plan = {"world_size": 4, "blocks": blocks, "fallbacks": [{"world_size": 2, "default": {"tp": 2}}]}
    ended = train(plan, 7, faults=[Fault(3, "backward", 0), Fault(5, "forward", 2)])
    assert ended.status == 0 and "attn cp 1+2, mlp ep 1+2" in ended.err and world_sizes()[-1] == 2, ended.err
    assert not events("went_back")
    train.assert_undisturbed()


def test_a_pipeline_loses_a_rank_of_each_stage_and_then_a_whole_stage(train):
    plan = {
        "world_size": 4,
        "micro_batches": 3,
        "stages": [{"ranks": [0, 1], "layers": 1}, {"ranks": [2, 3], "layers": 1}],
    }
    faults = [Fault(3, "backward", 3), Fault(8, "gradient sync", 0), Fault(11, "gradient sync", 0)]
    ended = train(plan, 12, "--checkpoint-every", 3, faults=faults)
    assert ended.status == 0 and "2 stages), from the survivors" in ended.err and world_sizes()[-1] == 1
    train.assert_undisturbed()


@pytest.mark.parametrize(("schedule", "layers"), [("interleaved", [0, 1, 1, 0]), ("zero-bubble", [1, 1])])
def test_a_killed_rank_is_survived_under_each_schedule(train, schedule, layers):
    stages = [{"ranks": [[0, 1], [2, 3]][n % 2], "layers": own} for n, own in enumerate(layers)]
    plan = {"world_size": 4, "micro_batches": 3, "stages": stages, "schedule": schedule}
    ended = train(plan, 12, faults=[Fault(3, "backward", 3), Fault(8, "forward", 0)])
    assert ended.status == 0 and ended.err.count(f"{schedule}), from the survivors") == 2 and world_sizes()[-1] == 2
    train.assert_undisturbed()


def test_chaos(train, monkeypatch):
    monkeypatch.setitem(policy.CONNECT_S, "cpu", 3)  # Only this ends the wait for a peer that dies as it connects.
    points = [*IN_A_STEP, *IN_A_RECOVERY]
    faults = [
        Fault(7, "forward", 1, "stop"),
        Fault(7, "transfer", 2),
        Fault(12, "gradient sync", 0, "raise"),
        Fault(15, "save", 0),
        Fault(15, "connecting", 1),
        Fault(22, "evaluation", 0),
        Fault(27, "optimizer", 3, "raise"),
        Fault(29, "save", 1, "raise"),
        Fault(33, "commit", 1, "stop"),
        Fault(38, "backward", 0),
        Fault(38, "backward", 1),
        Fault(50, "export", 0),
    ]
    assert {fault.point for fault in faults} > set(points)
    np.save("held.npy", np.load("ids.npy")[::-1].copy())
    options = ["--eval-data", "held.npy", "--eval-every", 4, "--eval-batches", 1]
    ended = train(DEGREE_2, 50, *options, "--checkpoint-every", 3, "--rejoin-after", "0.01s", faults=faults)
    assert ended.status == 0 and "a signal had stopped it" in ended.err and "planted" in ended.err, ended.err
    assert 4 in world_sizes()[10:] and not list(OUT.glob(".model*"))
    train.assert_undisturbed(*options)


@pytest.mark.alone
def test_a_rank_that_hangs_is_told_from_those_that_wait_for_it(train, monkeypatch):
    monkeypatch.setitem(policy.CONNECT_S, "cpu", 1.5)
    ended = train({"world_size": 3}, 5, "--hang-timeout", "2s", faults=[Fault(3, "backward", 1, "hang")])
    assert ended.status == 0 and "rank 1 hung" in ended.err and world_sizes() == [3, 3, 2, 2, 2]
    assert "in _at" in (OUT / "logs/train.log").read_text()
    assert load_account(OUT).seconds["recovery"] > 3


@pytest.mark.parametrize("plan", [{"world_size": 3, "zero": 1}, {"world_size": 2, "blocks": {"*1.mlp": {"tp": 2}}}])
def test_with_no_other_copy_it_takes_the_checkpoint_or_stops(train, plan):
    ended = train(plan, 12, faults=[Fault(3, "forward", 1)])
    assert ended.status == 1 and "rank 1 was killed" in ended.err and "there is no checkpoint yet" in ended.err
    assert json.loads((OUT / "workers.json").read_text()) == []
    # The second save waits for the first, which is then surely whole.
    ended = train(plan, 12, "--checkpoint-every", 4, faults=[Fault(11, "forward", 1)])
    assert ended.status == 0 and "from step-0000000" in ended.err and world_sizes()[8:] == [plan["world_size"] - 1] * 4
    assert load_account(OUT).seconds["repeated_work"] > 0
    train.assert_undisturbed()


def test_memory_decides_the_plan_and_a_model_that_no_longer_fits_is_saved(train, monkeypatch):
    limit = ["--memory-limit", f"{16 * find_model('tiny.json').shape.elements - 1}B"]  # Just short of a whole copy.
    ended = train(DEGREE_2, 3, *limit, faults=[Fault(2, "forward", 3)], out="roomier")
    assert ended.status == 0 and "3 ranks (degree 2+1, ZeRO-1)" in ended.err
    ended = train({"world_size": 2}, 9, *limit, faults=[Fault(4, "forward", 0)])
    assert ended.status == 1 and "no longer fits on 1 rank" in ended.err and "Step 3 is saved" in ended.err
    record = Journal.event

    def repair_once_it_waits(journal, kind, *args, **fields):
        record(journal, kind, *args, **fields)
        if kind == "waiting":
            rejoin_request(OUT, 1).touch()

    monkeypatch.setattr(Journal, "event", repair_once_it_waits)
    ended = train({"world_size": 2}, 9, *limit, "--rejoin-after", "1h", faults=[Fault(6, "forward", 1)])
    assert ended.status == 0 and "Waiting for a repair" in ended.err and world_sizes() == [2] * 9
    train.assert_undisturbed()


def test_a_stored_fallback_that_runs_out_of_memory_gives_way(train):
    stored = {"world_size": 2, "default": {"tp": 2}}
    ended = train({"world_size": 3, "fallbacks": [stored]}, 6, work=dies_then_overflows)
    assert ended.status == 0 and "ran out of memory" in ended.err and world_sizes() == [3, 3, 2, 2, 2, 2]
    assert [event["message"].partition("(")[2][:8] for event in events("regrouped")] == ["degree 2", "degree 1"]
    train.assert_undisturbed()


def before_each_step(action):
    commit = Engine.forward_backward
    Engine.forward_backward = lambda trainer, *args: (action(trainer), commit(trainer, *args))[1]


def dies_then_overflows(worker, job):
    def act(trainer):
        if trainer.steps == 2 and worker.number == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        if len(trainer.layout.groups["embed"]) == 1 and worker.number == 1:
            raise torch.OutOfMemoryError("planted")

    before_each_step(act)
    loop.work(worker, job)


def dies_while_sending(worker, job):
    """Once in a send and once in a sum, each so large that the peer has read only a part."""

    def act(trainer):
        size, rank = trainer.layout.world_size, trainer.comm.rank
        if size > 1 and trainer.steps == 5 - size:
            large = torch.ones(2**26, device=worker.device)
            trainer.comm.total(large[:1].clone())
            if rank == size - 1:
                threading.Timer(0.02, os.kill, (os.getpid(), signal.SIGKILL)).start()
            while size == 2:
                trainer.comm.all_reduce(large, (0, 1))()
            while rank != 1:
                groups.exchange(trainer.comm.transport, [(0, large)] * (rank == 2), [(2, large)] * (rank == 0))

    before_each_step(act)
    loop.work(worker, job)


def test_a_peer_that_dies_in_the_middle_of_a_message_does_not_hang_its_receiver(train):
    ended = train({"world_size": 3}, 5, "--hang-timeout", "40s", work=dies_while_sending)
    assert ended.status == 0 and "hung" not in ended.err and world_sizes() == [3, 3, 2, 1, 1], ended.err


def signalled(worker, job):
    def act(trainer):
        if trainer.steps == 2 and worker.number == 1:
            os.kill(os.getpid(), signal.SIGTERM)
        if trainer.steps == 5 and worker.number == 1:
            os.kill(os.getppid(), signal.SIGKILL)
            time.sleep(60)

    before_each_step(act)
    loop.work(worker, job)


def test_a_signal_to_one_worker_is_named_and_so_is_the_servers_death(train):
    ended = train({"world_size": 2}, 9, work=signalled)
    assert ended.status == 143 and "rank 1 got a signal" in ended.err and "Stopped after step 3" in ended.out
    ended = train({"world_size": 2}, 9, work=signalled)
    assert ended.status == 1 and "starts the ranks died" in ended.err and "Step 3 is saved" in ended.err


class Recurring:
    def __init__(self, how):
        self.how = how

    def __call__(self, worker, job):
        def act(trainer):
            if trainer.steps == 2 and trainer.comm.rank == 0:
                trainer.checkpoints.wait()  # Or the death would race with the save of step 2.
                os.abort() if self.how == "die" else int("bad data")

        before_each_step(act)
        loop.work(worker, job)


@pytest.mark.parametrize(("how", "cause"), [("raise", "ValueError: invalid literal"), ("die", "signal 6")])
def test_a_fault_that_recurs_is_not_retried_for_ever(train, monkeypatch, how, cause):
    monkeypatch.setattr(policy, "MOST_FAULTS", 4)
    options = ["--rejoin-after", "0.01s", "--checkpoint-every", 1 if how == "die" else 9]
    ended = train({"world_size": 2}, 9, *options, work=Recurring(how))
    assert ended.status == 1 and cause in ended.err.splitlines()[-1]
    assert "with no step past 2. Step 2 is saved" in ended.err


def aborted_under_zero(worker, job):
    """An aborted NCCL gather gives garbage, and no error. Here the third step's all do, and its commit fails."""
    start_gather, commit, struck = groups.ProcessGroups.start_gather, Engine.forward_backward, []

    def garbled(self, *args):
        finish = start_gather(self, *args)
        return lambda: finish().fill_(torch.nan)

    def aborted(trainer, *args):
        if trainer.steps != 2 or struck:
            return commit(trainer, *args)
        groups.ProcessGroups.start_gather = garbled
        struck.append(commit(trainer, *args))
        groups.ProcessGroups.start_gather = start_gather
        raise RuntimeError("aborted")

    Engine.forward_backward = aborted
    loop.work(worker, job)


def test_what_an_aborted_collective_leaves_does_not_reach_the_state(train):
    assert train({"world_size": 2, "zero": 1}, 4, work=aborted_under_zero).status == 0 and events("error")
    train.assert_undisturbed()


def test_a_worker_rejoins_when_asked_and_a_killed_supervisor_leaves_a_run_that_resumes(train, cli, device_type):
    if device_type == "cuda":
        pytest.skip("the command is started on the CPU")

    def listed():
        return json.loads((OUT / "workers.json").read_text())

    assert "No training is running" in cli("rejoin", "out").err
    with autotune(*train.words({"world_size": 3}, 10**6, "--checkpoint-every", 5)) as run:
        until(world_sizes)
        assert cli("rejoin", "out").out == "Every worker is running or starting.\n"
        first = listed()
        os.kill(first[0]["pid"], signal.SIGKILL)
        until(lambda: world_sizes()[-1] == 2)
        assert [(w["rank"], w["pid"]) for w in listed()] == [(0, first[1]["pid"]), (1, first[2]["pid"])]
        assert "The missing workers are [0]" in cli("rejoin", "out", "--worker", 1).err
        assert cli("rejoin", "out").status == 0
        until(lambda: world_sizes()[-1] == 3 and list_checkpoints(OUT / "checkpoints"))
        children = run.children(recursive=True)
        os.kill(listed()[1]["pid"], signal.SIGSTOP)
        run.kill()
        until(lambda: not any(map(alive, children)))
    earlier = load_account(OUT)
    assert train(DEGREE_2, len(world_sizes()) + 2).status == 0
    assert all(load_account(OUT).seconds[cause] >= earlier.seconds[cause] for cause in ("start_up", "recovery"))
    assert load_account(OUT).wall_s > earlier.wall_s
    train.assert_undisturbed()


@pytest.mark.alone
def test_each_delay_lands_in_its_cause(train, monkeypatch):
    delays = {"data": "data_waits", "backward": "straggler_waits", "snapshot": "checkpoint_stalls"}
    faults = [Fault(4 + 2 * index, point, 1, "2.0") for index, point in enumerate([*delays, "evaluation"])]
    np.save("held.npy", np.load("ids.npy")[::-1].copy())
    options = ["--checkpoint-every", 8, "--eval-data", "held.npy", "--eval-every", 10, "--eval-batches", 1]
    clock = [time.monotonic()]  # It stops with the run, before the report is drawn from the finished ledger.
    monkeypatch.setattr(
        "autotune.training.start.train_elastically",
        lambda *args: (recovery.train_elastically(*args), clock.append(time.monotonic()))[0],
    )
    monkeypatch.setitem(policy.CONNECT_S, "cpu", 0.8)  # A wait for a peer may outlast the timeout for connecting.
    assert train({"world_size": 2, "default": {"tp": 2}}, 12, *options, faults=faults).status == 0 and not events(
        "error"
    )
    account = load_account(OUT)
    assert account.wall_s == pytest.approx(clock[1] - clock[0], rel=0.03)
    assert all(1.9 < account.seconds[cause] < 2.9 for cause in (*delays.values(), "evaluation")), account.seconds
    assert account.seconds["productive"] < 1.9 and 0 < account.exposed_communication < 1


@pytest.fixture
def in_lockstep(monkeypatch):
    """Has the run judge its ranks by their reported times alone, and say which step it has dealt with."""
    tick = recovery.RunDriver.tick

    def tick_and_tell(driver):
        run = driver._run
        run.forming_s = 0  # test_policy.py has the wait for new widths.
        tick(driver)
        if run.reports and not run.reports.by_step:
            Path(f"booked-{run.steps}").touch()

    monkeypatch.setattr(recovery.RunDriver, "tick", tick_and_tell)
    monkeypatch.setattr(recovery, "have_own_devices", lambda *_: True)


def pretending():
    """Returns work(step, seconds), which makes this worker report that compute time for its next step."""
    packed, laps_s = StepReport.packed, {}
    StepReport.packed = lambda report: packed(replace(report, laps_s=laps_s))

    def work(step, seconds):
        while step and not Path(f"booked-{step}").exists():
            time.sleep(0.002)
        laps_s["work"] = seconds

    return work


def slow_for_a_while(worker, job):
    accumulate, work = Pipeline.accumulate, pretending()

    def slowed(pipeline, batch, seed, step, *rest):
        tokens = len(loop.rows_needed(pipeline._model.layout, worker.number, job.rows, job.seq_len))
        work(step, 0.06 * tokens * (2 if worker.number == 1 and 3 <= step < 16 else 1))
        return accumulate(pipeline, batch, seed, step, *rest)

    Pipeline.accumulate = slowed
    loop.work(worker, job)


def test_tokens_move_off_a_slow_rank_and_back(train, in_lockstep):
    ended = train({"world_size": 2}, 34, work=slow_for_a_while)
    assert ended.status == 0 and "warning: rank 1 is slow" in ended.err
    assert [event["tokens"] for event in events("rebalanced")] == [[32, 16], [24, 24]] and not events("regrouped")
    train.assert_undisturbed()


def congested_for_a_while(worker, job, late_peer=False):
    congested, wait, exchange = [False], groups.ProcessGroups._wait, probe.exchange

    def slow_wait(self, works, cause):
        self.mark("work")
        time.sleep(0.04 * (congested[0] and cause == "gradient"))
        self.mark(cause)
        wait(self, works, cause)

    before_each_step(lambda trainer: congested.__setitem__(0, 6 <= trainer.steps < 18))
    # A busy host keeps its rank from most messages for a while, but not from all.
    delays_s = cycle([0.06 * worker.number] * 10 + [0] * 3) if late_peer else repeat(0.06)
    groups.ProcessGroups._wait, probe.exchange = (
        slow_wait,
        lambda *args: (time.sleep(0.01 + (next(delays_s) if congested[0] else 0)), exchange(*args)),
    )
    loop.work(worker, job)


@pytest.mark.alone
def test_a_slow_link_is_named_and_the_plan_that_needs_it_least_takes_over(train, monkeypatch):
    monkeypatch.setattr("trainer.resilience.congestion.RECHECK_S", 0)
    monkeypatch.setattr("trainer.resilience.congestion.PROBE_SHARE", 1)
    stored = [{"world_size": 2, "zero": 3}, {"world_size": 2, "default": {"tp": 2}}]
    ended = train(
        {"world_size": 2, "global_batch": 6, "seq_len": 8, "fallbacks": stored}, 70, work=congested_for_a_while
    )
    assert ended.status == 0 and "The link between rank 0 and rank 1 is slow" in ended.err
    assert [event["message"].partition("(")[2][:9] for event in events("regrouped")] == ["degree 2)", "degree 1)"]
    train.assert_undisturbed()


@pytest.mark.alone
def test_a_late_peer_is_no_slow_link(train, monkeypatch):
    probes, probe_links = [], policy._probe
    monkeypatch.setattr(policy, "_probe", lambda *args: probes.append(args) or probe_links(*args))
    ended = train({"world_size": 2}, 22, work=partial(congested_for_a_while, late_peer=True))
    assert ended.status == 0 and len(probes) > 1 and not events("slow_link")
