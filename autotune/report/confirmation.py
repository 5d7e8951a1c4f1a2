"""The one step time that is shown for each plan that was timed in turns, and the rival that a verdict is about."""

import math
from collections.abc import Sequence

from autotune.study.record import TrialRecord
from autotune.study.standings import Standings, Turn
from trainer.plan import Measured, Plan


class Confirmation:
    """It takes the machine's drift out of the turns, as the verdict does, and keeps the times that `plan` states.

    A verdict compares the best standard recipe with the best custom plan. That of an earlier release compares the best
    uniform plan with the best mixed one. The first of each pair is the baseline.
    """

    def __init__(self, trials: Sequence[TrialRecord], plan: Plan | None) -> None:
        measured = (plan and plan.measured) or Measured(step_time_s=0)
        stated_s = {measured.trial or 0: measured.step_time_s} if measured.step_time_s else {}
        if passed_over := plan and plan.goodput and plan.goodput.passed_over:
            stated_s[passed_over.trial] = passed_over.step_time_s
        self._trials, self._measured = trials, measured
        self._by_uniform = bool(stated_s) and measured.best_standard_trial is measured.best_custom_trial is None
        self.baseline, self.other = "standard recipe", "custom plan"
        self.baseline_s = measured.best_standard_step_time_s
        self.speedup, self.interval = measured.custom_speedup, measured.custom_speedup_interval
        self.baseline_won = measured.trial == measured.best_standard_trial
        if self._by_uniform:
            self.baseline_won = trials[measured.trial or 0].uniform
            self.baseline, self.other, self.baseline_s = "uniform plan", "mixed plan", measured.best_uniform_step_time_s
            self.speedup, self.interval = measured.mixed_speedup, measured.mixed_speedup_interval

        fitted_s: dict[int, float] = {}
        for situation in {trial.situation for trial in trials if trial.turns}:
            fitted_s |= _without_drift([t for t in trials if t.turns and t.situation == situation], stated_s)
        again = (trial.number for trial in trials if not all(turn.get("first") for turn in trial.turns.values()))
        self.times_s = {number: fitted_s[number] for number in again} | stated_s
        self.rival: TrialRecord | None = None  # It is the best of the kind that the winner is not of.
        if self.speedup:
            rival_s = measured.step_time_s * self.speedup ** (-1 if self.baseline_won else 1)
            if rival := self._find_rival(rival_s, fitted_s):
                self.rival, self.times_s[rival.number] = rival, rival_s

    def is_baseline(self, trial: TrialRecord) -> bool:
        if trial.number == self._measured.best_standard_trial:
            return True
        return trial.uniform if self._by_uniform or trial.standard is None else trial.standard

    def _find_rival(self, rival_s: float, fitted_s: dict[int, float]) -> TrialRecord | None:
        measured, others = self._measured, [trial for trial in self._trials if trial.timed_s and not trial.situation]
        if not self._by_uniform:
            number = measured.best_custom_trial if self.baseline_won else measured.best_standard_trial
            return next((trial for trial in others if trial.number == number), None)
        # An earlier release did not name the rival, so it is the trial whose turns come nearest to the stated speedup.
        others = [trial for trial in others if trial.uniform != self.baseline_won]
        return min(
            (t for t in others if not t.uniform or t.strategy.tp["embed"] == measured.best_uniform_tp),
            key=lambda t: (not t.turns, abs(math.log(fitted_s.get(t.number, t.timed_s or 1) / rival_s))),
            default=None,
        )


def _without_drift(trials: Sequence[TrialRecord], stated_s: dict[int, float]) -> dict[int, float]:
    """The turns give the ratios. They are scaled to a time that the plan or the run's events have already stated."""
    placed = {place: Turn.stored(trial.number, turn) for trial in trials for place, turn in trial.turns.items()}
    standings = Standings([placed[place] for place in sorted(placed)])
    times_s = {trial.number: standings.time_s(trial.number) for trial in trials}
    estimated = sorted((t for t in trials if t.timed_steps), key=lambda t: t.step_time_s or 0)
    stated = [*stated_s.items(), *((trial.number, trial.step_time_s) for trial in estimated)]
    scale = next((time_s / times_s[number] for number, time_s in stated if time_s and number in times_s), 1.0)
    return {number: scale * time_s for number, time_s in times_s.items()}
