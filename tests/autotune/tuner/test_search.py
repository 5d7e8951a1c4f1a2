"""Whole searches, with real trials, and with faults planted in their ranks."""

import io
import json
import os
import random
import re
import shutil
import time
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import optuna
import pandas as pd
import psutil
import pytest

from autotune import tune
from autotune.job import inspect_hardware
from autotune.study.record import Study
from autotune.study.standings import Standings, Turn
from autotune.study.storage import NAME
from autotune.tuner import trial
from autotune.tuner.budget import Budget
from autotune.tuner.trial import RankResult
from tests.tiny import write_config
from trainer import load_plan
from trainer.engine.engine import Engine
from trainer.workers.group import WorkerGroup


def history(cli, folder="out"):
    return json.loads(cli("trials", folder, "--format", "json").out)


TP1, TP2, MLPS = {}, {"default": {"tp": 2}}, {"blocks": {"*.mlp": {"tp": 2}}}


def starting_with(first, *others):
    """Returns the option that gives these plans the first trials."""
    plans = [{"world_size": 2, **fields} for fields in (first, *others)]
    Path("start.json").write_text(json.dumps(plans[0] | {"alternatives": plans[1:]}))
    return "--start-from", "start.json"


def test_the_plan_is_the_confirmed_winner(searched):
    plan, study = load_plan(searched.folder / "plan.json"), Study(searched.folder)
    trials, measured = study.trials(), plan.measured
    assert plan == searched.plan and [t.state for t in trials] == ["complete"] * 7
    assert {t.strategy.tp["embed"] for t in trials if t.uniform} == {1, 2} and any(t.strategy.stages for t in trials)
    assert {name: b.tp or b.cp for name, b in plan.blocks.items()} == trials[measured.trial].strategy.tp
    turns = [Turn.stored(turn["trial"], turn) for turn in study.turns()]
    assert measured.step_time_s == pytest.approx(Standings(turns).time_s(measured.trial)) and measured.rounds >= 2
    assert measured.step_time_s <= min(measured.best_uniform_step_time_s, measured.best_standard_step_time_s) * 1.000001
    assert measured.trial in (measured.best_standard_trial, measured.best_custom_trial)
    assert all(t.params["stages"] == t.strategy.pp for t in trials), "the sampler has set the parameters"


def test_memory_is_predicted_from_the_profile(searched):
    for record in Study(searched.folder).trials():
        assert record.predicted_peak_memory_bytes == pytest.approx(record.peak_memory_bytes, rel=0.1)


def test_the_history_in_each_format(cli, searched):
    listed = history(cli, searched.folder)
    assert listed[0].keys() >= {"number", "state", "step_time_s", "predicted_step_time_s", "tp", "reason"}
    assert [row["number"] for row in listed] == list(range(7))
    table = pd.read_csv(io.StringIO(cli("trials", searched.folder, "--format", "csv").out))
    assert table["step_time_s"].tolist() == pytest.approx([row["step_time_s"] for row in listed])
    assert table["tp.layers.1.mlp"].tolist() == [row["tp"]["layers.1.mlp"] for row in listed]
    assert cli("trials", searched.folder).out.count("complete") == 7


def test_the_same_command_again_measures_nothing_twice(cli, searched, copied):
    ended = cli("run", *searched.job, "--trials", 7, "--out", copied)
    assert ended.status == 0 and "Resuming" in ended.err
    assert load_plan(copied / "plan.json") == searched.plan and history(cli, copied) == history(cli, searched.folder)
    assert f"autotune train --plan {copied / 'plan.json'}" in ended.out and "layer  0 1" in ended.out


def pretend(worker, job, plan, terms):
    """A trial of 0.1 s a step that does no work."""
    worker.report("ready")
    return RankResult([0.1], 1000)


