"""The run's policy, with a fake clock and no processes."""

import ast
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest

from tests.trainer.controller.simulation import Simulation, tiny_shape
from trainer.errors import InputError, NotFinite, RunError
from trainer.run.controller import orders, policy
from trainer.run.protocol import (
    Evaluated,
    Finish,
    Go,
    Join,
    Mismatch,
    Reshare,
    Saved,
    Saving,
    Signalled,
    StepReport,
    TimeLinks,
    TryStep,
    read_reports,
)
from trainer.run.worker.integrity import UNALIKE, Finding

TWO, THREE = {"world_size": 2}, {"world_size": 3}
TP, ZERO = TWO | {"default": {"tp": 2}}, TWO | {"zero": 3}
POLICY = {"policy", "reactions", "plans", "turns", "state", "orders"}


def run_time_imports(nodes):
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
            yield from run_time_imports(ast.iter_child_nodes(node))


def test_the_policy_imports_no_clock_no_supervisor_and_no_file_code():
    allowed = [f"trainer.run.controller.{name}" for name in (*POLICY, "tuner", "typical.is_short")]
    allowed += ["bisect", "collections", "contextlib", "dataclasses", "functools", "itertools", "math", "numpy"]
    allowed += ["pathlib.PurePath", "signal.SIGTERM", "statistics", "typing"]
    allowed += [f"trainer.{name}" for name in ("errors", "units", "plan", "layout", "resilience", "run.protocol")]
    allowed += ["trainer.workers.messages", "trainer.workers.membership", "trainer.run.worker.integrity.Finding"]
    folder = Path(policy.__file__).parent
    paths = [*(folder / f"{name}.py" for name in POLICY), *(folder.parents[1] / "resilience").glob("*.py")]
    used = {name for path in paths for name in run_time_imports(ast.parse(path.read_text()).body)}
    constants = {name for name in used if name.startswith("trainer.") and name.rpartition(".")[2].isupper()}
    assert "numpy" in used
    assert {name for name in used - constants if not any(f"{name}.".startswith(f"{a}.") for a in allowed)} == set()


def fails(sim, words, kind=RunError):
    with pytest.raises(kind, match=words):
        sim.play()
    return sim


def throw(error):
    raise error


def plans_of(sim):
    return [join.briefing.plan for join in sim.given(Join)]


def test_a_calm_run_forms_one_world_and_saves_at_its_end():
    sim = Simulation(TWO).play()
    assert sim.run.finished and sim.world_sizes == [2] * 10 and sim.saved == {10} and not sim.given(orders.Note)
    assert [type(message) for message in sim.sent] == [Join, TimeLinks, Go, Finish]


def test_the_survivors_of_a_loss_go_on_from_their_own_state():
    sim = Simulation(THREE)
    sim.before(4, sim.kill, 0).play()
    assert sim.world_sizes == [3] * 3 + [2] * 7 and not sim.notes("went_back") and not sim.starts_at
    assert sim.given(Join)[1].briefing.source.ranks == [1, 2] and sim.given(Join)[1].last[0] == 3


def test_a_second_loss_in_the_recovery_is_survived_too():
    sim = Simulation(THREE)
    sim.before(4, lambda: (sim.kill(0), sim.before(Join, sim.kill, 2))).play()
    assert sim.world_sizes == [3] * 3 + [1] * 7 and [join.generation for join in sim.given(Join)] == [1, 2, 3]
    assert sim.given(Join)[2].briefing.source.plan.world_size == 3, "a world that has not trained holds nothing"


def test_a_loss_of_the_only_shard_takes_the_checkpoint_or_ends_the_run():
    sim = Simulation(TP, checkpoint_every=3)
    sim.before(6, sim.kill, 1).play()
    assert sim.world_sizes == [2] * 3 + [1] * 7 and "2 steps are repeated" in sim.notes("went_back")[0].message
    assert sim.given(Join)[1].last is None
    sim = Simulation(TP)
    fails(sim.before(6, sim.kill, 1), 'worker 1 died. No other rank .* "copies": 2')
    sim = Simulation(TP, checkpoint_every=3).before(orders.FindSaved, throw, InputError("All are damaged."))
    fails(sim.before(6, sim.kill, 1), "worker 1 died. No rank is left with some of the state. All are damaged.")


