"""Chooses the next plan to try: from the solver and Optuna's TPE, by the cost model as the trials correct it."""

from collections.abc import Iterable, Sequence
from functools import cache

import numpy as np
import optuna

from autotune.cost.correction import Correction
from autotune.cost.model import CostModel
from autotune.planner.chunks import chunked
from autotune.planner.pipelines import pipelines
from autotune.planner.solver import Factors, Solver
from autotune.planner.space import Space
from autotune.strategy import Strategy
from autotune.study.record import TrialRecord
from profiles.degrees import world_degrees

FEWEST_MIXED = 3  # Mixed degrees that get a trial whatever the model says, since it may be wrong in kind.
DRAWS = 4  # Of the correction's factors, and of TPE.
PIPELINES = 2
MOST_TOO_LARGE = 2  # When so many have run out of memory and none has run, the smallest plan is next.
OPTIMISM = 2.0  # A plan can win if it would with an error of this many standard deviations in its favour,
WORTH_A_TRIAL = 0.98  # and by this much.
WORTH_IT = 0.95  # With memory to spare, ZeRO or more passes must be predicted to save more than the profile's noise.

Results = list[TrialRecord]


class Sampler:
    def __init__(self, space: Space, model: CostModel, limit_bytes: int, seed: int, compiling: bool = False) -> None:
        self.space, self._limit_bytes, self._seed, self._compiling = space, limit_bytes, seed, compiling
        self.model, self._solver = model, Solver(space, model)
        self.predict = cache(lambda strategy: model.predict(space.layout(strategy)))
        self._plain = cache(lambda strategy: chunked(space, model, space.bare(strategy)))
        self._pipelines = cache(lambda limit_bytes: list(pipelines(space, model, limit_bytes)))
        self._parts = model.parts(world_degrees(space.hosts))
        self.learn([])

    def learn(self, trials: Sequence[TrialRecord]) -> Results:
        """Corrects the time, and the memory that a plan may be predicted to need."""
        results = [trial for trial in trials if not trial.interrupted]
        usual = [(self.predict(trial.strategy), trial) for trial in results if self._as_profiled(trial.strategy)]
        self._correction = Correction(self._parts, [(p, t.timed_s, t.state == "pruned") for p, t in usual if t.timed_s])
        excess = [t.peak_memory_bytes / p.peak_memory_bytes for p, t in usual if t.peak_memory_bytes]
        too_large = [0.98 * p.peak_memory_bytes for p, t in usual if t.state == "oom"]
        self._ceiling_bytes = min([self._limit_bytes / max(excess, default=1), *too_large])
        return results

    def _as_profiled(self, strategy: Strategy) -> bool:
        return strategy.step.compile == self.space.compiled

    def time_s(self, strategy: Strategy) -> float:
        return self._correction.time_s(self.predict(strategy))

    def optimum(self) -> Strategy | None:
        found = [self._settled(self._correction.factors), *self._fastest_pipelines()]
        return min(filter(None, found), key=self.time_s, default=None)

    def _fastest_pipelines(self) -> list[Strategy]:
        """Those of one degree are rivals of the uniform plans, so they have their own places."""
        ranked = sorted(self._pipelines(self._ceiling_bytes), key=self.time_s)
        return [c for uniform in (True, False) for c in [c for c in ranked if c.uniform == uniform][:PIPELINES]]

    def propose(
        self, trials: Sequence[TrialRecord], left: int = 100, first: Sequence[Strategy] = ()
    ) -> Strategy | None:
        """A plan that has not been tried, or None when none of those can win. `left` trials remain."""
        if trials and trials[-1].interrupted:
            return trials[-1].strategy
        results = self.learn(trials)
        tried = {trial.strategy for trial in results}
        done = {self.space.bare(t.strategy) for t in results if t.state != "oom" and not t.strategy.stages}
        # Every uniform plan gets a trial, even one that is not expected to fit: the gain is claimed against them all.
        uniform = [self._first_way(degrees) for degrees in self.space.uniform() if degrees not in done]
        uniform = [strategy for strategy in uniform if strategy not in tried]
        if (given := [strategy for strategy in first if strategy not in tried]) and (left > len(uniform) or not tried):
            return given[0]
        if uniform:
            return min(uniform, key=lambda strategy: (not self._fits(strategy), self.time_s(strategy)))
        switched = [c for c in self._switched(results) if c not in tried]
        if len(switched) == left and (self.space.world_size == 1 or not all(c.uniform for c in tried)):
            return switched[0]
        # Both are switched or neither, or the comparison would be one-sided.
        return self._challenger(results, tried, done) or (switched[0] if 0 < len(switched) <= left else None)

    def candidates(self, trials: Sequence[TrialRecord]) -> list[Strategy]:
        """All the untried plans that it would choose among and expects to fit, or else the smallest."""
        results = self.learn(trials)
        tried, uniform = {trial.strategy for trial in results}, list(map(self._first_way, self.space.uniform()))
        untried = [c for c in dict.fromkeys([*uniform, *self._pool(results, set())]) if c not in tried]
        fitting, too_large = list(filter(self._fits, untried)), sum(trial.state == "oom" for trial in results)
        if any(trial.timed_s for trial in results) or (fitting and too_large < MOST_TOO_LARGE):
            return fitting
        smallest = [c for c in (*map(self._solver.smallest, self.space.uniform()), *untried) if c not in tried]
        return sorted(smallest, key=lambda strategy: self.predict(strategy).peak_memory_bytes)[:1]

    def _pool(self, results: Results, done: set[Strategy]) -> list[Strategy]:
        """From the solver, from the leaders' neighbours, from TPE and from the pipelines."""
        rng = np.random.default_rng([self._seed, len(results)])
        beliefs = [self._correction.factors, *(self._correction.draw(rng) for _ in range(DRAWS))]
        best, best_uniform = self._leader(results), self._leader([r for r in results if r.uniform])
        optimum = self._settled(beliefs[0])
        centres = optimum, best and best[1], best_uniform and best_uniform[1]
        around = {near for centre in centres if centre for near in self.space.neighbours(centre)}
        proposed = sorted({*around, *self._tpe_draws(results)} - done, key=self.space.ways)
        pool = [optimum, *map(self._settled, beliefs[1:]), *(self._settled(beliefs[0], d) for d in proposed)]
        if best_uniform:  # Its other settings are tuned as well as any mixed plan's.
            pool += [self._settled(belief, degrees) for belief in beliefs for degrees in self.space.uniform()]
        return [strategy for strategy in dict.fromkeys([*pool, *self._fastest_pipelines()]) if strategy]

    def _challenger(self, results: Results, tried: set[Strategy], done: set[Strategy]) -> Strategy | None:
        best, best_uniform = self._leader(results), self._leader([r for r in results if r.uniform])
        untried = [strategy for strategy in self._pool(results, done) if strategy not in tried]
        mixed = [c for c in untried if not c.uniform and not c.stages and self.space.bare(c) not in done]
        if mixed and sum(not bare.uniform for bare in done) < FEWEST_MIXED:
            return min(mixed, key=self.time_s)
        if not best:
            return min(untried, key=self.time_s, default=None)

        def hope(strategy: Strategy) -> float:
            """Its time at best, over that of the plan that it must beat."""
            bar_s, rival = best_uniform if strategy.uniform and best_uniform else best
            doubt_s = self._correction.doubt_s(self.predict(strategy), self.predict(rival))
            return (self.time_s(strategy) - OPTIMISM * doubt_s) / bar_s

        return min((strategy for strategy in untried if hope(strategy) < WORTH_A_TRIAL), key=hope, default=None)

    def _leader(self, results: Results) -> tuple[float, Strategy] | None:
        """One trial is noisy and the model is biased, so a plan is judged by both."""
        usual = ((trial.step_time_s, trial.strategy) for trial in results if self._as_profiled(trial.strategy))
        ran = [((time_s + self.time_s(strategy)) / 2, strategy) for time_s, strategy in usual if time_s]
        return min(ran, key=lambda result: result[0], default=None)

    def _switched(self, results: Results) -> Iterable[Strategy]:
        """Nothing predicts what torch.compile gains, so the best uniform and the best mixed plan try it both ways."""
        for uniform in (True, False) if self._compiling else ():
            if leader := self._leader([trial for trial in results if trial.uniform == uniform]):
                yield leader[1].with_step(compile=not self.space.compiled)

    def _fits(self, strategy: Strategy) -> bool:
        return bool(self.predict(strategy).peak_memory_bytes <= self._ceiling_bytes)

    def _first_way(self, degrees: Strategy) -> Strategy:
        """Degrees that fit with no help are tried that way first, so that a wrong prediction cannot handicap them."""
        if self._fits(plain := self._plain(degrees)):
            return plain
        return self._settled(self._correction.factors, degrees) or self._solver.smallest(degrees)

    def _settled(self, factors: Factors, degrees: Strategy | None = None) -> Strategy | None:
        if not (found := self._solver.fastest(self._ceiling_bytes, factors, degrees)):
            return None
        plain = self._plain(found)
        return plain if self._fits(plain) and self.time_s(found) > WORTH_IT * self.time_s(plain) else found

    def _tpe_draws(self, results: Results) -> list[Strategy]:
        """TPE goes by the measurements alone. It repeats itself in small spaces, so it draws in a scratch study."""
        distributions = self.space.distributions()
        sampler = optuna.samplers.TPESampler(n_startup_trials=3, seed=(self._seed + len(results)) % 2**32)
        scratch = optuna.create_study(sampler=sampler)
        scratch.add_trials(
            optuna.trial.create_trial(
                params=self.space.to_params(trial.strategy), distributions=distributions, value=trial.timed_s
            )
            for trial in results
            if trial.timed_s and not trial.strategy.stages
        )
        return [self.space.from_params(scratch.ask(distributions).params) for _ in range(DRAWS)]
