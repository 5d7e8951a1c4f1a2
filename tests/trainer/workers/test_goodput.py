"""What the supervisor decides from, with no processes."""

import json
import random
from dataclasses import replace
from itertools import combinations, product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.tiny import make_model, random_plan
from trainer import InputError, Plan
from trainer.files import parse_record, write_record
from trainer.layout.balance import Loads
from trainer.layout.resolving import as_plan, resolve
from trainer.layout.tokens import attention_groups, token_shards
from trainer.layout.traffic import link_elements
from trainer.layout.transfers import transfers
from trainer.models.describe import describe
from trainer.resilience.congestion import Congestion
from trainer.resilience.fallback import Fallbacks, shrunk
from trainer.resilience.stragglers import Stragglers
from trainer.run.records import ledger

SHAPE = describe(make_model())
SEEDS = st.integers(0, 10**6)


def layout_of(world_size, **fields):
    return resolve(Plan(world_size=world_size, **fields), SHAPE)


@given(st.integers(2, 5), SEEDS)
def test_survivors_have_a_copy_just_when_every_transfer_has_a_source(world_size, seed):
    rng = random.Random(seed)
    plan = random_plan(rng, world_size)
    unsharded = {name: block.model_copy(update={"zero": 0}) for name, block in plan.blocks.items()}
    layout = resolve(plan.model_copy(update={"blocks": unsharded}) if seed % 3 else plan, SHAPE)
    ranks = sorted(rng.sample(range(world_size), rng.randint(world_size // 2, world_size - 1)))
    for after in shrunk(layout, ranks, 7):
        assert resolve(as_plan(after), SHAPE) == after
    try:
        for name in layout.params:
            transfers(layout.owners_among(name, ranks), after.owners(name))
    except LookupError:
        assert layout.fewest_replicas(ranks) == 0
    else:
        assert layout.fewest_replicas(ranks) > 0
    assert layout.survives == all(map(layout.fewest_replicas, combinations(range(world_size), world_size - 1)))


def test_the_stored_plan_comes_first_then_the_profiles_then_the_shrunk_ones_as_memory_allows():
    stored, advised = Plan(world_size=3, default={"tp": 3}), Plan(world_size=3, zero=3)
    plan = Plan(world_size=4, default={"tp": 2}, fallbacks=[Plan(world_size=2), stored])
    ways, chosen = Fallbacks(plan, SHAPE, (6, 8), 2**30, lambda count: [advised]), []
    while way := ways.choose([0, 1, 3], ()):
        chosen.append(way)
        ways.rule_out(way)
    assert chosen[:2] == [stored, advised] and chosen[2].blocks["layers.0.attn"].groups == [[0, 1], [2]]
    assert ways.choose(range(4), ()) == plan and len(chosen) == 7
    tight = Fallbacks(
        plan.model_copy(update={"fallbacks": None}), SHAPE, (6, 8), ways.state_bytes(chosen[2]) - 1, lambda _: ()
    )
    assert tight.choose([0, 1, 3], ()) == chosen[3] and tight.choose([2], ()) is None


def test_a_slow_link_picks_the_plan_that_needs_that_link_least():
    pairs, whole = Plan(world_size=4, default={"tp": 2}), Plan(world_size=4, default={"tp": 4})
    ways = Fallbacks(Plan(world_size=4, fallbacks=[pairs, whole]), SHAPE, (4, 4), 2**30, lambda _: ())
    assert link_elements(resolve(whole, SHAPE), 4, 4).keys() == {(0, 1), (1, 2), (2, 3), (0, 3)}
    assert ways.choose(range(4), [(1, 2)]) == pairs and ways.choose(range(4), [(0, 2)]).default.tp == 1
    assert link_elements(layout_of(2), 2, 8) == {(0, 1): 2 * (SHAPE.elements + 4)}


@given(st.integers(1, 5), st.integers(1, 9), SEEDS)
def test_any_shares_keep_sequences_whole_and_tokens_once(world_size, rows, seed):
    rng = random.Random(seed)
    shares = [rng.choice([0.01, 1, 1, 2.5]) for _ in range(world_size)]
    layout = resolve(random_plan(rng, world_size).model_copy(update={"shares": shares}), SHAPE)
    cut = token_shards(layout, rows, 7)
    assert [token for part in cut.owned for token in part] == list(range(7 * rows))
    assert all(cut.span(group).start % 7 == 0 for groups in attention_groups(layout) for group in groups)


@pytest.mark.parametrize(("degree", "rows"), [(1, 12), (1, 5), (2, 9)])
def test_balanced_shares_are_the_best_there_are(degree, rows):
    loads, speeds = Loads(layout_of(4, default={"tp": degree}), rows, 8), np.array([1, 0.45, 1, 1])
    cuts = (cut for cut in product(range(1, rows), repeat=4 // degree) if sum(cut) == rows)
    least = min((loads.of(tuple(np.repeat(cut, degree))) / speeds).max() for cut in cuts)
    assert (loads.of(loads.balanced(speeds)) / speeds).max() == pytest.approx(least)


def simulate(layout, slowness, steps, fixed=0.0, seed=0, moves_widths=True):
    """slowness(step) is the last rank's. A step has 8% of noise, and now and then a rank stalls."""
    rng, watcher, moves = np.random.default_rng(seed), Stragglers(layout, 12, 8, moves_widths), []
    for step in range(steps):
        loads = Loads(replace(layout, widths=watcher.now.widths), 12, 8).of(watcher.now.shares)
        work_s = fixed + 0.2 * loads / Loads(layout, 12, 8).of(None).max()
        work_s *= rng.lognormal(0, 0.08, len(work_s)) * np.where(rng.random(len(work_s)) < 0.03, 3, 1)
        work_s[-1] *= slowness(step)
        watcher.observe(work_s)
        if watcher.wanted != watcher.now:
            watcher.use(watcher.wanted)
            moves.append((step, watcher.now.shares))
    return moves, watcher


@pytest.mark.parametrize("fixed", [0, 0.1, 1])
@pytest.mark.parametrize("fields", [{}, {"default": {"groups": [[0, 1], [2]]}}, {"shares": [4, 1, 1]}])
def test_calm_steps_move_nothing(fields, fixed):
    moves, watcher = simulate(layout_of(3, **fields), lambda step: 1, 500, fixed)
    assert not moves and not watcher.slow


@pytest.mark.parametrize("fixed", [0, 0.1])
def test_tokens_leave_a_slow_rank_soon_stay_away_and_come_back(fixed):
    moves, _ = simulate(layout_of(2), lambda step: 2 if 20 <= step < 200 else 1, 300, fixed)
    assert 20 < moves[0][0] < 30 and moves[0][1] == (8, 4)
    assert 200 < moves[-1][0] < 230 and moves[-1][1] is None and None not in dict(moves[:-1]).values()


def test_a_rank_that_flaps_is_trusted_less_each_time():
    assert len(simulate(layout_of(2), lambda step: 1 + step // 15 % 2, 600)[0]) <= 6


@pytest.mark.parametrize("fixed", [0, 0.1])
@pytest.mark.parametrize("world_size", [2, 4])
def test_inside_a_group_a_slow_rank_gets_a_narrower_range_and_gets_it_back(world_size, fixed):
    layout = layout_of(world_size, default={"tp": 2})
    moves, watcher = simulate(layout, lambda step: 2, 200, fixed)
    assert moves[0][0] < 10 and len(moves) <= 2 and watcher.now.widths[-1] == pytest.approx(0.5, abs=0.12)
    moves, watcher = simulate(layout, lambda step: 2 if step < 100 else 1, 200, fixed)
    assert 100 < moves[-1][0] < 130 and watcher.now == (None, None)


def test_with_fixed_widths_a_slow_rank_of_the_only_group_is_only_named():
    moves, watcher = simulate(layout_of(2, default={"tp": 2}), lambda step: 2, 30, moves_widths=False)
    assert not moves and list(watcher.slow) == [1]


def test_waiting_alone_names_no_link():
    congestion = Congestion()
    congestion.judge({(0, 1): 1.0, (1, 2): 9.0}, 0, 0)
    assert [congestion.observe(0.1, 1) for _ in range(9)] == [0] * 9
    for _ in range(6):
        assert not congestion.probe_due(0) and congestion.observe(0.5, 1) == pytest.approx(0.4)
    assert congestion.probe_due(0) and congestion.judge({(0, 1): 2.0, (1, 2): 9.0}, 0, 0) == ([], [])
    assert congestion.observe(0.5, 1) == 0
    for time_s, verdict in [(3.5, ([(0, 1)], [])), (2, ([], [])), (1.5, ([], [(0, 1)]))]:
        assert congestion.judge({(0, 1): time_s}, 0, 0) == verdict


def test_the_ledger_goes_on_over_a_resume_and_knows_what_is_repeated(tmp_path, monkeypatch):
    monkeypatch.setattr(ledger.time, "monotonic", lambda: 131.0)
    first = ledger.Ledger(tmp_path, "run", started=100)
    first.book("start_up", 110)
    first.book_step(120, {"data_waits": 2}, missing=0.25, exposed_s=4)
    first.mark(1, set())
    first.book_step(130, {"checkpoint_stalls": 1}, missing=0, exposed_s=4.5)
    write_record(tmp_path / "goodput.json", first.account("repeated_work", []))
    monkeypatch.setattr(ledger.time, "monotonic", lambda: 9005.0)
    second = ledger.Ledger(tmp_path, "run", started=9000)
    second.go_back(1)
    account = second.account("start_up", [])
    expected = {"productive": 6, "start_up": 15, "data_waits": 2, "checkpoint_stalls": 1, "lost_capacity": 2}
    assert {cause: s for cause, s in account.seconds.items() if s} == {**expected, "repeated_work": 10}
    assert (account.wall_s, account.goodput, account.exposed_communication) == (36, 6 / 36, 0.5)


@pytest.mark.parametrize("content", ["{", '{"version": 9}', '{"run": "other"}', '{"run": "run", "wall_s": -1}'])
def test_a_ledger_that_cannot_go_on_is_kept_aside(tmp_path, content):
    (tmp_path / "goodput.json").write_text(content)
    (tmp_path / "events.jsonl").touch()
    with pytest.warns(UserWarning, match=r"goodput\.1\.json"):
        assert not any(ledger.Ledger(tmp_path, "run", 0).seconds.values())
    assert (tmp_path / "goodput.1.json").read_text() == content and (tmp_path / "events.1.jsonl").exists()


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ('"shares": [1]', "has 1 shares for 2 ranks"),
        ('"widths": [1, 2, 3]', "has 3 widths for 2 ranks"),
        ('"widths": [1, 0]', "widths.1 is 0"),
        ('"copies": 3', "copies is 3"),
        ('"copies": true', "copies is"),
        ('"shares": [1, 0]', "shares.1 is 0"),
        ('"fallbacks": [{"world_size": 1, "seq_len": 9}]', "fallbacks.0 has its own seq_len"),
        ('"fallbacks": [{"world_size": 1, "default": {"tp": 2}}]', "fallbacks.0 default has tp 2"),
    ],
)
def test_bad_shares_and_fallbacks_are_refused(fields, cause):
    with pytest.raises(InputError, match=cause):
        parse_record(Plan, json.loads(f'{{"world_size": 2, "seq_len": 8, {fields}}}'), "plan.json")
