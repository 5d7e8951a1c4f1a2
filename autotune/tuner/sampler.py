"""The tuner, which decides the plan that is timed next. A search and a run that tunes both ask it.

It times the best plan of each plausible family, and then follows the expected gain until that is less than its cost.

Its belief is a Gaussian process on log time, with the cost model as its prior and a term for the machine's drift, so
one plan's turn informs similar plans. A reported interval comes from the turns alone. It is a confidence sequence,
which stays valid although it is examined after every turn.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from optuna import Study
from optuna.distributions import BaseDistribution
from optuna.samplers import BaseSampler
from optuna.trial import FrozenTrial

from autotune.planner.planner import Planner
from autotune.planner.space import Among, PlanFamily, is_custom, is_standard, is_uniform
from autotune.strategy import Strategy
from autotune.study.history import History
from autotune.tuner.evidence import Evidence
from autotune.tuner.parameters import parameters
from autotune.tuner.posterior import Posterior

FEWEST_STEPS, MOST_STEPS = 3, 50  # So many are timed in a turn. One more comes first, to warm the plan up.
SWITCHES_PER_TURN = 2  # A turn lasts as long as so many switches, unless it is its plan's first.
LEAST_GAIN = 0.001  # No switch is made for less, however long the run.
MOST_TURNS, MOST_FAILURES = 120, 6
MOST_TOO_LARGE = 2  # When so many plans have run out of memory and none has run, the smallest is next.
OOM_MARGIN = 0.98  # Each plan that runs out of memory lowers the next ones' limit by this factor more.
MEMORY_ERROR = 1.1  # A standard recipe that is predicted to be this far over the limit may still fit.
FAMILIES = 8  # The planner is asked for the best plans of so many.
# A plan can win if an error of so many standard deviations would make it win, and is plausible if a smaller one would.
CAN_WIN, PLAUSIBLE = 2.0, 0.75
RIVAL_STEPS = 200  # A run with so many steps left times a rival whatever the switch costs.
# A search tries each kind of parallelism once, since the cost model may be wrong in kind.
KINDS: tuple[Among, ...] = (
    is_custom,
    lambda family: family.experts != "tp",
    lambda family: family.attention == "cp",
    lambda family: family.stages > 1,
)
FAR_BEHIND = 1.35  # It passes a kind over if that is predicted to be so much slower than the leader.
CHEAP_S, FEWEST_CHEAP = 0.2, 3  # Where a step is this short, every family gets a trial, and so many custom plans.
CONTENDING = 1.15  # A plan that the verdict names is timed twice, unless it is so much slower than the winner.
TIE = 1.02


def _no_stages(family: PlanFamily) -> bool:
    return family.stages == 1


class Stakes(NamedTuple):
    """What a turn costs, and what a better choice would be worth."""

    steps_left: float  # The choice will serve for so many steps.
    switch_s: float
    searching: bool = False  # A search's steps train nothing, so a turn costs all of its time.
    new_plans: float = math.inf  # So many more plans may be tried.
    proving: bool = False  # There is time to narrow the verdict's interval, once the choice is made.


class Choice(NamedTuple):
    strategy: Strategy
    steps: int | None  # So many are to be timed. None means that it has won.


class PlanSampler(BaseSampler):
    """It samples plans for one set of ranks and links, and keeps all that it learns in the history."""

    def __init__(
        self,
        planner: Planner,
        history: History,
        situation: str | None = None,
        seeds: Sequence[Strategy] = (),
        compiling: bool = False,
    ) -> None:
        """The `seeds` are tried first. If it is `compiling`, the best plans run with and without torch.compile."""
        self.planner, self.history, self._situation = planner, history, situation
        self._seeds, self._compiling = seeds, compiling
        self.after_a_break = True
        self._evidence: tuple[int, Evidence] | None = None
        self._proposals: tuple[object, list[Strategy]] = None, []

    @property
    def evidence(self) -> Evidence:
        if not self._evidence or self._evidence[0] != self.history.changes:
            self._evidence = self.history.changes, Evidence(self.planner, self.history, self._situation, self._propose)
        return self._evidence[1]

    @property
    def out_of_turns(self) -> bool:
        """Says whether this start has given the plans of this cluster state all the turns that it may."""
        numbers = {trial.number for trial in self.evidence.trials.values()}
        return sum(turn["trial"] in numbers for turn in self.history.turns[self.history.earlier_turns :]) >= MOST_TURNS

    def infer_relative_search_space(self, study: Study, trial: FrozenTrial) -> dict[str, BaseDistribution]:
        return self._search_space(Strategy.from_fields(trial.user_attrs))

    def sample_relative(self, study: Study, trial: FrozenTrial, search_space: dict[str, Any]) -> dict[str, Any]:
        """The parameters cannot hold a whole plan, so the trial has the one that choose() gave in its attributes."""
        found = parameters(self.planner.space, Strategy.from_fields(trial.user_attrs))
        return {name: value for name, (value, _) in found.items()}

    def sample_independent(self, study: Study, trial: FrozenTrial, param_name: str, param_distribution: Any) -> Any:
        raise ValueError(f"{param_name} is not a parameter of a plan.")

    def _search_space(self, strategy: Strategy) -> dict[str, BaseDistribution]:
        """Fewer ranks would have other categories, so a trial in a changed world has no parameters."""
        found = {} if self._situation else parameters(self.planner.space, strategy)
        return {name: distribution for name, (_, distribution) in found.items()}

    def ask(self, strategy: Strategy, log: str) -> int:
        """Returns the number of the plan's trial, which it begins if there is none."""
        if trial := self.evidence.trials.get(strategy):
            return trial.number
        prediction = self.planner.predict(strategy)
        return self.history.ask(
            *(self, strategy, self._search_space(strategy)),
            predicted_step_time_s=prediction.step_time_s,
            predicted_peak_memory_bytes=prediction.peak_memory_bytes,
            standard=self.planner.family(strategy).standard,
            situation=self._situation,
            log=log,
        )

    def add_turn(self, number: int, times_s: Sequence[float], **others: Any) -> None:
        self.history.add_turn(trial=number, times_s=times_s, after_a_break=self.after_a_break, **others)
        self.after_a_break = False

    def choose(self, stakes: Stakes, allowed: Callable[[Strategy], bool] = lambda _: True) -> Choice | None:
        """Returns None if no plan is left that can run."""
        known = self.evidence
        failures = sum(trial.state in ("oom", "failed") for trial in known.trials.values())
        patient = stakes.searching or failures < MOST_FAILURES
        exploring = patient and not self.out_of_turns
        untried = known.untried if exploring and stakes.new_plans > 0 else []
        if patient and stakes.new_plans > 0 and (due := next(filter(allowed, self._due(stakes)), None)):
            return Choice(due, FEWEST_STEPS)
        if not (leader := known.leader()):
            return None
        switch = stakes.switch_s / known.posterior.time_s(leader)
        steps = min(max(math.ceil(SWITCHES_PER_TURN * switch), FEWEST_STEPS), MOST_STEPS)

        def worth(plan: Strategy) -> float:
            """Returns the likely gain over the steps that are left, less the cost of showing it, in steps."""
            behind, best = known.posterior.gap(plan, leader)[0], 0.0
            lost = 1 + math.exp(behind) if stakes.searching else max(math.expm1(behind), 0)
            for turns in (1, 2, 4, 8, 16):
                gain = known.posterior.likely_gain(plan, leader, steps, turns) + max(-behind, 0)
                served = stakes.steps_left - (0 if stakes.searching else 2 * turns * (steps + 1))
                if gain > LEAST_GAIN:
                    best = max(best, gain * served - turns * (2 * switch + (steps + 1) * lost))
            return best

        rivals = {plan: worth(plan) for plan in (*known.able, *untried) if exploring and plan != leader}
        ranked = (plan for plan in sorted(rivals, key=lambda plan: -rivals[plan]) if rivals[plan])
        if rival := next(filter(allowed, ranked), None):
            recent, new = [turn.plan for turn in known.turns[-2:]], rival not in known.trials
            # The drift cancels only between turns that are near each other.
            if (leader not in recent or rival == recent[-1]) and not (new and stakes.searching) and allowed(leader):
                return Choice(leader, steps)
            return Choice(rival, FEWEST_STEPS if new else steps)
        if not stakes.searching:
            return Choice(leader, None)
        unsure = next(filter(allowed, self._unconfirmed(leader, stakes.proving and exploring)), None)
        return Choice(unsure, steps) if unsure else Choice(known.winner() or leader, None)

    def hope(self, plan: Strategy, leader: Strategy, deviations: float = PLAUSIBLE) -> float:
        """Returns the log of its time over the leader's, if the errors were so many deviations in its favour."""
        behind, doubt = self.evidence.posterior.gap(plan, leader)
        return behind - deviations * doubt

    def _due(self, stakes: Stakes) -> Iterator[Strategy]:
        """Yields the plans that get a trial whatever their expected gain, in order."""
        known, family = self.evidence, self.planner.family

        def lacking(among: Among, tried: Sequence[Strategy]) -> list[Strategy]:
            return [] if any(among(family(p)) for p in tried) else [p for p in known.untried if among(family(p))]

        timed, tried = list(known.turn_counts), list(known.trials)
        if not tried or stakes.new_plans > 1 or not lacking(is_standard, timed):
            yield from (seed for seed in self._seeds if seed not in known.trials)
        if not (leader := known.leader()):
            yield from known.untried
            return
        if not stakes.searching:
            if len(timed) == 1 and stakes.steps_left >= RIVAL_STEPS:
                hopes = {plan: self.hope(plan, leader, CAN_WIN) for plan in known.untried}
                yield from (plan for plan in sorted(hopes, key=hopes.__getitem__) if hopes[plan] < 0)
            return
        yield from (
            lacking(is_standard, timed) + lacking(is_uniform, timed) + lacking(is_custom, tried) * self._compiling
        )
        # Both are switched or neither, or the comparison would be one-sided.
        if len(switched := self._switched()) > stakes.new_plans:
            switched = []
        if stakes.new_plans > len(switched):
            # The gain is claimed against the best standard recipe, so that is tuned as well as the winner.
            if base := known.leader(is_standard):
                yield from (
                    p for p in known.untried if is_standard(family(p)) and self.hope(p, base, 0) < -math.log(TIE)
                )
            families, time_s = set(map(family, tried)), known.posterior.time_s
            unlike, reach_s = [p for p in known.untried if family(p) not in families], FAR_BEHIND * time_s(leader)
            yield from (p for among in KINDS for p in lacking(among, tried) if time_s(p) < max(reach_s, CHEAP_S))
            yield from (plan for plan in unlike if self.hope(plan, leader) < 0 or time_s(plan) < CHEAP_S)
            if sum(is_custom(family(plan)) for plan in tried) < FEWEST_CHEAP:
                yield from (plan for plan in known.untried if is_custom(family(plan)) and time_s(plan) < CHEAP_S)
        yield from switched

    def _twin(self, plan: Strategy) -> Strategy:
        return plan.with_step(compile=not plan.step.compile)

    def _switched(self) -> list[Strategy]:
        """Returns the best standard and the best custom plan with the other setting of torch.compile, once each."""
        known, usual = self.evidence, self.planner.space.asked.compiled
        done = {self.planner.family(plan).standard for plan in known.trials if plan.step.compile != usual}
        leaders = (known.leader(among) for kind, among in ((True, is_standard), (False, is_custom)) if kind not in done)
        return [self._twin(plan) for plan in leaders if plan and self._compiling]

    def _unconfirmed(self, leader: Strategy, proving: bool) -> Iterator[Strategy]:
        """The fastest of many first turns flatters, so the plans that the verdict names are timed again."""
        known = self.evidence
        winner, counts = known.winner() or leader, known.turn_counts
        base, other, found = known.against(is_standard, winner)
        near = (p for p in (base, other) if p and known.posterior.gap(p, winner)[0] < math.log(CONTENDING))
        yield from (plan for plan in (winner, *near) if counts[plan] < 2)
        if winner != leader:  # The turns disagree with all else that is known.
            yield from (plan for plan in sorted((leader, winner), key=counts.__getitem__) if counts[plan] < 3)
        unproven = found and found.low <= 1 and found.high > TIE
        if proving and base and other and unproven and self.hope(other, base, CAN_WIN) < 0:
            last = [turn.plan for turn in known.turns if turn.plan in (base, other)][-1]
            yield other if last == base else base

    def _propose(self, known: Evidence) -> list[Strategy]:
        """Asks the planner again whenever another plan has run or failed, by what was known at that time."""
        ended = [(trial.number, trial.state) for trial in known.trials.values() if trial.state != "running"]
        if self._proposals[0] != ended:
            self._proposals = ended, self._candidates(known)
        return self._proposals[1]

    def _candidates(self, known: Evidence) -> list[Strategy]:
        planner, plans = self.planner, [turn.plan for turn in known.turns]
        turns = known.turns[: max(map(plans.index, known.turn_counts), default=0) + 1]
        belief, limit_bytes = Posterior(planner, turns), self.usable_bytes(known)
        goals = is_standard, is_uniform, *KINDS[1:]
        found = [each.strategy for each in planner.candidates(FAMILIES, goals, belief.factors, limit_bytes)]
        too_large = sum(trial.state == "oom" for trial in known.trials.values())
        if not known.able and (too_large >= MOST_TOO_LARGE or not set(found) - known.trials.keys()):
            left = [plan for plan in (*planner.smallest(), *found) if plan not in known.trials]
            return sorted(left, key=lambda plan: planner.predict(plan).needed_bytes)[:1]
        if not any(planner.family(plan).standard for plan in found):
            nearly = planner.smallest()[:1]
            found += [plan for plan in nearly if planner.predict(plan).needed_bytes < MEMORY_ERROR * limit_bytes]
        # Sends in flight are not predicted. So what a pipeline needed does not bind other plans, if a larger one ran.
        ran = [planner.predict(plan).needed_bytes for plan in known.able if _no_stages(planner.family(plan))]
        if limit_bytes < min(max(ran, default=0), flat_bytes := self.usable_bytes(known, _no_stages)):
            limit_bytes = flat_bytes
            more = planner.candidates(FAMILIES, [_no_stages], belief.factors, limit_bytes)
            found += [each.strategy for each in more if _no_stages(each.family)]
        leaders = sorted(known.able, key=belief.time_s)[:1]
        for centre in dict.fromkeys([*found[:1], *leaders]):
            found += planner.near(centre, belief.factors, limit_bytes)
        if len({plan.step.compile for plan in known.able}) > 1:
            found += map(self._twin, known.able)
        return list(dict.fromkeys(found))

    def usable_bytes(self, known: Evidence, among: Among = bool) -> float:
        """Returns the most memory that a plan may be predicted to need, by how far the predictions have been off."""
        compiled, family = self.planner.space.asked.compiled, self.planner.family
        usual = (trial for plan, trial in known.trials.items() if plan.step.compile == compiled and among(family(plan)))
        predicted = [(self.planner.predict(trial.strategy), trial) for trial in usual]
        excess = [
            trial.peak_memory_bytes / own.peak_memory_bytes for own, trial in predicted if trial.peak_memory_bytes
        ]
        too_large = [own.needed_bytes for own, trial in predicted if trial.state == "oom"]
        margin = OOM_MARGIN ** len(too_large)
        return min([self.planner.limit_bytes / max(excess, default=1), *(margin * own for own in too_large)])