def test_a_survivor_whose_update_failed_holds_nothing():
    sim = Simulation(TP, checkpoint_every=3)
    sim.emptied.add(1)
    assert sim.before(6, sim.fail, "crash").play().given(Join)[1].briefing.source == Path("step-3")


def test_a_hung_rank_is_lost_and_the_timeout_follows_the_steps():
    sim = Simulation(THREE)
    sim.before(4, sim.hang, 1).play()
    assert sim.notes("hang") and sim.world_sizes[-1] == 2 and sim.run.timeout_s == 60
    assert Simulation(TWO, hang_timeout_s=5).play().run.timeout_s == 5


def test_errors_that_recur_end_the_run_with_a_save_and_each_doubles_the_time_to_connect():
    sim = Simulation(TWO)
    for _ in range(3):
        sim.before(4, sim.fail, "crash")
    fails(sim, "That makes 3 faults with no step past 3. Step 3 is saved")
    assert [round(join.connect_s / 3) for join in sim.given(Join)] == [1, 2, 4, 8]
    sim = Simulation(TWO)
    for step in range(2, 9):
        sim.before(step, sim.fail, "crash")
    assert sim.play().run.finished, "a new step clears the count"


def test_losses_that_recur_end_the_run():
    sim = Simulation(THREE, rejoin_after_s=0)
    for _ in range(10):
        sim.before(4, lambda: sim.kill(sim.members.world[-1]))
    fails(sim, "10 faults with no step past 3")


def test_a_run_that_diverges_sets_its_checkpoint_aside_and_only_a_stop_saves():
    sim = Simulation(TWO, checkpoint_every=2)
    assert fails(sim.before(5, sim.fail, "diverged"), "resumes after step 2", NotFinite).saved == {2}
    for kind, saved in [("fatal", set()), ("stop", {4})]:
        sim = Simulation(TWO)
        assert fails(sim.before(5, sim.fail, kind), "planted").saved == saved


def test_running_out_of_memory_rules_out_a_fallback_but_ends_the_users_own_plan():
    sim = Simulation(THREE | {"fallbacks": [TP]})
    sim.before(3, sim.kill, 2).before(3, sim.fail, "oom").play()
    assert [plan.default.tp for plan in plans_of(sim)] == [1, 2, 1] and sim.notes("error")
    sim = Simulation(TWO)
    fails(sim.before(3, sim.fail, "oom"), "Step 2 is saved")


def test_a_newcomer_is_sent_away_if_there_is_no_memory_to_hand_it_its_state():
    sim = Simulation(TWO)
    sim.before(2, sim.kill, 1).before(4, lambda: (sim.members.waiting.add(1), sim.before(Join, sim.fail, "oom")))
    assert sim.play().world_sizes[-1] == 1 and [order.worker for order in sim.given(orders.EndWorker)] == [1]


def test_a_users_table_that_fails_under_a_fallback_ends_the_run_with_a_save():
    sim = Simulation(THREE, checks_fallbacks=True).before(orders.CheckPlan, throw, RunError("It differs."))
    fails(sim.before(4, sim.kill, 0), "fails under the plan that is left.* Step 3 is saved")


def test_corruption_goes_back_and_the_suspect_of_two_findings_is_sent_away():
    sim = Simulation(THREE, checkpoint_every=2)
    sim.before(4, sim.deliver, (0, Mismatch(Finding("a", (0, 1)))))
    sim.before(8, sim.deliver, (0, Mismatch(Finding("b", (1, 2))))).play()
    assert [join.briefing.source for join in sim.given(Join)] == [None, Path("step-2"), Path("step-6")]
    assert sim.members.world == [0, 2] and sim.notes("corruption")[0].message.endswith("rank 0 or rank 1.")


def test_devices_that_cannot_be_compared_are_named_once():
    sim = Simulation(TWO)
    sim.before(2, sim.deliver, (0, Mismatch(UNALIKE))).before(4, sim.deliver, (0, Mismatch(UNALIKE))).play()
    assert len(sim.notes("unchecked")) == len(sim.given(Join)) == 1


def test_a_spare_takes_the_slot_and_the_repaired_worker_stands_by_with_no_pause():
    sim = Simulation(TWO, 20, spares=1, rejoin_after_s=5)
    sim.before(3, sim.kill, 0).play()
    assert sim.world_sizes == [2] * 20 and (sim.members.world, sim.members.spares) == ([2, 1], {0})
    assert len(sim.given(Go)) == 2 and "Spares left: 0" in sim.notes("regrouped")[0].message