@pytest.mark.parametrize(
    "family", ["qwen2", *(pytest.param(f, marks=pytest.mark.slow) for f in ("llama", "mistral", "qwen3"))]
)
def test_a_small_space_is_tried_once_and_units_are_not_mixed_up(cli, monkeypatch, tmp_path, family):
    # One head cannot be cut, so the vocabulary and the MLP make four plans.
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1, "tie_word_embeddings": True}
    model = write_config(tmp_path / "tiny.json", family, **sizes)
    monkeypatch.setattr(trial, "_train_briefly", pretend)
    ended = cli("run", "--model", model, "--seq-len", 16, "--global-batch", 4, "--trials", 20, "--out", "out")
    trials = history(cli)
    assert ended.status == 0 and 2 <= len(trials) == len({str(row["tp"]) for row in trials}) <= 4
    assert {row["tokens_per_s"] for row in trials} == {640}
    assert "The best standard recipe wins: tp 1." in ended.out
    measured = load_plan("out/plan.json").measured
    assert measured.tokens_per_s == pytest.approx(640) and measured.custom_speedup == pytest.approx(1)
    assert measured.rounds in (2, 3) and "no difference found" in ended.out


def with_its_pid(worker, *args):
    print(f"pid {os.getpid()}", flush=True)
    return trial._train_briefly(worker, *args)


def test_a_second_trial_starts_no_process(cli, searched, monkeypatch, tmp_path):
    monkeypatch.setattr(trial, "_train_briefly", with_its_pid)
    started, start = [], WorkerGroup.start
    monkeypatch.setattr(WorkerGroup, "start", lambda *args: started.append(start(*args)))
    assert cli("run", *searched.job, "--trials", 3, "--out", "out").status == 0
    pids = [set(re.findall(r"pid (\d+)", (tmp_path / f"out/logs/trial-{n}.log").read_text())) for n in range(3)]
    assert len(pids[0]) == 2 and pids == [pids[0]] * 3
    assert len(started) == 2, "nor do the profile, the confirmation and the check"


def faulty(worker, job, plan, terms):
    """Uniform tp 1 loses a rank, and uniform tp 2 hangs."""
    degrees = {block.tp for block in plan.blocks.values()}
    print(f"pid {os.getpid()}", flush=True)
    if worker.rank == 1 and len(degrees) == 1:
        os._exit(7) if degrees == {1} else time.sleep(600)
    return trial._train_briefly(worker, job, plan, terms)


@pytest.mark.alone
def test_the_search_outlives_a_crash_and_a_hang(cli, searched, monkeypatch, tmp_path):
    monkeypatch.setattr(trial, "_train_briefly", faulty)
    ended = cli(
        "run",
        *searched.profiled,
        *starting_with(TP1, TP2, MLPS),
        "--trials",
        4,
        "--trial-timeout",
        "4s",
        "--out",
        "out",
    )
    trials = history(cli)
    assert ended.status == 0 and [row["state"] for row in trials[:3]] == ["failed", "failed", "complete"]
    reasons = {row["tp"]["embed"]: row["reason"] for row in trials[:2]}
    assert reasons == {1: "rank 1 exited with status 7", 2: "hung: no rank made progress for 4 s"}
    assert load_plan("out/plan.json").measured.trial >= 2 and not load_plan("out/plan.json").measured.best_uniform_tp
    assert "Uniform tp 1 and 2 was not measured" in ended.out
    lines = [line for log in tmp_path.glob("out/logs/*") for line in log.read_text().splitlines()]
    pids = [int(line[4:]) for line in lines if line.startswith("pid ") and line[4:].isdigit()]
    assert pids and not any(map(psutil.pid_exists, pids))


def broken(worker, *args):
    raise RuntimeError("no kernel image is available")


def test_when_every_trial_fails_the_first_error_is_shown(cli, searched, monkeypatch, tmp_path):
    monkeypatch.setattr(trial, "_train_briefly", broken)
    ended = cli("run", *searched.profiled, "--trials", 3, "--out", "out")
    last = ended.err.splitlines()[-1]
    assert ended.status == 1 and "no kernel image is available" in last and "out/logs/trial-0.log" in last
    assert "Traceback" in (tmp_path / "out/logs/trial-0.log").read_text()
    assert not (tmp_path / "out/plan.json").exists()

    monkeypatch.setattr(trial, "_train_briefly", pretend)
    assert cli("run", *searched.profiled, "--trials", 3, "--out", "out").status == 0
    trials = history(cli)
    assert [row["state"] for row in trials] == ["failed"] * 3 + ["complete"] * 3
    assert trials[3]["tp"] == trials[0]["tp"], "a mended fault gets a new trial"
    assert load_plan("out/plan.json").measured.best_uniform_tp


