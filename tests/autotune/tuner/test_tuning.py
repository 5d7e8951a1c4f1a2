"""`autotune train` with no plan. Whatever its trials do, a run must equal one process."""

import json
import math
import os
import signal
import time
from functools import partial
from pathlib import Path

import numpy as np
import optuna
import pytest
import torch
from safetensors.torch import load_file

from autotune.strategy import BlockStrategy
from autotune.study.record import Study
from autotune.tuner import in_run as tuning
from autotune.tuner.sampler import Choice, PlanSampler
from benchmarks.faults.chaos import Fault, Saboteur, read_lines
from tests.autotune.tuner.test_interruptions import alive, autotune, until
from tests.tiny import write_config
from trainer import Plan, load_plan
from trainer.checkpoint.format import list_checkpoints
from trainer.engine.engine import Engine
from trainer.layout.resolving import resolve
from trainer.models.finding import find_model
from trainer.resilience import congestion
from trainer.run.controller import plans, policy, recovery
from trainer.run.records.ledger import load_account
from trainer.run.worker import loop
from trainer.verify import shards

OUT = Path("out")
SLOW_LINK = congestion.SLOW
JOB = [
    "--model",
    "tiny.json",
    "--data",
    "ids.npy",
    "--seq-len",
    "8",
    "--global-batch",
    "6",
    "--lr",
    "1e-3",
    "--warmup-steps",
    "5",
]


@pytest.fixture
def steady(monkeypatch, shared_profiles):
    """A test beside this one can neither make a link look slow, nor make a world time out as it connects."""
    monkeypatch.setattr(congestion, "SLOW", math.inf)
    monkeypatch.setitem(policy.CONNECT_S, "cpu", 20)


@pytest.fixture
def train(cli, steady, monkeypatch, tmp_path):
    monkeypatch.setattr(recovery, "have_own_devices", lambda *_: False)
    monkeypatch.setattr("autotune.tuner.posterior.OWN_ERROR", 0.3)  # So that a second plan has a chance.
    write_config(tmp_path / "tiny.json", "mistral", tie_word_embeddings=True)
    np.save(tmp_path / "ids.npy", np.random.default_rng(0).integers(131, size=400))

    def run(steps, *options, work=loop.work):
        monkeypatch.setattr(recovery, "work", work)
        ended = cli("train", *JOB, "--steps", steps, "--out", OUT, *options)
        assert ended.status == 0, ended.err
        return ended

    def assert_as_one_process(*options, tolerance=1e-4):
        monkeypatch.setattr(recovery, "work", loop.work)
        lines = read_lines(OUT / "metrics.jsonl")
        assert (
            cli("train", *JOB, "--steps", len(lines), "--nproc", 1, "--no-tune", "--out", "one", *options).status == 0
        )
        assert not Path("one/study.db").exists()
        for ours, theirs in zip(lines, read_lines(Path("one/metrics.jsonl")), strict=True):
            compared = theirs.keys() & {"step", "loss", "grad_norm", "eval_loss"}
            assert {k: ours[k] for k in compared} == pytest.approx({k: theirs[k] for k in compared}, rel=tolerance)
        ours, theirs = (load_file(next(Path(out).glob("[am]*/*model.safetensors"))) for out in ("out", "one"))
        assert all((ours[name] - weight).norm() <= tolerance * weight.norm() for name, weight in theirs.items())
        account = load_account(OUT)
        assert sum(account.seconds.values()) == pytest.approx(account.wall_s, rel=1e-3)

    run.assert_as_one_process = assert_as_one_process
    return run


def whole(space):
    return space.uniform()[0]


def cut(space):
    return space.uniform()[-1]


def mlps_cut(space):
    return space.by_class(BlockStrategy(2 if cls.kind == "mlp" else 1) for cls in space.classes)


def zero_3(space):
    return space.strategy(([space.choices(cls)[2]] * len(cls.members) for cls in space.classes), 2)


