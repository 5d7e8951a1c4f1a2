"""Chooses the next plan to try: by the cost model, as corrected by the trials so far, and by Optuna's TPE."""

import math
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache
from statistics import median

import numpy as np
import optuna
from scipy.optimize import nnls

from autotune.search.cost import CostModel, Prediction
from autotune.search.space import Candidate, Degrees, Space
from autotune.study import TrialRecord

ENUMERATED = 400  # Spaces up to this size are ranked whole. Larger ones are climbed.
MODEL_FIRST = 3  # Mixed plans that the cost model picks before TPE gets a turn.
TPE_DRAWS = 24
RIDGE = 0.1
WORTH_IT = 0.95  # With memory to spare, ZeRO-1 or more passes must be predicted to save more than the profile's noise.
CLOSE = 1.15  # Another way to fit a plan gets a trial if it is predicted to be at most this much slower.


class Steering:
    def __init__(self, space: Space, model: CostModel, limit_bytes: int, seed: int) -> None:
        self._space, self._limit_bytes, self._seed = space, limit_bytes, seed
        self.predict = cache(lambda candidate: model.predict(space.layout(candidate)))
        self._ways = cache(self._ways_to_fit)
        self._weights = np.ones(4)
        self._ceiling_bytes = float(limit_bytes)

    def candidate_of(self, trial: TrialRecord) -> Candidate:
        zero = trial.params.get("zero1", 0) + trial.params.get("zero3_blocks", 0)
        return Candidate(self._space.from_params(trial.params), trial.micro_batches, len(trial.recompute), zero)

    def propose(self, trials: Sequence[TrialRecord]) -> Candidate | None:
        """A plan that has not been tried, or None when no other is worth a trial."""
        if trials and trials[-1].interrupted:
            return self.candidate_of(trials[-1])
        results = [(self.candidate_of(trial), trial) for trial in trials if not trial.interrupted]
        self._correct(results)
        tried = {candidate for candidate, _ in results}
        done = {candidate.degrees for candidate, trial in results if trial.state != "oom"}

        def untried(pool: Iterable[Degrees]) -> list[Candidate]:
            settled = (self._settled(degrees) for degrees in sorted(set(pool) - done))
            return sorted((candidate for candidate in settled if candidate not in tried), key=self._score)

        # Every uniform plan gets a trial, even one that is not expected to fit: the gain is claimed against them all.
        if uniform := untried(self._space.uniform()):
            return uniform[0]
        turn = sum(not trial.uniform for _, trial in results) - MODEL_FIRST
        if turn >= 0 and (other_way := self._other_way(results)):
            return other_way
        draws = self._tpe_draws(results) if turn >= 0 and turn % 2 == 0 else []
        ranked = [c for pool in (draws, self._model_pool(done)) for c in untried(pool) if self._fits(c)]
        fresh = (c for c in ranked if all(self._space.distinct(c.degrees, other) for other in done))
        return next(fresh, ranked[0] if ranked else self._other_way(results))

    def _other_way(self, results: list[tuple[Candidate, TrialRecord]]) -> Candidate | None:
        """The best uniform and the best mixed degrees each get one more trial, with other micro-batches or ZeRO."""
        for uniform in (True, False):
            ran = [(t.step_time_s, c) for c, t in results if t.step_time_s and t.uniform == uniform]
            if not ran:
                continue
            best = min(ran, key=lambda result: result[0])[1]
            tried = [candidate for candidate, _ in results if candidate.degrees == best.degrees]
            for way in self._ways(best.degrees, self._ceiling_bytes) if len(tried) == 1 else ():
                unlike = (way.micro_batches, min(way.zero, 2)) != (best.micro_batches, min(best.zero, 2))
                if unlike and self._score(way) <= (0, CLOSE * self._score(best)[1]):
                    return way
        return None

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

    def _settled(self, degrees: Degrees) -> Candidate:
        return self._ways(degrees, self._ceiling_bytes)[0]

    def _ways_to_fit(self, degrees: Degrees, ceiling_bytes: float) -> list[Candidate]:
        """Settings of accumulation, recomputation and ZeRO under which these degrees fit, fastest first.

        If there are none, the smallest. Degrees that fit with no such help are tried that way first, so that a wrong
        prediction cannot handicap a uniform plan.
        """
        space, ways = self._space, set[Candidate]()
        most, replicated = len(space.recompute_order), len(space.zero_order(degrees))
        deepest = replicated + bool(replicated)

        def time_s(candidate: Candidate) -> float:
            return self.predict(candidate).step_time_s

        def fits(candidate: Candidate) -> bool:
            return self._fits(candidate, ceiling_bytes)

        for count in space.micro_batch_options:
            plain = Candidate(degrees, count)
            starts = [plain, replace(plain, zero=1)] if replicated else [plain]
            unaided = [way for way in ways if not (way.recomputed or way.zero)]
            if unaided and time_s(plain) > WORTH_IT * min(map(time_s, unaided)):
                break
            if ways and min(map(time_s, starts)) > CLOSE * min(map(time_s, ways)):
                break
            if fits(plain):
                ways |= {
                    plain,
                    *(start for start in starts if fits(start) and time_s(start) < WORTH_IT * time_s(plain)),
                }
                continue
            # Each ladder saves more at each rung: by recomputation, or by ZeRO-3 on top of none, half or all of that.
            ladders = [[replace(start, recomputed=n) for n in range(most + 1)] for start in starts]
            for recomputed in (0, most // 2, most) if replicated else ():
                ladders.append([Candidate(degrees, count, recomputed, zero) for zero in range(1, deepest + 1)])
            ways |= {ladder[bisect_left(ladder, True, key=fits)] for ladder in ladders if fits(ladder[-1])}
        if ways:
            bare = Candidate(degrees)
            return sorted(ways, key=lambda way: (way != bare, time_s(way), way.micro_batches, way.recomputed, way.zero))
        leanest = (Candidate(degrees, n, most, zero) for n in space.micro_batch_options for zero in (0, deepest))
        return [min(leanest, key=lambda candidate: self.predict(candidate).peak_memory_bytes)]

    def _model_pool(self, tried: Iterable[Degrees]) -> set[Degrees]:
        space = self._space
        if space.size() <= ENUMERATED:
            return set(space.everything())

        def score(degrees: Degrees) -> tuple[tuple[float, float], Degrees]:
            return self._score(self._settled(degrees)), degrees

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
            optuna.trial.create_trial(
                params=self._space.to_params(candidate.degrees), distributions=distributions, value=trial.step_time_s
            )
            for candidate, trial in results
            if trial.state == "complete"
        )
        return [self._space.from_params(scratch.ask(distributions).params) for _ in range(TPE_DRAWS)]