def test_a_worker_rejoins_after_its_delay_or_when_asked():
    sim, lost_at = Simulation(TWO, 60, rejoin_after_s=30), []
    sim.before(3, lambda: (sim.kill(1), lost_at.append(sim.now))).play()
    assert sim.starts_at[1] == [lost_at[0] + 30] and sim.world_sizes[-1] == 2
    sim = Simulation(TWO, 60)
    sim.before(3, sim.kill, 1).before(40, sim.requested.add, 1).play()
    assert sim.world_sizes[2:40] == [1] * 38 and sim.world_sizes[-1] == 2


def test_a_worker_that_cannot_start_is_tried_ever_more_rarely():
    sim = Simulation(TWO, 2400, rejoin_after_s=0, rebalance=False)
    sim.broken.add(1)
    sim.before(3, sim.kill, 1).play()
    assert [b - a - 1 for a, b in pairwise(sim.starts_at[1])] == [2**n for n in range(1, 10)] + [600] * 2


def test_a_model_that_no_longer_fits_is_saved_and_waits_only_if_a_repair_is_coming():
    limit_bytes = 16 * tiny_shape().elements - 1
    sim = Simulation(TWO, limit_bytes=limit_bytes)
    fails(sim.before(4, sim.kill, 1), "no longer fits on 1 rank.* Step 3 is saved")
    sim = Simulation(TWO, limit_bytes=limit_bytes, rejoin_after_s=3600)
    sim.before(4, sim.kill, 1).play()
    assert sim.world_sizes == [2] * 10 and 3 in sim.saved and len(sim.notes("waiting")) == 1
    sim = Simulation(TWO, limit_bytes=limit_bytes, rejoin_after_s=3600)
    sim.before(4, sim.kill, 1).before(orders.Listen, sim.signal).play()
    assert not sim.run.finished and sim.now < 60 and sim.saved == {3}


def test_a_signal_stops_the_run_after_a_step_with_a_save():
    sim = Simulation(TWO)
    sim.before(4, sim.signal).play()
    assert (sim.run.finished, sim.run.signal, sim.saved) == (False, 15, {4})


@pytest.mark.parametrize("moment", ["with the loss", "to a worker", "while the plan is chosen"])
def test_a_signal_and_a_loss_save_the_survivors_state_with_no_new_plan(moment):
    sim = Simulation(THREE)
    signal = {
        "with the loss": sim.signal,
        "to a worker": lambda: sim.before(orders.Halt, sim.deliver, (1, Signalled())),
        "while the plan is chosen": lambda: sim.before(orders.CatchUp, sim.signal),
    }[moment]
    sim.before(4, lambda: (sim.kill(0), signal())).play()
    assert not sim.run.finished and sim.saved == {3} and plans_of(sim)[1:] == [None]


def test_a_loss_in_the_save_after_a_signal_leaves_that_save_to_the_others():
    sim = Simulation(THREE)
    sim.before(4, lambda: (sim.kill(0), sim.signal(), sim.before(Join, sim.kill, 1))).play()
    assert sim.saved == {3} and [join.world_size for join in sim.given(Join)] == [3, 2, 1]


def test_saves_follow_the_clock_and_one_that_a_fault_cuts_short_is_made_up_for():
    first, second, last = sorted(Simulation(TWO, 1300).play().saved)
    assert 590 < first <= 600 and second - first == 601 and last == 1300
    sim = Simulation(THREE, checkpoint_every=4)
    assert sim.before(Saving, sim.kill, 1).play().saved == {5, 8, 10}


def test_a_save_that_fails_is_named_unless_a_fault_explains_it():
    sim, failed = Simulation(TWO), (0, Saved(1, 0, 0, "The disk is full."))
    sim.before(2, sim.deliver, failed).before(4, sim.fail, "crash").before(orders.Halt, sim.deliver, failed).play()
    assert len(sim.notes("save_failed")) == 1


def test_an_evaluation_that_a_fault_cuts_short_is_made_again():
    for done in (False, True):
        sim = Simulation(THREE, eval_every=3, eval_fraction=0.1, data=("rows",))
        sim.before(4, lambda sim=sim, done=done: (done and sim.deliver((0, Evaluated(3, 1.0))), sim.kill(0))).play()
        assert [go.evaluate for go in sim.given(Go)] == [False, not done]