def staged(space):
    return type(whole(space))(whole(space).blocks, whole(space).step._replace(micro_batches=2), (1, 1))


@pytest.fixture
def script(monkeypatch):
    """Gives these plans a turn each, on all ranks with sound links. The tuner then settles."""

    def use(*plans):
        waiting, choose = list(plans), PlanSampler.choose

        def scripted(sampler, stakes, *others):
            space = sampler.planner.space
            if space.world_size == 2 and waiting:
                return Choice(waiting.pop(0)(space), 3)
            return choose(sampler, stakes._replace(steps_left=0), *others)

        monkeypatch.setattr(PlanSampler, "choose", scripted)

    return use


def events(*kinds):
    return [event for event in read_lines(OUT / "events.jsonl") if event["event"] in kinds]


def trials_by_step():
    return [line.get("trial") for line in read_lines(OUT / "metrics.jsonl")]


def states():
    return [trial.state for trial in Study(OUT).outcomes()]


def test_plans_take_turns_on_the_runs_own_steps_and_every_command_reads_its_folder(train, script, cli, monkeypatch):
    script(whole, cut, mlps_cut, zero_3, cut, staged)
    checked, check_by = [], shards.check_by
    monkeypatch.setattr(shards, "check_by", lambda *args: checked.append(args[2]) or check_by(*args))
    turns, timed = [], tuning.LiveSearch.timed
    monkeypatch.setattr(
        tuning.LiveSearch, "timed", lambda own, got, *a: turns.append((own, [*got])) or timed(own, got, *a)
    )
    options = "--eval-fraction", 0.2, "--eval-every", 5
    ended = train(28, *options, "--checkpoint-every", 9, "--keep-checkpoints", 9)
    assert trials_by_step()[:24] == [trial for trial in (0, 1, 2, 3, 1, 4) for _ in range(4)]
    assert sorted(list_checkpoints(OUT / "checkpoints")) == [9, 18, 27, 28], "step 9 is a plan's first"
    assert len(checked) == 3, "whole blocks, and ways that have passed, are not checked"
    assert "settles on trial" in ended.err and not events("regrouped", "error", "went_back")
    train.assert_as_one_process(*options)

    listed, plan = json.loads(cli("trials", OUT, "--format", "json").out), load_plan(OUT / "plan.json")
    assert [(row["state"], row["timed_steps"]) for row in listed] == [("complete", n) for n in (3, 6, 3, 3, 3)]
    assert plan.measured.trial == trials_by_step()[-1] and plan.measured.peak_memory_bytes > 0
    assert plan.measured.step_time_s == pytest.approx(listed[plan.measured.trial]["step_time_s"])
    turn, (_, reports, *_) = Study(OUT).get("turns")[1], turns[1]
    assert turn["tokens"] == [48] * 3 and [report.step for report in reports] == [6, 7, 8]
    assert turn["times_s"][-1] == pytest.approx(sum(reports[-1].laps_s[lap] for lap in ("work", "wait", "update")))
    assert len(optuna.load_study(study_name=None, storage="sqlite:///out/study.db").trials) == 5
    seconds = load_account(OUT).seconds
    assert seconds["tuning"] > 0 and seconds["recovery"] == 0
    report = (OUT / "report.html").read_text()
    assert f"Trial {plan.measured.trial} wins" in report and "After step 24: The run settles" in report
    assert "Measured" in cli("export", "--plan", OUT / "plan.json", "--to", "megatron").out
    assert cli("run", "--model", "tiny.json", "--out", OUT).err.startswith("error: out holds the study of a training")

    before = Study(OUT).get("turns")
    assert cli("train", "--plan", OUT / "plan.json", "--steps", 36, "--out", OUT).status == 0
    assert trials_by_step()[28:] == [None] * 8 and Study(OUT).get("turns") == before