def fails_when_measured_again(worker, job, plan, terms):
    worker.report("ready")
    if plan.blocks["embed"].tp == 2:
        return RankResult([0.2], 1000)
    if not terms.detailed:
        raise RuntimeError("flaky")
    return RankResult([0.1], 1000)


def test_a_finalist_that_fails_the_confirmation_does_not_win(cli, searched, monkeypatch):
    monkeypatch.setattr(trial, "_train_briefly", fails_when_measured_again)
    assert cli("run", *searched.profiled, *starting_with(TP1, TP2), "--trials", 2, "--out", "out").status == 0
    assert load_plan("out/plan.json").blocks["embed"].tp == 2
    assert "failed in the confirmation: rank" in cli("trials", "out").out


def test_a_plan_over_the_memory_limit_is_never_best(cli, tmp_path):
    model, limit = write_config(tmp_path / "tiny.json", vocab_size=4000, tie_word_embeddings=True), 2_300_000
    options = "--seq-len", 8, *starting_with(TP1), "--trials", 3, "--memory-limit", limit
    assert cli("run", "--model", model, *options, "--out", "out").status == 0
    trials = history(cli)
    over = next(row for row in trials if set(row["tp"].values()) == {1})  # Even ZeRO-3 needs room to gather.
    assert (over["state"], over["step_time_s"]) == ("oom", None) and "the limit is" in over["reason"]
    assert all(row["peak_memory_bytes"] <= limit for row in trials if row["state"] == "complete")
    assert load_plan("out/plan.json").measured.peak_memory_bytes <= limit
    study = optuna.load_study(study_name=NAME, storage=f"sqlite:///{tmp_path}/out/study.db")
    assert study.trials[over["number"]].state == optuna.trial.TrialState.FAIL
    assert study.best_trial.user_attrs["peak_memory_bytes"] <= limit


def test_a_limit_that_no_plan_meets_says_what_is_needed(cli, searched, tmp_path):
    ended = cli("run", *searched.profiled, "--memory-limit", "10KiB", "--out", "out")
    assert ended.status == 1 and "predicted to need" in ended.err and not (tmp_path / "out/plan.json").exists()
    assert Counter(row["state"] for row in history(cli)) == {"oom": 2}, "the smallest with tp, and with cp"


def test_a_spent_budget_still_gives_a_confirmed_plan(cli, searched):
    ended = cli("run", *searched.profiled, "--budget", "0.01s", "--out", "out")
    assert ended.status == 0 and "as fast" not in ended.out and "the rest of the budget" in ended.err
    assert len(history(cli)) == 1 and load_plan("out/plan.json").measured.rounds == 1
    assert "over the budget" in ended.err


@pytest.mark.parametrize("budget_s", [200, 450, 700, 1000])
def test_the_budget_holds(cli, searched, monkeypatch, budget_s):
    """On a clock that only the trials move, each by 45 s."""
    now, rng = [0.0], random.Random(0)

    def slow_trial(supervisor, job, plan, log, terms):
        now[0] += 45
        return trial.Measurement(
            [rng.uniform(0.8, 1.2) for _ in range(3)], 1.0, 1000, 1.0, 45.0, None, None, None, False
        )

    for module in ("autotune.commands.run.cli", "autotune.tuner.tune", "autotune.tuner.budget"):
        monkeypatch.setattr(f"{module}.time", SimpleNamespace(monotonic=lambda: now[0]))
    monkeypatch.setattr("autotune.tuner.search.run_trial", slow_trial)
    ended = cli("run", *searched.profiled, "--budget", f"{budget_s}s", "--trials", 20, "--out", "out")
    assert ended.status == 0 and 0.6 * budget_s < now[0] <= budget_s and "over the budget" not in ended.err