def test_one_report_commits_a_step_and_those_of_a_halted_world_do_not():
    def report(step):
        sim.deliver(orders.Reported([1], read_reports([StepReport(step, 2.0, 3.0, 1.0, {}, 9, 9).packed()])))

    sim = Simulation(THREE)
    sim.before(4, lambda: (sim.kill(0), sim.before(orders.Halt, report, 4), sim.before(Join, report, 5))).play()
    assert sim.given(Join)[1].last == (4, 2.0, 3.0) and sim.world_sizes == [3] * 4 + [2] * 6
    assert [order.method for order in sim.given(orders.Write)].count("book_step") == 10


def with_a_slow_rank(plan, steps, slow_steps, **settings):
    """Worker 1 takes twice as long for its share of the work."""
    sim = Simulation(plan, steps, **settings)

    def laps_s(worker, step):
        division = sim.run.stragglers.now if sim.run.stragglers else sim.run.plan
        parts = np.array(division.widths or division.shares or (1, 1))
        return {"work": parts[worker] / parts.sum() * (2 if worker == 1 and step in slow_steps else 1)}

    sim.laps_s = laps_s
    return sim


def test_tokens_move_off_a_slow_rank_and_back_within_one_world():
    sim = with_a_slow_rank(TWO, 60, range(5, 30)).play()
    assert [message.shares for message in sim.given(Reshare)] == [(8, 4), None] and len(sim.given(Join)) == 1
    assert [note.fields["rank"] for note in sim.notes("slow_rank") + sim.notes("rank_recovered")] == [1, 1]
    sim = with_a_slow_rank(TWO, 60, range(5, 30), rebalance=False).play()
    assert sim.notes("slow_rank") and not sim.given(Reshare)
    sim = with_a_slow_rank(TWO, 60, range(5, 30))
    sim.run.own_devices = 1
    assert not sim.play().notes("slow_rank"), "ranks that share cores are not judged"


def test_new_widths_must_be_wanted_for_as_long_as_a_world_takes_to_form():
    def first_step_with_new_widths(forming_s):
        sim = with_a_slow_rank(TP, 60, range(5, 99))
        sim.before(Join, lambda: setattr(sim, "now", sim.now + forming_s)).play()
        assert plans_of(sim)[1].widths == pytest.approx([1, 0.5], abs=0.1)
        return sim.given(Join)[1].last[0]

    assert first_step_with_new_widths(20) - first_step_with_new_widths(0) == 20


def test_widths_that_run_out_of_memory_are_given_up_for_good():
    sim = with_a_slow_rank(TP, 60, range(5, 99))
    sim.before(25, sim.fail, "oom").play()
    assert [bool(plan.widths) for plan in plans_of(sim)] == [False, True, False]


@pytest.mark.parametrize("link_is_slow", [True, False])
def test_long_waits_change_the_plan_only_if_a_probe_finds_a_slow_link(link_is_slow):
    sim = Simulation(ZERO | {"fallbacks": [TWO]}, 300)
    sim.laps_s = lambda worker, step: {"work": 0.5, "wait": 0.5 if 10 <= step < 50 else 0.01}
    sim.link_s = lambda link: 0.01 if link_is_slow and 10 <= sim.run.steps < 50 else 0.001
    sim.play()
    assert [plan.zero for plan in plans_of(sim)] == ([3, None, 3] if link_is_slow else [3])
    assert len(sim.notes("slow_link")) == len(sim.notes("link_recovered")) == link_is_slow
    assert len(sim.given(TimeLinks)) == 2 + link_is_slow, "probes take at most a hundredth of the time"


def timed_steps(sim):
    return [[report.step for report in reports] for reports, _ in sim.told("timed")]


def test_each_plan_is_checked_tries_a_step_and_is_timed_on_the_next_ones():
    sim = Simulation(TWO, 12, turns=[(TWO, 3), (TP, 3), (ZERO, None)]).play()
    assert list(sim.trials.values()) == [0] * 4 + [1] * 4 + [2] * 4 and timed_steps(sim) == [[2, 3, 4], [6, 7, 8]]
    assert len(sim.given(orders.CheckPlan)) == len(sim.told("measured")) == 3 and not sim.notes("regrouped")


