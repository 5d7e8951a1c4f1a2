"""Chooses the next plan to try: by the cost model, as corrected by the trials so far, and by Optuna's TPE."""

import math
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from functools import cache
from statistics import median

import numpy as np
import optuna
from scipy.optimize import nnls

from autotune.search.cost import CostModel, Prediction
from autotune.search.space import Candidate, Degrees, Space
from autotune.study import TrialRecord

ENUMERATED = 2000  # Spaces up to this size are ranked whole. Larger ones are climbed.
MODEL_FIRST = 3  # Mixed plans that the cost model picks before TPE gets a turn.
TPE_DRAWS = 24
RIDGE = 0.1


class Steering:
    def __init__(self, space: Space, model: CostModel, limit_bytes: int, seed: int) -> None:
        self._space, self._limit_bytes, self._seed = space, limit_bytes, seed
        self.predict = cache(lambda candidate: model.predict(space.layout(candidate)))
        self._settled = cache(self._settle)
        self._weights = np.ones(4)
        self._ceiling_bytes = float(limit_bytes)

    def candidate_of(self, trial: TrialRecord) -> Candidate:
        return Candidate(self._space.from_params(trial.params), trial.micro_batches, len(trial.recompute))

    def propose(self, trials: Sequence[TrialRecord]) -> Candidate | None:
        """A plan that has not been tried, or None when no other is worth a trial."""
        if trials and trials[-1].interrupted:
            return self.candidate_of(trials[-1])
        results = [(self.candidate_of(trial), trial) for trial in trials if not trial.interrupted]
        self._correct(results)
        tried = {candidate for candidate, _ in results}
        done = {candidate.degrees for candidate, trial in results if trial.state != "oom"}

        def untried(pool: Iterable[Degrees]) -> list[Candidate]:
            settled = (self._settled(degrees, self._ceiling_bytes) for degrees in sorted(set(pool) - done))
            return sorted((candidate for candidate in settled if candidate not in tried), key=self._score)

        # Every uniform plan gets a trial, even one that is not expected to fit: the gain is claimed against them all.
        if uniform := untried(self._space.uniform()):
            return uniform[0]
        turn = sum(not trial.uniform for _, trial in results) - MODEL_FIRST
        draws = self._tpe_draws(results) if turn >= 0 and turn % 2 == 0 else []
        ranked = [c for pool in (draws, self._model_pool(done)) for c in untried(pool) if self._fits(c)]
        fresh = (c for c in ranked if all(self._space.distinct(c.degrees, other) for other in done))
        return next(fresh, ranked[0] if ranked else None)

    def _correct(self, results: list[tuple[Candidate, TrialRecord]]) -> None:
        """Fits a factor to each part of the step's time, pulled towards one common factor, and one to memory."""
        complete = [(self.predict(c), trial) for c, trial in results if trial.state == "complete"]
        self._ceiling_bytes = self._limit_bytes
        if complete:
            shares = np.array([np.divide(predicted.parts_s, trial.step_time_s or 0) for predicted, trial in complete])
            common = 1 / median(shares.sum(1))
            rows = np.vstack([shares, RIDGE / common * np.eye(4)])
            self._weights = nnls(rows, np.concatenate([np.ones(len(shares)), np.full(4, RIDGE)]))[0]
            self._ceiling_bytes /= round(max((t.peak_memory_bytes or 1) / p.peak_memory_bytes for p, t in complete), 3)
        for candidate, trial in results:
            if trial.state == "oom":
                self._ceiling_bytes = min(self._ceiling_bytes, 0.98 * self.predict(candidate).peak_memory_bytes)

    def _fits(self, candidate: Candidate, ceiling_bytes: float | None = None) -> bool:
        return self.predict(candidate).peak_memory_bytes <= (ceiling_bytes or self._ceiling_bytes)

    def _score(self, candidate: Candidate) -> tuple[float, float]:
        prediction: Prediction = self.predict(candidate)
        return max(prediction.peak_memory_bytes - self._ceiling_bytes, 0), float(self._weights @ prediction.parts_s)

    def _settle(self, degrees: Degrees, ceiling_bytes: float) -> Candidate:
        """The fastest accumulation and recomputation under which these degrees fit, or else the smallest.

        Both only trade time for memory, so they are used no more than the limit demands.
        """
        most = len(self._space.recompute_order)
        options = []
        for count in self._space.micro_batch_options:
            ladder = [Candidate(degrees, count, recomputed) for recomputed in range(most + 1)]
            if self._fits(ladder[0], ceiling_bytes):
                options.append(ladder[0])
                break
            if self._fits(ladder[-1], ceiling_bytes):
                options.append(ladder[bisect_left(ladder, True, key=lambda c: self._fits(c, ceiling_bytes))])
        if options:
            return min(options, key=lambda candidate: self.predict(candidate).step_time_s)
        leanest = (Candidate(degrees, count, most) for count in self._space.micro_batch_options)
        return min(leanest, key=lambda candidate: self.predict(candidate).peak_memory_bytes)

    def _model_pool(self, tried: Iterable[Degrees]) -> set[Degrees]:
        space = self._space
        if space.size() <= ENUMERATED:
            return set(space.everything())

        def score(degrees: Degrees) -> tuple[tuple[float, float], Degrees]:
            return self._score(self._settled(degrees, self._ceiling_bytes)), degrees

        pool = {*space.by_kind(), *tried}
        for here in sorted(pool, key=score)[:3]:
            best = (math.inf, math.inf)
            while score(here)[0] < best:
                best, around = score(here)[0], set(space.neighbours(here))
                pool |= around
                here = min(around, key=score)
        return pool

    def _tpe_draws(self, results: list[tuple[Candidate, TrialRecord]]) -> list[Degrees]:
        """TPE repeats itself in small spaces, so it draws several plans, in a scratch study, for the model to sift."""
        distributions = self._space.distributions()
        sampler = optuna.samplers.TPESampler(n_startup_trials=3, seed=(self._seed + len(results)) % 2**32)
        scratch = optuna.create_study(sampler=sampler)
        scratch.add_trials(
            optuna.trial.create_trial(params=trial.params, distributions=distributions, value=trial.step_time_s)
            for _, trial in results
            if trial.state == "complete"
        )
        return [self._space.from_params(scratch.ask(distributions).params) for _ in range(TPE_DRAWS)]