def test_a_budget_allows_for_plans_that_the_planner_did_not_propose(cli, searched, monkeypatch):
    """Those are a plan of --start-from, and the best plans with the other setting of torch.compile."""
    monkeypatch.setattr(
        "autotune.tuner.search.run_trial", lambda *_: trial.Measurement([1.0], 1.0, 9, 1, 1, *[None] * 4)
    )
    monkeypatch.setattr("autotune.tuner.tune._verified", lambda _, __, plan, *___: plan)
    monkeypatch.setattr("autotune.tuner.sampler.MOST_TURNS", 3)
    monkeypatch.setattr("autotune.tuner.sampler.CHEAP_S", 100)
    odd = {"micro_batches": 3, "blocks": {"layers.1.mlp": {"tp": 2, "recompute": True}}}
    command = "run", *searched.profiled, "--budget", "10h", "--compile", "--out", "out"
    ended = cli(*command, *starting_with(TP1, odd), "--trials", 4)
    assert [row["compile"] for row in history(cli)] == [False, False, True, True], ended.err
    assert "the same command goes on" in ended.err
    assert cli(*command, "--trials", 5).status == 0 and len(history(cli)) == 5, "the limit of turns is for one start"


def fails_under_cp(worker, job, plan, terms):
    if any(block.cp for block in plan.blocks.values()):
        raise RuntimeError("planted")
    return pretend(worker, job, plan, terms)


def test_the_verdict_says_when_a_standard_recipe_failed(cli, searched, monkeypatch):
    monkeypatch.setattr(trial, "_train_briefly", fails_under_cp)
    first = starting_with(TP1, {"blocks": {"*.attn": {"cp": 2}}})
    ended = cli("run", *searched.profiled, *first, "--trials", 2, "--out", "out")
    assert "The standard recipe of trial 1 (tp 1, cp 2) was not timed, and may be faster." in ended.out


def sleeps_when_mixed(worker, job, plan, terms):
    if len({block.tp for block in plan.blocks.values()}) > 1:
        while True:
            worker.report()
            time.sleep(0.1)
    return pretend(worker, job, plan, terms)


def test_a_trial_that_would_overrun_the_budget_is_ended(cli, searched, monkeypatch):
    monkeypatch.setattr(trial, "_train_briefly", sleeps_when_mixed)
    monkeypatch.setattr(Budget, "turn_deadline", lambda _, __, plan: time.monotonic() + (100 if plan.uniform else 1))
    ended = cli("run", *searched.profiled, *starting_with(TP1, TP2, MLPS), "--out", "out")
    assert ended.status == 0 and "the rest of the budget" in ended.err
    assert [record.interrupted for record in Study(Path("out")).trials()] == [False, False, True]
    assert load_plan("out/plan.json").measured.rounds >= 2, "the time that was kept for the confirmation is used"


def slow_unless_tp1(worker, job, plan, terms):
    steps, step = [], Engine.step
    delay_s = 0.0 if {block.tp for block in plan.blocks.values()} == {1} else 0.6
    Engine.step = lambda *args: (steps.append(time.sleep(delay_s)), step(*args))[1]
    result, Engine.step = trial._train_briefly(worker, job, plan, terms), step
    print(f"{len(steps)} steps", flush=True)
    return result


@pytest.mark.alone
def test_a_hopeless_trial_is_cut_after_one_timed_step_and_never_wins(cli, searched, sharing, monkeypatch, tmp_path):
    monkeypatch.setattr(trial, "_train_briefly", slow_unless_tp1)
    with sharing(), pytest.MonkeyPatch.context() as patch:
        patch.setattr("autotune.tuner.search.HOPELESS", 1.3)
        patch.setattr(trial, "TIMED_S", 0.5)
        job = {"nproc": 2, "seq_len": 16, "global_batch": 4, "profile": searched.folder / "profile.json"}
        plan = tune(searched.model, **job, start_from=starting_with(TP1, TP2, MLPS)[1], trials=3, out="out", quiet=True)
    trials = history(cli)
    assert [row["state"] for row in trials] == ["complete", "pruned", "pruned"] and "cut early" in trials[1]["reason"]
    assert trials[1]["step_time_s"] is None and trials[1]["pruned_step_time_s"] > 0.6
    assert (tmp_path / "out/logs/trial-1.log").read_text().count("2 steps") == 2
    assert (plan.measured.trial, plan.measured.unmeasured_uniform_tp) == (0, None)
    assert Study(Path("out"))._study.trials[1].state == optuna.trial.TrialState.PRUNED


