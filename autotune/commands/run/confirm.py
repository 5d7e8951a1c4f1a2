"""The confirmation: the fastest of many noisy trials flatters, so the finalists are measured again, interleaved."""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean, geometric_mean, stdev

from scipy.special import stdtrit  # Student's quantile. scipy.stats takes a second to import.

from autotune.study.record import UNCONFIRMED, Study, TrialRecord
from trainer.workers.supervisor import WorkerFailure

ROUNDS = 6
FEWEST_ROUNDS = 3  # Every finalist gets these. The rest are for the two leaders.
MORE_ROUNDS, MORE_S = 18, 60  # A comparison that is still open gets so many more, if they take no longer than this.
CONFIDENCE = 0.95
CONTENDING = 1.15  # A trial this much slower than the best uniform plan's is not a finalist.
NEAR = 1.1  # Nor is one this much slower than the best of its kind.
TIE = 1.02

Rounds = Sequence[dict[str, float]]  # Each round's step times, by trial number.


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
    near = [t for kind in (uniform, mixed) for t in kind if (t.step_time_s or 0) <= NEAR * (kind[0].step_time_s or 0)]
    return [trial for trial in near if (trial.step_time_s or 0) <= bar_s]


def confirm(
    study: Study,
    measure: Callable[[TrialRecord], float],
    affordable: Callable[[Sequence[TrialRecord], int], bool],
    on_progress: Callable[[float], None],
    expected_s: Callable[[TrialRecord], float],
) -> Verdict | None:
    """Each round is stored as it ends, so it resumes. A finalist that fails gives its place to the next best plan.

    `affordable` says whether there is time for so many rounds of these trials.
    `expected_s` is the corrected cost model.
    """
    while True:
        dropped = study.get("dropped", {})
        chosen = finalists([trial for trial in study.trials() if str(trial.number) not in dropped])
        if not chosen:
            return None
        stored, firsts = study.get("confirmation", {}), list({t.uniform: t for t in chosen[::-1]}.values())[::-1]
        begun = [trials for trials in (chosen, firsts) if stored.get("trials") == [t.number for t in trials]]
        chosen = next(iter(begun), chosen if affordable(chosen, FEWEST_ROUNDS) else firsts)
        numbers = [trial.number for trial in chosen]
        fewest, most = (FEWEST_ROUNDS, ROUNDS) if chosen[1:] else (1, FEWEST_ROUNDS)
        rounds = stored["step_times_s"] if stored.get("trials") == numbers else []
        try:
            while len(rounds) < (most := most + _more(chosen, rounds, most)):
                running = chosen if len(rounds) < FEWEST_ROUNDS else leaders(chosen, rounds)
                if len(rounds) >= fewest and not affordable(running, 1):
                    break
                times: dict[str, float] = {}
                for trial in random.Random(len(rounds)).sample(running, len(running)):
                    on_progress((len(rounds) + len(times) / len(running)) / most)
                    times[str(trial.number)] = measure(trial)
                rounds.append(times)
                study.set("confirmation", {"trials": numbers, "step_times_s": rounds})
        except WorkerFailure as failure:
            study.set("dropped", {**dropped, str(trial.number): f"{UNCONFIRMED}: {failure}"})
        else:
            return judge(chosen, rounds, expected_s)


def _more(trials: Sequence[TrialRecord], rounds: Rounds, most: int) -> int:
    if most != ROUNDS or len(rounds) < ROUNDS or not (interval := judge(trials, rounds[:ROUNDS]).interval):
        return 0
    cheap = MORE_ROUNDS * sum(trial.wall_s or 0 for trial in leaders(trials, rounds)) < MORE_S
    return MORE_ROUNDS if cheap and interval[0] <= 1 and interval[1] > TIE else 0


def _mean_s(trial: TrialRecord, rounds: Rounds) -> float:
    return geometric_mean(times[str(trial.number)] for times in rounds)


def leaders(trials: Sequence[TrialRecord], rounds: Rounds) -> list[TrialRecord]:
    """The best uniform and the best mixed plan of the first rounds. Of two mixed plans that tie, the simpler."""
    mean_s = {trial.number: _mean_s(trial, rounds[:FEWEST_ROUNDS]) for trial in trials}
    ranked = sorted(trials, key=lambda trial: mean_s[trial.number])
    uniform, mixed = [t for t in ranked if t.uniform], [t for t in ranked if not t.uniform]
    tied = [trial for trial in mixed if mean_s[trial.number] <= TIE * mean_s[mixed[0].number]]
    return uniform[:1] + sorted(tied, key=_complexity)[:1]


def judge(
    trials: Sequence[TrialRecord], rounds: Rounds, expected_s: Callable[[TrialRecord], float] = lambda _: 1.0
) -> Verdict:
    """A mixed plan wins if its whole interval is above 1, or if it was expected to gain and then did."""
    first, *others = leaders(trials, rounds)
    first_s = _mean_s(first, rounds)
    if not others:
        return Verdict(first, first_s, len(rounds), *((first, first_s) if first.uniform else (None, None)))
    # Paired by round, which cancels drift, and widened for the choice among mixed plans and for a second look.
    gains = [math.log(times[str(first.number)] / times[str(others[0].number)]) for times in rounds]
    chances = sum(not trial.uniform for trial in trials) * (2 if len(rounds) > ROUNDS else 1)
    quantile = stdtrit(len(gains) - 1, 1 - (1 - CONFIDENCE) / 2 / chances)
    margin = quantile * stdev(gains) / math.sqrt(len(gains))
    low, speedup, high = (math.exp(fmean(gains) + side * margin) for side in (-1, 0, 1))
    comparable = first.strategy.step.compile == others[0].strategy.step.compile
    expected = comparable and expected_s(first) > TIE * expected_s(others[0])
    winner = others[0] if low > 1 or (expected and speedup > 1) else first
    return Verdict(winner, _mean_s(winner, rounds), len(rounds), first, first_s, speedup, (low, high))


def _complexity(trial: TrialRecord) -> int:
    return len({(name.rpartition(".")[2], block.way) for name, block in trial.strategy.blocks.items()})
