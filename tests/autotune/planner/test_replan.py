"""The solver's plan after a loss, in worlds too large to be solved whole."""

from itertools import accumulate
from types import SimpleNamespace

import pytest

from autotune.cost.lookup import Lookup
from autotune.cost.model import CostModel
from autotune.cost.symmetry import reduce_layout
from autotune.cost.topology import Topology
from autotune.planner import replan, solver
from benchmarks.faults.many_workers import LIMIT_BYTES, advice_for, plan_for
from benchmarks.report import MODELS
from tests.autotune.ideal import ideal_profile
from tests.tiny import make_model
from trainer import Plan
from trainer.layout.resolving import resolve
from trainer.limits import MemoryLimits
from trainer.models.describe import describe
from trainer.models.finding import find_model

SHAPE = describe(make_model())


def stays_on_hosts(layout, hosts):
    ends = set(accumulate(hosts))
    return all(ends.isdisjoint(group[1:]) for groups in set(layout.groups.values()) for group in groups)


@pytest.mark.parametrize("stages", [1, 4])
@pytest.mark.parametrize("damaged", [(7,), (), (7, 6)])
def test_a_large_world_keeps_its_stages_and_its_copy_and_fits(monkeypatch, stages, damaged):
    monkeypatch.setattr(replan, "MOST_S", 600)
    source, priced = find_model(MODELS / "llama-70b.json", weights=False), []
    build = CostModel.__init__
    monkeypatch.setattr(CostModel, "__init__", lambda own, on, *rest: priced.append(on) or build(own, on, *rest))
    for ranks in (512, 16_384):
        advice, hosts = advice_for(source, plan_for(source, ranks, stages)), (8,) * (ranks // 8 - 1)
        hosts = hosts[:5] + damaged + hosts[4 + max(len(damaged), 1) :]
        priced.clear()
        (found,) = advice(hosts)
        assert max(sum(topology.hosts) for topology in priced) <= 21 + 8 * (stages - 1), "one host of each kind"
        layout = resolve(found, source.shape)
        assert (layout.world_size, len(layout.stages), found.copies) == (sum(hosts), stages, 2)
        assert stays_on_hosts(layout, hosts)
        small, topology = reduce_layout(layout, Topology(advice._costs, hosts))
        model = CostModel(topology, source.shape, min(2 * ranks, 4096), 4096)
        assert model.predict(small).peak_memory_bytes <= LIMIT_BYTES


@pytest.mark.parametrize("hosts", [(2,) * 19, (2, 1) + (2,) * 18, (3, 3, 3), (4, 4, 3), (4, 1, 2, 3, 4, 4)])
@pytest.mark.parametrize("copies", [1, 2])
def test_a_profile_advises_a_plan_that_survives_the_next_loss(hosts, copies):
    plan = Plan(world_size=40, seq_len=8, global_batch=40, default={"tp": 2}, copies=copies)
    (found,) = replan.Advice(Lookup(ideal_profile(SHAPE, 4)), plan, SHAPE, MemoryLimits((2**30,)))(hosts)
    layout = resolve(found, SHAPE)
    assert layout.world_size == sum(hosts) and found.copies == copies and layout.survives
    assert stays_on_hosts(layout, hosts)


@pytest.mark.parametrize("stages", [1, 4])
def test_a_solver_that_is_out_of_time_gives_way(monkeypatch, stages):
    monkeypatch.setattr(replan, "MOST_S", 0)
    source = find_model(MODELS / "llama-70b.json", weights=False)
    assert not list(advice_for(source, plan_for(source, 512, stages))((8,) * 63))


def test_no_program_may_outlast_the_deadline(monkeypatch):
    limits_s, solve = [], solver.milp
    monkeypatch.setattr(solver, "milp", lambda *a, **k: limits_s.append(k["options"]["time_limit"]) or solve(*a, **k))
    plan = Plan(world_size=4, seq_len=512, global_batch=4, default={"tp": 2})
    assert list(replan.Advice(Lookup(ideal_profile(SHAPE, 4)), plan, SHAPE, MemoryLimits((3 * 10**6,)))((3,)))
    assert limits_s and max(limits_s) < replan.MOST_S


def test_a_vain_search_for_a_plan_with_a_copy_leaves_time_for_one_without(monkeypatch):
    now_s, best = [0.0], replan.Planner.best

    def slow_with_a_copy(planner):
        now_s[0] += replan.MOST_S * (planner._asked.copies == 2)
        return best(planner)

    for module in ("replan", "planner", "solver"):
        monkeypatch.setattr(f"autotune.planner.{module}.time", SimpleNamespace(monotonic=lambda: now_s[0]))
    monkeypatch.setattr(replan.Planner, "best", slow_with_a_copy)
    plan = Plan(world_size=4, seq_len=8, global_batch=4, default={"tp": 2}, copies=2)
    (found,) = replan.Advice(Lookup(ideal_profile(SHAPE, 4)), plan, SHAPE, MemoryLimits((2**30,)))((3,))
    assert found.copies == 1