def test_what_a_switch_costs_leaves_out_the_check():
    def leads_s(check_s):
        sim = Simulation(TWO, 12, turns=[(TWO, 3), (TP, 3), (ZERO, None)])
        sim.before(3, sim.before, orders.CheckPlan, lambda: setattr(sim, "now", sim.now + check_s)).play()
        return [lead_s for _, lead_s in sim.told("timed")]

    assert leads_s(100) == leads_s(0) == [None, 4]  # Settling, halting, joining and the step.


def test_a_step_that_is_not_typical_is_not_timed_and_an_open_turn_is_handed_in_at_the_end():
    sim = Simulation(TWO, 8, turns=[(TWO, 3), (TP, 5)])
    sim.is_typical = lambda step: step != 3
    assert timed_steps(sim.play()) == [[2, 4, 5], [7, 8]]


@pytest.mark.parametrize("kind", ["oom", "crash", "hang", "diverged", "fatal", "check"])
def test_a_new_plan_that_fails_is_ruled_out_and_costs_no_step(kind):
    sim = Simulation(TWO, 8, turns=[(TWO, 3), (TP, 3), (TWO, None)])
    planted = (orders.CheckPlan, throw, RunError("It differs.")) if kind == "check" else (TryStep, sim.fail, kind)
    sim.before(3, sim.before, *planted).play()
    assert list(sim.trials.values()) == [0] * 4 + [2] * 4 and len(sim.told("failed")) == 1
    assert not sim.run.setbacks and not sim.notes("went_back") and not sim.notes("regrouped")


def test_a_run_that_diverges_at_its_very_first_step_does_not_blame_the_plan():
    sim = Simulation(TWO, turns=[(TWO, 3)])
    assert not fails(sim.before(TryStep, sim.fail, "diverged"), "planted", NotFinite).told("failed")


def test_a_plan_that_has_made_steps_is_ruled_out_by_its_second_crash():
    sim = Simulation(TWO, 12, turns=[(TP, 9), (TWO, None)])
    sim.before(3, sim.fail, "crash").before(6, sim.fail, "crash").play()
    assert list(sim.trials.values()) == [0] * 5 + [1] * 7


def test_a_long_stretch_of_work_is_saved_before_a_new_plan_whose_victims_start_again_at_once():
    sim = Simulation(TWO, 80, turns=[(TWO, 70), (TP, 3), (TWO, None)])
    sim.before(3, sim.before, TryStep, sim.kill, 0, 1).play()
    assert sim.saved == {71, 80} and not sim.notes("went_back") and sim.world_sizes == [2] * 80
    assert sim.starts_at.keys() == {0, 1}


def test_the_tuner_does_not_search_in_a_world_that_is_about_to_grow():
    sim = Simulation(TWO, 40, turns=[(TWO, None)], rejoin_after_s=10)
    sim.before(5, sim.kill, 1).play()
    asked = [(len(order.cluster.workers), order.steps_left > 0) for order in sim.given(orders.AskTuner)]
    assert asked == [(2, True), (1, False), (2, True)]


def test_the_search_that_was_put_off_begins_once_no_repair_is_coming():
    sim = Simulation(TWO, 40, turns=[(TWO, None), ({"world_size": 1}, None)], rejoin_after_s=10)
    sim.broken.add(1)
    sim.before(5, sim.kill, 1).before(orders.StartWorker, sim.startable.remove, 1).play()
    assert [order.steps_left > 0 for order in sim.given(orders.AskTuner)] == [True, False, True]


def test_a_slow_rank_waits_for_the_end_of_the_turns():
    sim = with_a_slow_rank(TP, 60, range(5, 99), turns=[(TP, 30), (TP, 10), (TP, None)]).play()
    assert [go.until for go in sim.given(Go)] == [31, 41, None] and sim.given(Join)[1].last[0] == 41


def test_a_tuner_with_no_plan_leaves_the_run_its_own_unless_memory_is_the_cause():
    assert Simulation(TWO, turns=[(THREE, None)]).play().run.finished
    sim = Simulation(TWO, turns=[(THREE, None)])
    sim.out_of_memory = True
    fails(sim, "does not fit on 2 ranks: every plan ran out of memory")
