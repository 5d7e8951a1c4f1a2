"""The one step time that is shown for each plan that was timed in turns, and the rival that a verdict is about."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from autotune.study.record import TrialRecord
from autotune.tuner.standings import Standings, Turn
from trainer.plan import Plan


@dataclass(frozen=True)
class Confirmation:
    times_s: dict[int, float]  # By trial. The ratio of the winner's and the rival's is the plan's measured speedup.
    rival: TrialRecord | None  # The best plan of the other kind, uniform or mixed, if the two were compared.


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
    if not (measured and measured.mixed_speedup):
        return Confirmation(times_s | recorded_s, None)

    # A plan stores its speedup, but not the trial that it was compared with. That is the one whose turns give it.
    winner = trials[measured.trial or 0]
    rival_s = measured.step_time_s * measured.mixed_speedup ** (-1 if winner.uniform else 1)
    others = [t for t in trials if t.timed_s and t.uniform != winner.uniform and not t.situation]
    rival = min(
        (t for t in others if not t.uniform or t.strategy.tp["embed"] == measured.best_uniform_tp),
        key=lambda t: (not t.turns, abs(math.log(times_s.get(t.number, t.timed_s or 1) / rival_s))),
        default=None,
    )
    return Confirmation(times_s | recorded_s | ({rival.number: rival_s} if rival else {}), rival)


def _without_drift(trials: Sequence[TrialRecord], recorded_s: dict[int, float]) -> dict[int, float]:
    """The turns give the ratios. They are scaled to a time that the plan or the run's events have already stated."""
    placed = {place: Turn(trial.number, **turn) for trial in trials for place, turn in trial.turns.items()}
    standings = Standings([placed[place] for place in sorted(placed)])
    times_s = {trial.number: standings.time_s(trial.number) for trial in trials}
    estimated = sorted((t for t in trials if t.timed_steps), key=lambda t: t.step_time_s or 0)
    stated = [*recorded_s.items(), *((trial.number, trial.step_time_s) for trial in estimated)]
    scale = next((time_s / times_s[number] for number, time_s in stated if time_s and number in times_s), 1.0)
    return {number: scale * time_s for number, time_s in times_s.items()}
