"""The confirmation: the fastest of many noisy trials flatters, so the plans that may win take turns."""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import geometric_mean

import numpy as np

from autotune.study.record import UNCONFIRMED, Study, TrialRecord
from autotune.tuner.contest import LEAST_GAIN, MIXED
from autotune.tuner.standings import Standings, Turn, compare
from trainer.workers.supervisor import WorkerFailure

FEWEST_ROUNDS = 3  # Every finalist gets these. Later ones are for the plans that may still win.
ROUNDS, MORE_S = 6, 60  # With no budget, an open contest gets so many rounds, and then more for so long.
MOST_ROUNDS = 80
RIVALS = 2  # Of the leader, in a round.
CONTENDING = 1.15  # A trial this much slower than the best uniform plan's is not a finalist.
NEAR = 1.1  # Nor is one this much slower than the best of its kind.
TRIAL_ERROR = 0.05  # Of what is known of a plan before the rounds.
TIE = 1.02

Rounds = Sequence[dict[str, float]]  # Each round's step times, by trial number, in the order in which they ran.
Expected = Callable[[TrialRecord], float | None]  # The corrected cost model, where it has a word.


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
    expected_s: Expected,
    budgeted: bool = False,
) -> Verdict | None:
    """Each round is stored as it ends, so it resumes. A finalist that fails gives its place to the next best plan.

    `affordable` says whether there is time for so many rounds of these trials. If `budgeted`, only that ends a contest
    that is still open.
    """
    while True:
        dropped = study.get("dropped", {})
        trials = [t for t in study.trials() if t.state == "complete" and str(t.number) not in dropped]
        if not (chosen := finalists(trials)):
            return None
        stored, firsts = study.get("confirmation", {}), list({t.uniform: t for t in chosen[::-1]}.values())[::-1]
        begun = [each for each in (chosen, firsts) if stored.get("trials") == [t.number for t in each]]
        chosen = next(iter(begun), chosen if affordable(chosen, FEWEST_ROUNDS) else firsts)
        numbers, walls_s = [trial.number for trial in chosen], {str(t.number): t.wall_s or 0 for t in trials}
        rounds = stored["step_times_s"] if stored.get("trials") == numbers else []
        rounds = [kept for times_s in rounds if (kept := {n: s for n, s in times_s.items() if n in walls_s})]
        try:
            while running := chosen if len(rounds) < FEWEST_ROUNDS else contenders(trials, rounds, expected_s):
                more_s = sum(walls_s[n] for times_s in rounds[ROUNDS:] for n in times_s)
                ended = len(rounds) >= MOST_ROUNDS or (len(rounds) >= ROUNDS and not budgeted and more_s >= MORE_S)
                if ended or (len(rounds) >= (FEWEST_ROUNDS if chosen[1:] else 1) and not affordable(running, 1)):
                    break
                times: dict[str, float] = {}
                for trial in random.Random(len(rounds)).sample(running, len(running)):
                    on_progress((done := len(rounds) + len(times) / len(running)) / max(ROUNDS, done + 1))
                    times[str(trial.number)] = measure(trial)
                rounds.append(times)
                study.set("confirmation", {"trials": numbers, "step_times_s": rounds})
        except WorkerFailure as failure:
            study.set("dropped", {**dropped, str(trial.number): f"{UNCONFIRMED}: {failure}"})
        else:
            return judge(trials, rounds, expected_s)


def _turns(rounds: Rounds) -> list[Turn[int]]:
    return [Turn(int(number), [time_s]) for times_s in rounds for number, time_s in times_s.items()]


def _standings(trials: Sequence[TrialRecord], rounds: Rounds, expected_s: Expected) -> Standings[int]:
    before_s = {t.number: geometric_mean(filter(None, [t.step_time_s, expected_s(t)])) for t in trials}
    return Standings(_turns(rounds), before_s, TRIAL_ERROR**2 * np.eye(len(trials)))


def contenders(trials: Sequence[TrialRecord], rounds: Rounds, expected_s: Expected) -> list[TrialRecord]:
    """Of the next round: the leader, those likeliest to beat it, and the two kinds' best until those are told apart."""
    standings, verdict = _standings(trials, rounds, expected_s), judge(trials, rounds, expected_s)
    gains = {t.number: standings.likely_gain(t.number, verdict.winner.number) for t in trials if t != verdict.winner}
    rivals = sorted((number for number in gains if gains[number] > LEAST_GAIN), key=lambda n: -gains[n])[:RIVALS]
    if verdict.interval and verdict.interval[0] <= 1 <= verdict.interval[1] and verdict.interval[1] > TIE:
        rivals += [trial.number for trial in _leaders(trials, rounds, standings)]
    return [trial for trial in trials if trial.number in (verdict.winner.number, *rivals)] if rivals else []


def _leaders(trials: Sequence[TrialRecord], rounds: Rounds, standings: Standings[int]) -> list[TrialRecord]:
    """The best uniform and the best mixed plan that had a turn. Of two mixed plans that tie, the simpler."""
    ran = [trial for trial in trials if any(str(trial.number) in times_s for times_s in rounds)]
    ranked = sorted(ran, key=lambda trial: standings.time_s(trial.number) * MIXED ** _complexity(trial))
    return [trial for uniform in (True, False) for trial in [t for t in ranked if t.uniform == uniform][:1]]


def judge(trials: Sequence[TrialRecord], rounds: Rounds, expected_s: Expected = lambda _: None) -> Verdict:
    """A mixed plan wins if the rounds prove its gain, or if they and all that is known both favour it."""
    standings, turns = _standings(trials, rounds, expected_s), _turns(rounds)
    first, *others = _leaders(trials, rounds, standings)

    def own_s(trial: TrialRecord) -> float:
        return geometric_mean(turn.times_s[0] for turn in turns if turn.plan == trial.number)

    if not others:
        return Verdict(first, own_s(first), len(rounds), *((first, own_s(first)) if first.uniform else (None, None)))
    chances = sum(not t.uniform and any(turn.plan == t.number for turn in turns) for t in trials)
    low, speedup, high = compare(turns, (mixed := others[0]).number, first.number, chances)
    if low > 1 or (speedup > 1 and standings.time_s(first.number) > MIXED * standings.time_s(mixed.number)):
        return Verdict(mixed, own_s(mixed), len(rounds), first, own_s(mixed) * speedup, speedup, (low, high))
    return Verdict(first, own_s(first), len(rounds), first, own_s(first), speedup, (low, high))


def _complexity(trial: TrialRecord) -> int:
    return len({(name.rpartition(".")[2], block.way) for name, block in trial.strategy.blocks.items()})
