"""The one step time that is shown for each plan that was timed in turns, and the rival that a verdict is about."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from autotune.study.record import TrialRecord
from autotune.study.standings import Standings, Turn
from trainer.plan import Measured, Plan


@dataclass(frozen=True)
class Confirmation:
    times_s: dict[int, float]  # They are by trial. The ratio of the winner's and the rival's is the plan's speedup.
    rival: TrialRecord | None  # The verdict compares the winner with this one, which is the best of the other kind.


def confirmation_of(trials: Sequence[TrialRecord], plan: Plan | None) -> Confirmation:
    """Takes the machine's drift out of the turns, as the verdict does. The winner has the time that `plan` gives it."""
    measured, recorded_s = plan and plan.measured, dict[int, float]()
    if plan and measured:
        recorded_s[measured.trial or 0] = measured.step_time_s
        if plan.goodput and (passed_over := plan.goodput.passed_over):
            recorded_s[passed_over.trial] = passed_over.step_time_s
    times_s: dict[int, float] = {}
    for situation in {trial.situation for trial in trials if trial.turns}:
        times_s |= _without_drift([t for t in trials if t.turns and t.situation == situation], recorded_s)
    rival = measured and _rival(trials, measured, times_s)
    again = {trial.number for trial in trials if not all(turn.get("first") for turn in trial.turns.values())}
    confirmed_s = {number: time_s for number, time_s in times_s.items() if number in again} | recorded_s
    return Confirmation(confirmed_s | ({rival[0].number: rival[1]} if rival else {}), rival[0] if rival else None)


def _rival(
    trials: Sequence[TrialRecord], measured: Measured, times_s: dict[int, float]
) -> tuple[TrialRecord, float] | None:
    """Returns the trial that the winner was compared with, and its time."""
    base, other, winner = measured.best_standard_trial, measured.best_custom_trial, trials[measured.trial or 0]
    if base is not None or other is not None:
        if not measured.custom_speedup or base is None or other is None or max(base, other) >= len(trials):
            return None
        number, power = (other, -1) if winner.number == base else (base, 1)
        return trials[number], measured.step_time_s * measured.custom_speedup**power
    if not measured.mixed_speedup:
        return None
    # A plan of an earlier release has only its speedup over a uniform plan. The rival is the one whose turns give that.
    rival_s = measured.step_time_s * measured.mixed_speedup ** (-1 if winner.uniform else 1)
    others = [t for t in trials if t.timed_s and t.uniform != winner.uniform and not t.situation]
    rival = min(
        (t for t in others if not t.uniform or t.strategy.tp["embed"] == measured.best_uniform_tp),
        key=lambda t: (not t.turns, abs(math.log(times_s.get(t.number, t.timed_s or 1) / rival_s))),
        default=None,
    )
    return (rival, rival_s) if rival else None


def _without_drift(trials: Sequence[TrialRecord], recorded_s: dict[int, float]) -> dict[int, float]:
    """The turns give the ratios. They are scaled to a time that the plan or the run's events have already stated."""
    placed = {place: Turn.stored(trial.number, turn) for trial in trials for place, turn in trial.turns.items()}
    standings = Standings([placed[place] for place in sorted(placed)])
    times_s = {trial.number: standings.time_s(trial.number) for trial in trials}
    estimated = sorted((t for t in trials if t.timed_steps), key=lambda t: t.step_time_s or 0)
    stated = [*recorded_s.items(), *((trial.number, trial.step_time_s) for trial in estimated)]
    scale = next((time_s / times_s[number] for number, time_s in stated if time_s and number in times_s), 1.0)
    return {number: scale * time_s for number, time_s in times_s.items()}