def test_a_tentative_step_is_undone_on_each_device(train, script, device_type, monkeypatch, tmp_path):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2 if device_type == "cuda" else 0)  # Ranks may share one.
    monkeypatch.setattr("autotune.training.start.is_fused", lambda *_: False)
    script(whole, cut, mlps_cut)
    train(9, work=Saboteur([Fault(5, "optimizer", 1, "raise")], tmp_path))
    assert states() == ["complete", "failed", "complete"] and not events("went_back")
    train.assert_as_one_process(tolerance=1e-4 if device_type == "cpu" else 8e-3)  # In bf16.


def test_a_short_run_stays_on_the_predicted_best_and_a_long_one_looks_further(train, monkeypatch):
    train(8, "--lora-rank", 2)
    assert trials_by_step() == [0] * 8
    choose = PlanSampler.choose
    monkeypatch.setattr(PlanSampler, "choose", lambda own, at, *rest: choose(own, at._replace(steps_left=10**6), *rest))
    assert "Profiling" not in train(24).err
    assert len(set(trials_by_step())) > 1 and "still open" in events("tuned")[-1]["message"]
    train.assert_as_one_process("--lora-rank", 2)


def failing(worker, job):
    """Cut MLPs need too much memory, ZeRO runs out of it after one rank's update, and stages have a wrong gradient."""
    commit, apply = Engine.forward_backward, Engine.apply

    def hungry(trainer, *args):
        degrees = {len(groups[0]) for groups in trainer.layout.groups.values()}
        if isinstance(trainer.optimizer, torch.optim.AdamW) and degrees == {1, 2}:
            torch.empty(2**26, dtype=torch.uint8)
        committed = commit(trainer, *args)
        if len(trainer.layout.stages) > 1:
            next(iter(trainer.trained.values())).grad.mul_(1.5)
        return committed

    def half_done(trainer, result):
        apply(trainer, result)
        if isinstance(trainer.optimizer, torch.optim.AdamW) and trainer.layout.having("zero") and worker.rank == 1:
            raise MemoryError("planted")

    Engine.forward_backward, Engine.apply = hungry, half_done
    loop.work(worker, job)


def test_a_plan_that_runs_out_of_memory_or_trains_another_model_costs_its_step_alone(train, script):
    script(cut, mlps_cut, zero_3, staged, whole)
    ended = train(10, "--memory-limit", "32MiB", work=failing)
    assert states() == ["complete", "oom", "oom", "failed", "complete"], ended.err
    assert "does not train the same model" in Study(OUT).trials()[3].reason and "limit is 32" in ended.err
    assert trials_by_step()[:8] == [0] * 4 + [4] * 4 and not events("went_back")
    train.assert_as_one_process()


@pytest.mark.parametrize("saving", [(), ("--checkpoint-every", 3)])
def test_a_rank_that_dies_in_a_switch_is_started_again(train, script, tmp_path, saving):
    script(cut, mlps_cut)
    saboteur = Saboteur([Fault(0, "transfer", 1), *(Fault(n, "data", 0, "0.3") for n in range(5, 12))], tmp_path)
    train(16, *saving, work=saboteur)
    assert states()[:2] == ["complete", "failed"] and len(events("went_back")) == 1
    assert read_lines(OUT / "metrics.jsonl")[-1]["world_size"] == 2
    train.assert_as_one_process()


def deadly(worker, job):
    """Cut MLPs kill every rank, and uniform tp 2 runs out of memory at its sixth step."""
    commit = Engine.forward_backward

    def dying(trainer, *args):
        degrees = {len(groups[0]) for groups in trainer.layout.groups.values()}
        if degrees == {1, 2}:
            os.kill(os.getpid(), signal.SIGKILL)
        if degrees == {2} and trainer.steps >= 5:
            raise MemoryError("planted")
        return commit(trainer, *args)

    Engine.forward_backward = dying
    loop.work(worker, job)


