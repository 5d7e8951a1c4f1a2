"""The confirmation: the fastest of many noisy trials flatters, so the finalists are measured again, interleaved."""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean, geometric_mean, stdev

from scipy.stats import t as student_t

from autotune.study import Study, TrialRecord
from trainer.workers.launcher import WorkerFailure

ROUNDS = 6
FEWEST_ROUNDS = 3  # When the budget has run out.
CONFIDENCE = 0.95
CONTENDING = 1.15  # A trial this much slower than the best uniform plan's is not a finalist.
TIE = 1.02


@dataclass(frozen=True)
class Verdict:
    winner: TrialRecord
    step_time_s: float
    rounds: int
    uniform: TrialRecord | None = None
    uniform_step_time_s: float | None = None
    speedup: float | None = None  # Of the best mixed plan over the best uniform one, whichever of them won.
    interval: tuple[float, float] | None = None


def finalists(trials: Sequence[TrialRecord]) -> list[TrialRecord]:
    """The two fastest uniform plans and the two fastest mixed ones, less any that is out of contention."""
    ranked = sorted((trial for trial in trials if trial.state == "complete"), key=lambda t: t.step_time_s or 0)
    uniform, mixed = [t for t in ranked if t.uniform][:2], [t for t in ranked if not t.uniform][:2]
    bar_s = CONTENDING * (uniform[0].step_time_s or 0) if uniform else math.inf
    return [trial for trial in uniform + mixed if (trial.step_time_s or 0) <= bar_s]


def confirm(
    study: Study,
    measure: Callable[[TrialRecord], float],
    out_of_time: Callable[[], bool],
    on_progress: Callable[[float], None],
) -> Verdict | None:
    """Each round is stored as it ends, so it resumes. A finalist that fails gives its place to the next best plan."""
    while True:
        dropped = study.get("dropped", {})
        chosen = {t.number: t for t in finalists([t for t in study.trials() if str(t.number) not in dropped])}
        if not chosen:
            return None
        stored = study.get("confirmation", {})
        rounds = stored["step_times_s"] if stored.get("trials") == list(chosen) else []
        try:
            while len(rounds) < (FEWEST_ROUNDS if len(chosen) == 1 or out_of_time() else ROUNDS):
                times: dict[int, float] = {}
                for number in random.Random(len(rounds)).sample(list(chosen), len(chosen)):
                    on_progress((len(rounds) + len(times) / len(chosen)) / ROUNDS)
                    times[number] = measure(chosen[number])
                rounds.append([times[number] for number in chosen])
                study.set("confirmation", {"trials": list(chosen), "step_times_s": rounds})
        except WorkerFailure as failure:
            study.set("dropped", {**dropped, str(number): f"failed in the confirmation: {failure}"})
        else:
            return judge(list(chosen.values()), rounds)


def judge(trials: Sequence[TrialRecord], rounds: Sequence[Sequence[float]]) -> Verdict:
    """A mixed plan wins only if its whole interval is above 1. In a tie, the simpler plan wins."""
    times = {trial.number: column for trial, column in zip(trials, zip(*rounds, strict=True), strict=True)}
    mean_s = {number: geometric_mean(column) for number, column in times.items()}
    ranked = sorted(trials, key=lambda trial: mean_s[trial.number])
    uniform = next((trial for trial in ranked if trial.uniform), None)
    mixed = [trial for trial in ranked if not trial.uniform]
    tied = [trial for trial in mixed if mean_s[trial.number] <= TIE * mean_s[mixed[0].number]]
    if uniform is None:
        winner = min(tied, key=_complexity)
        return Verdict(winner, mean_s[winner.number], len(rounds))
    uniform_s = mean_s[uniform.number]
    if not mixed:
        return Verdict(uniform, uniform_s, len(rounds), uniform, uniform_s)

    def interval(trial: TrialRecord) -> tuple[float, float]:
        # Paired by round, which cancels drift, and widened for having picked the better of the mixed plans.
        gains = [math.log(a / b) for a, b in zip(times[uniform.number], times[trial.number], strict=True)]
        quantile = student_t.ppf(1 - (1 - CONFIDENCE) / 2 / len(mixed), len(gains) - 1)
        margin = quantile * stdev(gains) / math.sqrt(len(gains))
        return math.exp(fmean(gains) - margin), math.exp(fmean(gains) + margin)

    proven = [trial for trial in mixed if interval(trial)[0] > 1]
    near = [trial for trial in proven if mean_s[trial.number] <= TIE * mean_s[proven[0].number]]
    rival = min(near, key=_complexity) if proven else mixed[0]
    winner = rival if proven else uniform
    speedup = uniform_s / mean_s[rival.number]
    return Verdict(winner, mean_s[winner.number], len(rounds), uniform, uniform_s, speedup, interval(rival))


def _complexity(trial: TrialRecord) -> int:
    return len({(name.rpartition(".")[2], degree) for name, degree in trial.tp.items()})