def test_the_result_says_where_the_time_goes(cli, searched, copied):
    by_degree = {
        t.strategy.tp["embed"]: t.breakdown_s
        for t in Study(searched.folder).trials()
        if t.uniform and not t.strategy.stages
    }
    for degree, split in by_degree.items():
        assert list(split) == ["embed", "attn", "mlp", "head"]
        assert all(causes["compute"] > 0 and causes["optimizer"] > 0 for causes in split.values())
        assert all((causes["tp_traffic"] > 0) == (degree == 2) for causes in split.values())
    assert searched.plan.measured.breakdown_s == Study(copied).trials()[searched.plan.measured.trial].breakdown_s
    table = pd.read_csv(io.StringIO(cli("trials", copied, "--format", "csv").out))
    assert table["mlp.compute_s"][0] == pytest.approx(Study(copied).trials()[0].breakdown_s["mlp"]["compute"])


def test_a_stored_study_of_version_1_is_extended(cli, supervisor, tmp_path):
    (out := tmp_path / "out").mkdir()
    for name in ("study.db", "profile.json"):
        shutil.copy(Path(__file__).parents[2] / "fixtures/v1" / name, out)
    study, before = Study(out, writable=True), Study(out).trials()
    job, stored = study.get("job"), study.turns()
    hardware = inspect_hardware(supervisor, job["nproc"], "cpu")
    supervisor.dismiss()
    study.set("job", job | {"hardware": hardware.summary, "hardware_fingerprint": hardware.fingerprint})
    size = ["--seq-len", job["seq_len"], "--global-batch", job["global_batch"], "--trials", len(before) + 1]
    assert cli("run", "--model", "demo", *size, "--memory-limit", job["memory_limit_bytes"], "--out", out).status == 0
    assert Study(out).trials()[: len(before)] == before and load_plan(out / "plan.json").verified
    assert stored and not any(turn in stored for turn in Study(out).turns()), "that trainer's times are not this one's"


def test_compiling_without_a_compiler_is_refused(refused, searched, monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", "no-such-compiler")
    (tmp_path / "plan.json").write_text('{"model": "demo", "world_size": 2, "compile": true}')
    for command in (["run", *searched.job, "--compile"], ["train", "--plan", "plan.json", "--steps", 1]):
        assert "needs the compiler no-such-compiler" in refused(*command)


@pytest.mark.slow
def test_accumulation_and_recomputation_are_chosen_when_no_degree_fits_without(cli, searched, monkeypatch):
    monkeypatch.setattr("autotune.tuner.sampler.CHEAP_S", 100)  # Every family gets a trial, on a busy machine too.
    job = [*searched.job[:4], "--seq-len", 64, "--global-batch", 16, "--trials", 7]
    assert cli("run", *job, "--memory-limit", "1.2MB", "--out", "out").status == 0
    plan, trials = load_plan("out/plan.json"), Study(Path("out")).trials()
    assert plan.micro_batches > 1 and plan.measured.peak_memory_bytes <= 1_200_000 and plan.verified
    assert any(t.strategy.having("recompute") for t in trials if t.state == "complete")
    assert len({t.strategy for t in trials}) == len(trials) >= 4
    assert all(
        (t.params["micro_batches"], t.params["recomputed_blocks"])
        == (t.strategy.step.micro_batches, len(t.strategy.to_fields()["recompute"]))
        for t in trials
    )


@pytest.mark.slow
def test_zero_is_chosen_where_a_block_cannot_be_cut_and_its_memory_is_predicted(cli, monkeypatch, tmp_path):
    # One wide head: attention holds most of the weights, and with no pipeline only ZeRO can divide them.
    monkeypatch.setattr("autotune.planner.planner.MOST_STAGES", 1)
    sizes = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 256, "num_hidden_layers": 8}
    job = ["--model", write_config(tmp_path / "tiny.json", "mistral", **sizes), "--seq-len", 4, "--trials", 4]
    ended = cli("run", *job, "--memory-limit", "3.9MB", "--out", "out")
    plan, trials = load_plan("out/plan.json"), Study(Path("out")).trials()
    assert ended.status == 0 and "ZeRO-3" in ended.out and plan.verified
    assert 3 in {block.zero for block in plan.blocks.values()} and plan.measured.peak_memory_bytes <= 3_900_000
    for record in (record for record in trials if record.state == "complete"):
        assert record.predicted_peak_memory_bytes == pytest.approx(record.peak_memory_bytes, rel=0.1)
    assert pd.read_csv(io.StringIO(cli("trials", "out", "--format", "csv").out))["zero.layers.0.attn"].min() > 0