def test_a_plan_that_kills_every_rank_loses_no_saved_step_and_a_late_oom_is_remembered(train, script, monkeypatch):
    monkeypatch.setattr("trainer.run.controller.turns.UNSAVED_S", 0)
    choose_plan = plans.choose_plan  # Whichever worker is back first waits for the other.
    monkeypatch.setattr(plans, "choose_plan", lambda run: choose_plan(run) if len(run.members.world) != 1 else ())
    script(cut, mlps_cut, cut, whole)
    train(9, work=deadly)
    assert len(events("lost")) == 2 and not events("went_back") and trials_by_step()[:5] == [0] * 5
    train(12)
    assert states()[:2] == ["oom", "failed"] and 0 not in trials_by_step()[5:]
    monkeypatch.setattr(plans, "choose_plan", choose_plan)
    train.assert_as_one_process()


def test_a_limit_that_no_plan_meets_ends_the_run(train, cli):
    ended = cli("train", *JOB, "--steps", 3, "--memory-limit", "10KiB", "--out", OUT)
    assert ended.status == 1 and "does not fit on 2 ranks" in ended.err and set(states()) == {"oom"}, ended.err
    assert not trials_by_step() and not (OUT / "plan.json").exists()


def test_a_plan_that_crashes_twice_is_given_up_and_a_lost_rank_reopens_the_search(train, script, tmp_path):
    script(whole, cut)
    faults = [Fault(7, "forward", 0, "raise"), Fault(7, "backward", 1, "raise"), Fault(10, "forward", 1)]
    train(16, work=Saboteur(faults, tmp_path))
    assert trials_by_step() == [0] * 4 + [1] * 2 + [0] * 3 + [2] * 7 and states() == ["complete", "failed", "complete"]
    assert [event["message"] for event in events("tuning")] == ["The search reopens without worker 1."]
    assert Study(OUT).trials()[2].situation == "without worker 1" and load_plan(OUT / "plan.json").world_size == 2
    train.assert_as_one_process()


def slowed(from_step, worker, job):
    """From that step, a probe takes 0.5 s, and a step waits for the sums of each block that has replicas."""
    probe, commit, steps = loop.probe_links, Engine.forward_backward, [0]

    def waiting(trainer, *args):
        steps[0], layout = trainer.steps, trainer.layout
        whole_blocks = sum(len(groups) > 1 for groups in layout.groups.values())
        trainer.comm.mark("work")
        time.sleep(0.04 * whole_blocks if trainer.steps >= from_step else 0)
        trainer.comm.mark("gradient")
        return commit(trainer, *args)

    Engine.forward_backward = waiting
    loop.probe_links = lambda *args: dict.fromkeys(probe(*args), 0.5 if steps[0] >= from_step else 0.001)
    loop.work(worker, job)


@pytest.mark.alone
def test_a_slow_link_reopens_the_search_and_the_report_says_so(train, monkeypatch):
    choose = PlanSampler.choose

    def whole_at_first(sampler, stakes, *others):
        if sampler.planner.topology.costs.collective_s("send_recv", 2, 1, 2**20) < 0.4:
            return Choice(whole(sampler.planner.space), None if sampler.evidence.turns else 3)
        return choose(sampler, stakes._replace(steps_left=10**4 if len(sampler.evidence.turns) < 6 else 0), *others)

    monkeypatch.setattr(PlanSampler, "choose", whole_at_first)
    monkeypatch.setattr(congestion, "RECHECK_S", 0)
    monkeypatch.setattr(congestion, "SLOW", SLOW_LINK)
    train(50, work=partial(slowed, 10))
    (reopened,), last = events("tuning"), Study(OUT).trials()[trials_by_step()[-1]]
    assert 10 < reopened["step"] < 20 and last.situation and last.strategy != Study(OUT).trials()[0].strategy
    report = (OUT / "report.html").read_text()
    assert f"After step {reopened['step']}: The search reopens with a slow link between workers 0 and 1." in report
    assert "Against the plan that it had" in report and load_plan(OUT / "plan.json").measured.trial == 0
    train(60, work=partial(slowed, 0))
    assert Study(OUT).trials()[trials_by_step()[-1]].situation, "a link that is still slow is known to be"
    train.assert_as_one_process()


