"""Tuning for goodput, and for ranks of unequal speed."""

import math
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.optimize import minimize_scalar

from autotune.cost.failures import best_interval_s, outlook, useful_share
from autotune.cost.lookup import Lookup
from autotune.cost.model import CostModel
from autotune.cost.topology import Topology
from autotune.job import Job
from autotune.planner.replan import Advice
from autotune.planner.solver import Solver
from autotune.planner.space import Space
from autotune.report.display import Display
from autotune.study.history import History
from autotune.study.record import Study
from autotune.tuner import search
from autotune.tuner.evidence import Evidence
from autotune.tuner.sampler import PlanSampler
from profiles import speeds
from tests.autotune.ideal import ideal_profile
from tests.tiny import make_model
from trainer import Plan, load_plan
from trainer.layout.resolving import resolve
from trainer.layout.tokens import token_shards
from trainer.limits import MemoryLimits
from trainer.models.describe import describe
from trainer.run.controller.recovery_trial import RecoveryCosts

SHAPE = describe(make_model())


@pytest.mark.parametrize(("stall_s", "mtbf_s"), [(1, 21600), (30, 600), (200, 600)])
def test_the_interval_is_the_best_one(stall_s, mtbf_s):
    best = minimize_scalar(lambda x: -useful_share(x, stall_s, 20, mtbf_s), bounds=(1, mtbf_s), method="bounded")
    assert best_interval_s(stall_s, mtbf_s) == pytest.approx(best.x, rel=0.01)


def test_the_useful_share_is_that_of_a_simulation():
    rng, (interval_s, stall_s, restart_s, mtbf_s) = np.random.default_rng(0), (50, 8, 30, 200)
    lives_s = rng.exponential(mtbf_s, 200_000)
    kept_s = np.maximum(lives_s - restart_s, 0) // (interval_s + stall_s) * interval_s
    assert useful_share(interval_s, stall_s, restart_s, mtbf_s) == pytest.approx(kept_s.sum() / lives_s.sum(), rel=0.01)


def test_a_second_copy_pays_when_failures_are_frequent():
    def safe_wins(mtbf_s):
        fast, safe = (
            outlook(0, False, 1.0, 1000, RecoveryCosts(5, 60, 90), mtbf_s),
            outlook(1, True, 1.05, 1000, RecoveryCosts(5, 60, 10), mtbf_s),
        )
        return safe.expected_tokens_per_s > fast.expected_tokens_per_s

    assert safe_wins(3600) and not safe_wins(30 * 86400)
    assert 0 <= outlook(0, False, 1.0, 1000, RecoveryCosts(5, 60, 90), 1e-3).expected_tokens_per_s < 1e-6


def test_mtbf_measures_both_plans_and_stores_a_fallback(cli, searched, copied, monkeypatch):
    """The times are planted, so that degree 2, with no second copy, is 5% faster than any other plan."""

    def is_tp2(trial):
        return trial.strategy.uniform and trial.strategy.tp["embed"] == 2

    fastest = next(t.strategy for t in Study(copied).trials() if is_tp2(t))
    monkeypatch.setattr(Evidence, "winner", lambda _: fastest)
    monkeypatch.setattr(search.Search, "_turn", lambda *_, **__: pytest.fail("a turn"))
    monkeypatch.setattr(PlanSampler, "choose", lambda *_: None)
    monkeypatch.setattr(search.Search, "_time_again", lambda _, trial: 0.1 if is_tp2(trial) else 0.105)
    plans = {}
    for mtbf in ("30d", "1s"):
        ended = cli("run", *searched.job, "--trials", 1, "--out", copied, "--mtbf", mtbf)
        assert ended.status == 0 and "useful tokens/s are predicted" in ended.out, ended
        plans[mtbf] = load_plan(copied / "plan.json")
        monkeypatch.setattr("autotune.tuner.resilience.recovery_trial", lambda *_: pytest.fail("measured again"))
        drills = Study(copied).get("drills")
        for found, recovery_s in zip(drills.values(), (0.5, 0.1), strict=True):
            assert mtbf == "1s" or all(0 <= seconds < 30 for seconds in found["costs"].values())
            found["costs"]["recovery_s"] = recovery_s
        Study(copied, writable=True).set("drills", drills)
    rare, frequent = plans["30d"].goodput.chosen, plans["1s"].goodput.chosen
    assert (rare.survives, frequent.survives) == (False, True) and plans["1s"].measured.trial == frequent.trial
    assert rare.checkpoint_interval_s == pytest.approx(math.sqrt(2 * rare.checkpoint_stall_s * 30 * 86400), rel=0.01)
    # Under cp too, each rank has all of a block's weights.
    assert plans["1s"].copies == 2 or all(block.tp == 1 or block.cp for block in plans["1s"].blocks.values())
    assert not list(copied.glob(".drill*"))
    assert all(plan.fallbacks[0].world_size == 1 and plan.fallbacks[0].measured.step_time_s for plan in plans.values())


