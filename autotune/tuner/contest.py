"""Which plan gets a run's next steps: the leader, or a rival that may gain more than it costs to find that out."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from autotune.cost.correction import relative_errors
from autotune.strategy import Strategy
from autotune.study.record import TrialOutcome, TrialRecord
from autotune.tuner.sampler import Sampler
from autotune.tuner.standings import Comparison, Standings, Turn, compare

FEWEST_STEPS, MOST_STEPS = 3, 50  # Timed in a turn. One more comes first, to warm the plan up.
SWITCHES_PER_TURN = 2  # A turn lasts as long as so many switches, unless it is its plan's first.
LEAST_GAIN = 0.001  # No switch is made for less, however long the run.
MIXED = 1.005  # A mixed plan's handicap, so that a tie goes to the uniform one.
MOST_TURNS, MOST_FAILURES = 200, 6


@dataclass(frozen=True)
class Choice:
    strategy: Strategy
    steps: int | None  # To time. None: it has won, and keeps the rest of the run.


class Contest:
    """Among the plans for one set of ranks and links."""

    def __init__(self, sampler: Sampler) -> None:
        self.sampler, self.turns = sampler, list[Turn[Strategy]]()
        self.peaks_bytes: dict[Strategy, int] = {}
        self.ruled_out: dict[Strategy, TrialOutcome] = {}
        self._proposed: list[Strategy] = []
        self._proposed_for: object = None

    @property
    def timed(self) -> list[Strategy]:
        """And not ruled out."""
        return [plan for plan in dict.fromkeys(turn.plan for turn in self.turns) if plan not in self.ruled_out]

    def standings(self) -> Standings[Strategy]:
        plans = dict.fromkeys([*(turn.plan for turn in self.turns), *self._proposed])
        predicted = {plan: self.sampler.predict(plan) for plan in plans}
        expected_s = {plan: prediction.step_time_s for plan, prediction in predicted.items()}
        return Standings(self.turns, expected_s, relative_errors(list(predicted.values())))

    def leader(self) -> Strategy | None:
        """Only a plan that has been timed can win."""
        return _best(self.standings(), self.timed) if self.timed else None

    def against_uniform(self) -> tuple[Strategy | None, Comparison | None]:
        """The best uniform plan that was timed, and how the best mixed one compares."""
        standings, timed = self.standings(), self.timed
        uniform, mixed = ([plan for plan in timed if plan.uniform == kind] for kind in (True, False))
        if not (uniform and mixed):
            return _best(standings, uniform) if uniform else None, None
        rival = _best(standings, uniform)
        return rival, compare(self.turns, _best(standings, mixed), rival, len(mixed))

    def excess_s(self) -> float:
        """What the turns have lost against the leader."""
        if not self.timed:
            return 0.0
        leader = _best(standings := self.standings(), self.timed)
        lost_s = ((len(t.times_s), standings.time_s(t.plan) - standings.time_s(leader)) for t in self.turns)
        return sum(steps * max(step_s, 0) for steps, step_s in lost_s)

    def choose(
        self, steps_left: int, switch_s: float, allowed: Callable[[Strategy], bool] = lambda _: True
    ) -> Choice | None:
        """None if no plan is left that can run."""
        exploring = len(self.turns) < MOST_TURNS and len(self.ruled_out) < MOST_FAILURES
        if exploring:
            self._propose()
        if not (self.turns or self._proposed):
            return None
        standings, timed = self.standings(), self.timed
        untried = [plan for plan in self._proposed if plan not in timed] if exploring else []
        if not timed:
            first = next(filter(allowed, _ranked(standings, untried)), None)
            return Choice(first, FEWEST_STEPS) if first else None
        leader = _best(standings, timed)
        switch = switch_s / standings.time_s(leader)
        steps = min(max(math.ceil(SWITCHES_PER_TURN * switch), FEWEST_STEPS), MOST_STEPS)

        def worth(plan: Strategy) -> float:
            """In steps: the likely gain over what is left of the run, less the cost of the turns that show it."""
            behind, best = standings.gap(plan, leader)[0], 0.0
            for turns in (1, 2, 4, 8, 16):
                gain = standings.likely_gain(plan, leader, steps, turns) + (max(-behind, 0) if plan in untried else 0)
                cost = turns * (2 * switch + (steps + 1) * max(math.expm1(behind), 0))
                best = max(best, gain * (steps_left - 2 * turns * (steps + 1)) - cost if gain > LEAST_GAIN else 0)
            return best

        rivals = {plan: worth(plan) for plan in (*timed, *untried) if exploring and plan != leader}
        ranked = (plan for plan in sorted(rivals, key=lambda plan: -rivals[plan]) if rivals[plan])
        if not (rival := next(filter(allowed, ranked), None)):
            return Choice(leader, None)
        recent = [turn.plan for turn in self.turns[-2:]]
        if leader not in recent or rival == recent[-1]:  # The drift cancels only between turns that are near.
            return Choice(leader, steps)
        return Choice(rival, steps if rival in timed else FEWEST_STEPS)

    def _propose(self) -> None:
        """Again whenever another plan has run or failed."""
        if self._proposed_for == (known := (len(self.timed), len(self.ruled_out))):
            return
        standings, peaks = self.standings() if self.turns else None, self.peaks_bytes
        ran = [
            TrialRecord(0, "complete", plan, step_time_s=standings.time_s(plan), peak_memory_bytes=peaks.get(plan))
            for plan in self.timed
            if standings
        ]
        failed = [TrialRecord(0, state, plan) for plan, state in self.ruled_out.items()]
        self._proposed_for, self._proposed = known, self.sampler.candidates([*ran, *failed])


def _ranked(standings: Standings[Strategy], plans: list[Strategy]) -> list[Strategy]:
    return sorted(plans, key=lambda plan: standings.time_s(plan) * (1 if plan.uniform else MIXED))


def _best(standings: Standings[Strategy], plans: list[Strategy]) -> Strategy:
    return _ranked(standings, plans)[0]