def test_a_killed_supervisor_keeps_its_study(train, tmp_path):
    with autotune("train", *JOB, "--steps", 10**7, "--checkpoint-every", 3, "--out", tmp_path / OUT) as killed:
        until(lambda: events("trial") and list_checkpoints(OUT / "checkpoints"))
        children = killed.children(recursive=True)
    until(lambda: not any(map(alive, children)))
    done, turns = [t for t in Study(OUT).trials() if t.state == "complete"], Study(OUT).get("turns")
    assert "Profiling" not in train(len(trials_by_step()) + 10).err
    assert [t for t in Study(OUT).trials() if t.state == "complete"][: len(done)] == done and "running" not in states()
    assert Study(OUT).get("turns")[: len(turns)] == turns
    train.assert_as_one_process()


def test_the_training_outlives_its_study_and_another_world_begins_a_new_one(train, script, monkeypatch):
    script(whole, cut)
    timed = tuning.LiveSearch.timed
    with monkeypatch.context() as patch:
        patch.setattr(tuning.LiveSearch, "timed", lambda *a: ((OUT / "study.db").write_text("torn"), timed(*a)))
        assert train(10).err.count("records no more trials") == 1
    assert trials_by_step()[:8] == [0] * 4 + [1] * 4
    assert "is damaged" in train(14).err and "nproc has changed" in train(18, "--nproc", 1).err
    assert load_plan(OUT / "plan.json").world_size == 1 and load_plan(OUT / "plan.2.json").world_size == 2
    train.assert_as_one_process()


def test_a_switch_that_could_not_be_undone_is_not_made(train, monkeypatch):
    choose = PlanSampler.choose
    monkeypatch.setattr(PlanSampler, "choose", lambda own, at, *rest: choose(own, at._replace(steps_left=10**6), *rest))
    monkeypatch.setattr(tuning, "most_rank_bytes", lambda *_: 1000)
    train(10)
    assert trials_by_step() == [0] * 10


def test_a_folder_with_another_plan_is_refused(train, refused):
    OUT.mkdir()
    (OUT / "plan.json").write_text('{"world_size": 2}')
    assert "give --plan out/plan.json" in refused("train", *JOB, "--steps", 1, "--out", OUT)
    assert "cannot go with --tune" in refused("train", *JOB, "--steps", 1, "--plan", OUT / "plan.json", "--tune")
    assert [path.name for path in OUT.iterdir()] == ["plan.json"]


@pytest.mark.parametrize("degrees", [{"tp": 8}, {"groups": [[0, 1, 2], [3, 4, 5, 6, 7]]}])
def test_a_large_models_plan_is_checked_on_a_copy_that_its_groups_fit(monkeypatch, degrees):
    source, found = find_model(Path(__file__).parents[3] / "benchmarks/models/llama-8b.json", False), []
    passed = type("Passed", (), {"require_passed": lambda: None})
    monkeypatch.setattr(shards, "check_by", lambda run, copy, cases, seed: found.extend(cases) or passed)
    stages = [{"ranks": [rank, rank + 1], "layers": 8} for rank in range(0, 8, 2)]
    plans = [
        {"default": degrees, "blocks": {"layers.30.mlp": {"tp": 2, "zero": 3}}},
        {"default": degrees},
        {"default": {"tp": 2}, "stages": stages},
    ]
    checks = shards.ShardingChecks(source, lambda: 0)
    for fields in plans:
        checks.require_sound(resolve(Plan(world_size=8, **fields), source.shape), None, 0)
    assert [(len(case.layout.stages), bool(case.layout.having("zero"))) for case in found] == [
        (1, False),
        (1, True),
        (2, False),
    ]
    assert all(resolve(case.plan, case.layout.shape) and case.layout.shape.elements < 2**21 for case in found)
