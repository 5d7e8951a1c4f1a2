"""What is known at one moment of the plans for one set of ranks and links, and the result that follows from it."""

from collections import Counter
from collections.abc import Callable
from functools import cached_property
from typing import Any

from autotune.planner.planner import Planner
from autotune.planner.space import Among, is_custom, is_standard, is_uniform
from autotune.strategy import Strategy
from autotune.study.history import History
from autotune.study.record import TrialRecord
from autotune.study.standings import Comparison, Standings, Turn, compare
from autotune.tuner.posterior import Posterior
from trainer.plan import Measured


class Evidence:
    def __init__(
        self, planner: Planner, history: History, situation: str | None, propose: Callable[["Evidence"], list[Strategy]]
    ) -> None:
        def stands(trial: TrialRecord) -> bool:
            """A plan that failed in an earlier start is tried again, since the cause may have been mended."""
            failed_now = trial.state == "failed" and trial.number >= history.earlier and not trial.interrupted
            return failed_now or trial.state in ("complete", "oom", "running") or bool(trial.pruned_step_time_s)

        self._planner, self._propose = planner, propose
        self.trials = {
            trial.strategy: trial for trial in history.trials if trial.situation == situation and stands(trial)
        }
        ran = {trial.number: plan for plan, trial in self.trials.items() if trial.state in ("complete", "pruned")}
        self.turns = [Turn.stored(ran[turn["trial"]], turn) for turn in history.turns if turn["trial"] in ran]
        self.turn_counts = Counter(turn.plan for turn in self.turns)
        self.able = [plan for plan in self.turn_counts if self.trials[plan].state == "complete"]  # Only these can win.

    @cached_property
    def _proposed(self) -> list[Strategy]:
        return [plan for plan in self._propose(self) if plan not in self.trials]

    @cached_property
    def posterior(self) -> Posterior:
        return Posterior(self._planner, self.turns, self._proposed)

    @cached_property
    def untried(self) -> list[Strategy]:
        """These are the planner's candidates that have had no trial, from the fastest."""
        return sorted(self._proposed, key=self.posterior.time_s)

    @cached_property
    def measured(self) -> Standings[Strategy]:
        """It has the times by the turns alone. Every figure that is reported comes from here."""
        return Standings(self.turns)

    def expected_s(self, plan: Strategy) -> float:
        """Returns the posterior's time for any plan, even one that the planner has not proposed."""
        return Posterior(self._planner, self.turns, [plan]).time_s(plan)

    def leader(self, among: Among = bool) -> Strategy | None:
        plans = [plan for plan in self.able if among(self._planner.family(plan))]
        return min(plans, key=self.posterior.time_s) if plans else None

    def winner(self) -> Strategy | None:
        """Returns the leader, unless the best standard or uniform plan was measured to be as fast.

        A custom plan is the best of many, which flatters it. So it must be ahead by more than the turns' own error.
        """
        winner = self.leader()
        for baseline in filter(None, map(self.leader, (is_standard, is_uniform))):
            assert winner
            ahead, doubt = self.measured.gap(baseline, winner)
            if ahead <= doubt * is_custom(self._planner.family(winner)) + 1e-9:
                winner = baseline
        return winner

    def best(self, among: Among, winner: Strategy) -> Strategy | None:
        return winner if among(self._planner.family(winner)) else self.leader(among)

    def against(self, baseline: Among, winner: Strategy) -> tuple[Strategy | None, Strategy | None, Comparison | None]:
        """Returns the best plan of the baseline's kind, the best of all others, and how the second compares."""
        base, other = self.best(baseline, winner), self.best(lambda family: not baseline(family), winner)
        chances = sum(not baseline(self._planner.family(plan)) for plan in self.able)
        return base, other, compare(self.measured, other, base, chances) if base and other else None

    def result(self, winner: Strategy, step_tokens: float) -> Measured:
        trial, time_s = self.trials[winner], self.measured.time_s
        fields: dict[str, Any] = {}
        base, other, found = self.against(is_uniform, winner)
        if base:
            fields |= {"best_uniform_step_time_s": time_s(base), "best_uniform_tp": base.tp["embed"]}
        if found:
            fields |= {"mixed_speedup": found.speedup, "mixed_speedup_interval": [found.low, found.high]}
        base, other, found = self.against(is_standard, winner)
        if base:
            fields |= {"best_standard_trial": self.trials[base].number, "best_standard_step_time_s": time_s(base)}
        if other:
            fields |= {"best_custom_trial": self.trials[other].number}
        if found:
            fields |= {"custom_speedup": found.speedup, "custom_speedup_interval": [found.low, found.high]}
        return Measured(
            step_time_s=time_s(winner),
            tokens_per_s=step_tokens / time_s(winner),
            peak_memory_bytes=trial.peak_memory_bytes,
            rounds=self.turn_counts[winner],
            trial=trial.number,
            breakdown_s=trial.breakdown_s,
            energy_per_token_j=trial.energy_per_token_j,
            throttled=trial.throttled,
            **fields,
        )

    def excess_s(self) -> float:
        """Returns what the turns have lost against the leader."""
        if not (leader := self.leader()):
            return 0.0
        time_s = self.posterior.time_s
        return sum(len(turn.times_s) * max(time_s(turn.plan) - time_s(leader), 0) for turn in self.turns)