def test_the_profile_advises_a_second_copy_while_one_fits():
    plan, costs = Plan(world_size=4, seq_len=8, global_batch=4, default={"tp": 2}), Lookup(ideal_profile(SHAPE, 4))
    (roomy,), (tight,) = (
        list(Advice(costs, plan, SHAPE, MemoryLimits((limit,)))((3,))) for limit in (2**30, 13 * SHAPE.elements)
    )
    assert resolve(roomy, SHAPE).survives and not resolve(tight, SHAPE).survives
    assert not list(Advice(costs, plan, SHAPE, MemoryLimits((1000,)))((3,)))


def test_a_slow_device_gets_fewer_tokens_from_the_start():
    def best(speeds):
        model = CostModel(ideal_profile(SHAPE, 2, speeds=speeds), SHAPE, 48, 64)
        layout = (space := Space(SHAPE, 2, 48, speeds=speeds)).layout(Solver(space, model).fastest(math.inf, {}))
        return token_shards(layout, 48, 1).counts(range(2)), model.predict(layout).step_time_s

    (even, even_s), (uneven, uneven_s) = best(None), best([1, 0.5])
    assert (even, uneven) == ([24, 24], [32, 16]) and uneven_s / even_s == pytest.approx(4 / 3, rel=0.1)


def test_inside_a_group_a_slow_device_gets_a_narrower_range_from_the_start():
    model = CostModel(ideal_profile(SHAPE, 2, speeds=[1, 0.5]), SHAPE, 48, 64)
    layout = (space := Space(SHAPE, 2, 48, speeds=[1, 0.5])).layout(space.uniform()[1])
    assert [len(layout.units(SHAPE.blocks[1], rank)) for rank in (0, 1)] == [6, 3]

    def compute_s(layout):
        return sum(seconds for part, seconds in model.predict(layout).parts_s.items() if part[0] == "compute")

    assert compute_s(replace(layout, widths=None)) / compute_s(layout) == pytest.approx(1.5, rel=0.1)


@pytest.mark.parametrize("hosts", [(4,), (2, 2)])
@pytest.mark.parametrize("fields", [{"zero": 3}, {"default": {"tp": 4}}, {"default": {"tp": 2}}, {}])
def test_the_cost_model_counts_the_second_copy_that_the_trainer_makes(fields, hosts):
    model = CostModel(Topology(Lookup(ideal_profile(SHAPE, 4)), hosts), SHAPE, 4, 2)
    by_rank = [host for host, count in enumerate(hosts) for _ in range(count)]
    layouts = [resolve(Plan(world_size=4, **fields).placed(by_rank, copies=copies), SHAPE) for copies in (1, 2)]
    (one, two), more_bytes = map(model.predict, layouts), np.subtract(*(x.state_bytes() for x in layouts[::-1])).max()
    assert 0.9 * more_bytes <= two.peak_memory_bytes - one.peak_memory_bytes <= 1.1 * more_bytes * 16 / 12
    assert [two.parts_s[part,] > one.parts_s[part,] for part in ("optimizer", "gradient")] == [more_bytes > 0] * 2


def test_mtbf_tries_second_owners_where_replicas_do_not_fit(monkeypatch):
    monkeypatch.setattr(search, "_resumed", lambda _: History())

    def tried(limit_bytes):
        job = Job(SimpleNamespace(shape=SHAPE), 4, "cpu", 8, 4, 0, (4,), None, MemoryLimits((limit_bytes,)), None)
        each, found = search.Search(None, job, ideal_profile(SHAPE, 4), None, None, Display(), False), []
        each._turn = lambda strategy, *_, **__: found.append(strategy)
        each._try_surviving(SimpleNamespace(turn_deadline=lambda *_: 1), True)
        return [(strategy.step.copies, each._planner.space.layout(strategy).survives) for strategy in found]

    assert tried(2**30) == [(1, True)] and tried(1000) == []
    assert (2, True) in [found for share in (8.5, 9, 9.5, 10) for found in tried(int(share * SHAPE.elements))]


def test_across_hosts_the_solver_keeps_each_group_on_its_host_and_keeps_the_copy():
    plan = Plan(world_size=4, seq_len=8, global_batch=4, default={"tp": 2}, copies=2)
    for hosts in ((2, 1), (1, 2)):
        (found,) = Advice(Lookup(ideal_profile(SHAPE, 4)), plan, SHAPE, MemoryLimits((2**30,)))(hosts)
        groups = {group for own in resolve(found, SHAPE).groups.values() for group in own}
        assert found.copies == 2 and all(len(group) == 3 or hosts[0] not in group[1:] for group in groups)


def slowed_speeds(worker):
    """Only the devices' work moves the clock. A script has the last rank's slowness before a pause, and after it."""
    now_s, found = [0.0], []

    def work(_):
        now_s[0] += 0.004 * (slowness[0] if worker.rank else 1)

    speeds.have_own_devices, speeds.synchronize = lambda *_: True, work
    speeds.time = SimpleNamespace(perf_counter=lambda: now_s[0], sleep=lambda _: slowness.pop(0))
    for script in ((1, 1), (1.1, 1.1), (2, 2), (2, 1), (4, 2)):
        slowness = list(script)
        found.append(speeds.measure_speeds(worker))
    return found


def test_the_profiler_finds_unequal_devices_but_no_passing_disturbance(on_ranks):
    assert on_ranks(2, slowed_speeds) == [[None, None, [1, 0.5], None, [1, 0.5]]] * 2
